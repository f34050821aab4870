import os
import sys

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from oracle import NAMES, normal, write_h5

import ivfq
from ivfq import cli

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of every imported ivfq module, with no setting to stop it. The examples would then
# depend on which tests the worker ran before, despite `derandomize`.
providers.is_local_module_file = lambda _path: False


def pytest_configure():
    """Workers and subprocesses inherit these. An idle BLAS or OpenMP thread would spin on another worker's core."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # log2 of the cycles to spin; the default is 28


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    ivfq.set_threads(None)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in this process; gives what it printed, or with `fails`, its message."""
    monkeypatch.chdir(tmp_path)
    write_h5("x.h5", train=normal(500, 8), test=normal(500, 8)[:6], names=np.array(NAMES, h5py.string_dtype()))

    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["ivfq", *line.split()])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        printed = capsys.readouterr()
        assert bool(ending.value.code) == fails, printed.err
        return f"{ending.value.code} {printed.err}" if fails else printed.out

    return run
