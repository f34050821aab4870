"""What faults and damage leave of an index's commits."""

import sys
from contextlib import suppress
from itertools import count, product
from unittest.mock import patch

import pytest
from committed_index import ROW_COUNT, X, add_rows, assert_same_index

from bench.faults import FAULT_KINDS, FaultInjector, ProcessKilled
from ivfq import Index, IndexFileError
from ivfq.index import index_file
from ivfq.storage.mapped_file import MappedFile


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        *product(["append", "append after a kill"], FAULT_KINDS),
        *product(["compaction"], ["power failure", "full disk"]),  # the first includes a torn write and a kill
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="the injector knows only the calls made on Linux")
def test_a_fault_at_any_write_leaves_a_whole_commit(path, job, kind, monkeypatch, skip_syncs):
    monkeypatch.setattr(index_file, "MAX_ERASING_BYTES", 0)
    Index.build(X[:40], ids=[f"row {row}" for row in range(40)], path=path)
    with Index.updating(path) as index:
        index.remove("row 1")
    start_bytes = path.read_bytes()
    if job == "append after a kill":  # a torn record, which the commit repairs first
        start_bytes = start_bytes[:500] + bytes(12) + start_bytes[512:]
    old_ids = index.ids.tolist()
    new_ids = [*old_ids[1:], "row 3000"]
    for operation_index in count():
        path.write_bytes(start_bytes)
        index = Index.load(path)
        index.remove("row 0")
        add_rows(index, 3000, 3001)
        injector = FaultInjector(kind, operation_index, seed=operation_index)
        is_acknowledged = False
        size_ratio = patch.object(index_file, "MAX_SIZE_RATIO", 0 if job == "compaction" else 100)
        with suppress(ProcessKilled, OSError), size_ratio, injector.activate():
            index.save(path)
            is_acknowledged = True
        survivor = Index.load(path)
        assert survivor.ids.tolist() in ([new_ids] if is_acknowledged else [old_ids, new_ids])
        writer = index if kind == "full disk" else survivor  # a writer that is still running can retry
        writer.remove("row 2")
        writer.save(path)
        assert Index.load(path).ids.tolist() == writer.ids.tolist()
        if not injector.has_failed:
            break
    assert is_acknowledged and operation_index >= 3


def test_damage_to_a_commit_is_an_error_and_never_a_rollback(path):
    base_bytes = path.stat().st_size
    for row in range(3000, 3003):
        last_segment_offset = path.stat().st_size
        with Index.updating(path) as index:
            add_rows(index, row, row + 1)
    intact = path.read_bytes()
    offsets = [*range(base_bytes, len(intact), 47), *range(last_segment_offset, last_segment_offset + 24)]
    flipped = [intact[:offset] + bytes([intact[offset] ^ 4]) + intact[offset + 1 :] for offset in offsets]
    for data in (*flipped, intact[:-1], intact[:last_segment_offset], intact[:base_bytes]):
        path.write_bytes(data)
        with pytest.raises(IndexFileError, match=r"commit \d of 3"):
            Index.load(path)
    for data in (intact + b"an unfinished commit" * 9, intact[:490] + bytes(9) + intact[499:]):
        path.write_bytes(data)
        assert_same_index(Index.load(path), index)


def test_a_refresh_that_meets_damage_keeps_the_snapshot(path):
    reader = Index.load(path)
    for row in (3000, 3001):
        with Index.updating(path) as index:
            add_rows(index, row, row + 1)
    intact = path.read_bytes()
    path.write_bytes(intact[:-20] + b"?" + intact[-19:])
    with pytest.raises(IndexFileError, match="commit 2 of 2"):
        reader.refresh()
    assert len(reader) == ROW_COUNT
    path.write_bytes(intact)
    assert reader.refresh()
    assert_same_index(reader, index)


def flip_bit(path, data):
    contents = bytearray(path.read_bytes())
    contents[contents.index(data)] ^= 1
    path.write_bytes(contents)


def test_updating_verifies_stored_rows_only_before_it_reads_them(path, map_small_files, tmp_path):
    flip_bit(path, X[1500].tobytes())
    with Index.updating(path) as index:
        assert isinstance(index._writer.mapped_file, MappedFile)
        add_rows(index, 3000, 3001)
        assert index.remove("row 7") == 1 and "row 8" in index
    for call in (
        lambda: index.search(X[0]),
        lambda: index.reconstruct("row 1500"),
        lambda: index.save(tmp_path / "copy.ivfq"),
        lambda: Index.load(path),
    ):
        with pytest.raises(IndexFileError, match="damaged"):
            call()


def test_updating_verifies_the_ids_that_it_looks_up(tmp_path, map_small_files):
    path = tmp_path / "x.ivfq"
    ids = [f"{row:0100}" for row in range(ROW_COUNT)]
    Index.build(X[:ROW_COUNT], ids=ids, recall=None, path=path)
    flip_bit(path, ids[1500].encode())
    with pytest.raises(IndexFileError, match="damaged"), Index.updating(path) as index:
        assert ids[0] in index
        index.remove(ids[1500], missing_ok=True)
