"""An index file for each test."""

import os
import shutil

import numpy as np
import pytest
from committed_index import ROW_COUNT, X

from ivfq import Index
from ivfq.storage import archive


@pytest.fixture(scope="module")
def original_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "x.ivfq"
    ids = [f"row {row}" for row in range(ROW_COUNT)]
    Index.build(X[:ROW_COUNT], ids=ids, attributes={"row": np.arange(ROW_COUNT)}, recall=None, path=path)
    return path


@pytest.fixture
def path(original_path, tmp_path):
    return shutil.copyfile(original_path, tmp_path / "x.ivfq")


@pytest.fixture
def map_small_files(monkeypatch):
    monkeypatch.setattr(archive, "MIN_MAPPED_BYTES", 0)


@pytest.fixture
def skip_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)
