"""Every headline job, against the released commit: each version runs in its own process, in alternation."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.common import REAL_DATASETS, Options, Row, make_row
from bench.large import WIDE_DIM, WIDE_ROWS, time_with_warm_cache
from ivfq.benchmark.synthetic import write_topics

RELEASED_COMMIT = "3cf97fc"
ROOT = Path(__file__).parents[1]
MAX_SLOWDOWN = 0.03
TARGET = f"at most +{MAX_SLOWDOWN:.0%}"
MAX_QUALITY_LOSS = 0.005  # relative; a change of random numbers alone moves inertia about this much
MIN_REPEATS, MAX_REPEATS = 3, 25
SECONDS_PER_JOB = 6  # repeats stop after this long, once there are MIN_REPEATS

DATASETS_BY_JOB = {
    "batch search": REAL_DATASETS,
    "one query a call": REAL_DATASETS,
    "default build": REAL_DATASETS,
    "k-means": REAL_DATASETS,
    "mini-batch k-means": REAL_DATASETS,
    "8-bit PQ": REAL_DATASETS,
    "dedup": ["packages-384"],
    "exact dedup": ["packages-384"],
    "DBSCAN": ["packages-384"],
    "exact HDBSCAN": ["glosses-384"],
    "KMeans": ["fashion-784"],
    "diagonal mixture": ["glosses-384"],
}


def start_worker(package_root: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", ROOT / "bench/release_jobs.py"],
        env=os.environ | {"PYTHONPATH": str(package_root)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def run_job(worker: subprocess.Popen[str], job: str, path: Path, min_recall: float = 0) -> dict[str, float]:
    print(json.dumps([job, str(path), min_recall]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare_job(job: str, path: Path, current: subprocess.Popen[str], released: subprocess.Popen[str]) -> Row:
    """The fastest run counts, so the first, which may compile and read the data, does no harm."""
    runs = {current: [], released: []}
    for repeat in range(MAX_REPEATS):
        if repeat == 1:
            deadline = time.monotonic() + SECONDS_PER_JOB
        if repeat >= MIN_REPEATS and time.monotonic() > deadline:
            break
        runs[current].append(run_job(current, job, path))
        runs[released].append(run_job(released, job, path, min_recall=runs[current][-1]["quality"]))
    new, old = (min(results, key=lambda result: result["seconds"]) for results in runs.values())
    slowdown = new["seconds"] / old["seconds"] - 1
    is_as_good = new["quality"] >= old["quality"] - MAX_QUALITY_LOSS * abs(old["quality"])
    cells = (f"{result['seconds']:.3g} s, quality {result['quality']:.5g}" for result in (new, old))
    return make_row(job, path.stem, *cells, f"{slowdown:+.1%}", TARGET, is_as_good and slowdown <= MAX_SLOWDOWN)


def compare_large_build(data: Path, released_root: Path) -> Row:
    """Time whole commands, which ask for the same recall. The first round may compile."""
    index_path = data.with_suffix(".ivfq")
    command = sys.executable, "-P", "-m", "ivfq", "build", data, "-o", index_path, "--memory", "1GB"
    timings = {ROOT: [], released_root: []}
    for _ in range(MIN_REPEATS):
        for root, seconds in timings.items():
            environment = os.environ | {"PYTHONPATH": str(root)}
            seconds.append(time_with_warm_cache(data, partial(subprocess.check_output, command, env=environment))[0])
            index_path.unlink()
    new, old = map(min, timings.values())
    slowdown = new / old - 1
    cells = f"{new:.1f} s", f"{old:.1f} s", f"{slowdown:+.1%}", TARGET
    return make_row("`ivfq build --memory 1GB`", "10 GB, synthetic", *cells, slowdown <= MAX_SLOWDOWN)


def measure(options: Options) -> Iterator[Row]:
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT, "ivfq"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(directory)
        with start_worker(ROOT) as current, start_worker(Path(directory)) as released:
            for job, names in DATASETS_BY_JOB.items():
                for name in options.select_datasets(names):
                    yield compare_job(job, options.get_path(name), current, released)
        with tempfile.TemporaryDirectory(dir=options.data_directory) as data_directory:
            write_topics(data := Path(data_directory, "whole.h5"), WIDE_ROWS, 1000, WIDE_DIM)
            yield compare_large_build(data, Path(directory))
