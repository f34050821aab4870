"""k-means, product quantization, whole builds and start-up."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import ivfq
from bench.common import (
    COMMAND,
    REAL_DATASETS,
    Options,
    Row,
    make_ratio_row,
    make_row,
    read_rows,
    time_alternately,
    time_job,
)
from ivfq.benchmark.faiss_adapter import FaissAdapter, import_faiss, list_factories
from ivfq.runtime.arrays import ceil_div

CENTROID_COUNTS = {"sift-128": 4096, "glosses-384": 1024, "fashion-784": 1024}
RABITQLIB_ITERATIONS = {"RaBitQKMeans": 10, "QGKMeans": 10, "QGEMeans": 8}  # as for FAISS; the last is its default
MAX_INERTIA_ROWS = 200_000

type Trainer = Callable[..., np.ndarray]  # returns centroids


def compute_inertia(x: np.ndarray, centroids: np.ndarray) -> float:
    """Return the mean squared distance to the nearest centroid, as FAISS computes it on evenly spaced rows."""
    rows = np.ascontiguousarray(x[:: ceil_div(len(x), MAX_INERTIA_ROWS)])
    squared_distances, _ = import_faiss().knn(rows, np.ascontiguousarray(centroids, np.float32), 1)
    return float(squared_distances.mean())


def compare_trainers(
    work: str, name: str, x: np.ndarray, trainer: Trainer, baseline: Trainer, target: float, max_excess: float = 0
) -> Row:
    """The `target` speedup counts only if the inertia exceeds the baseline's by at most the fraction `max_excess`."""
    (seconds, centroids), (baseline_seconds, baseline_centroids) = time_alternately(trainer, baseline)
    excess = compute_inertia(x, centroids) / compute_inertia(x, baseline_centroids) - 1
    figures = f"{seconds:.2f} s, inertia {excess:+.1%}", f"{baseline_seconds:.2f} s"
    return make_ratio_row(work, name, *figures, baseline_seconds / seconds, target, excess <= max_excess)


def match_inertia(x: np.ndarray, trainer: Trainer, centroids: np.ndarray) -> Trainer:
    """Return `trainer` with the smallest `n_rounds` whose inertia is at most that of `centroids`."""
    max_inertia = compute_inertia(x, centroids)
    for n_rounds in range(1, 11):
        if compute_inertia(x, trainer(n_rounds=n_rounds)) <= max_inertia:
            return partial(trainer, n_rounds=n_rounds)
    return trainer


def train_faiss(x: np.ndarray, k: int, class_name: str = "Kmeans") -> np.ndarray:
    kmeans = getattr(import_faiss(), class_name)(x.shape[1], k, niter=10)
    kmeans.train(x)
    return kmeans.centroids


def train_rabitqlib(x: np.ndarray, k: int, class_name: str, n_iter: int) -> np.ndarray:
    import rabitqlib

    kmeans = getattr(rabitqlib, class_name)(x.shape[1], k, niter=n_iter, num_threads=ivfq.get_threads())
    kmeans.train(x)
    return kmeans.centroids


def train_superkmeans(x: np.ndarray, k: int, quantizer: str) -> np.ndarray:
    import superkmeans

    settings = {"hierarchical": True, "quantizer": quantizer, "iters_refinement": 0, "n_threads": ivfq.get_threads()}
    return superkmeans.SuperKMeans(k, x.shape[1], **settings).train(x)


def train_sklearn_streamed(path: Path, k: int) -> np.ndarray:
    from sklearn.cluster import MiniBatchKMeans

    kmeans = MiniBatchKMeans(k, compute_labels=False, random_state=0)
    batch_size = max(4096, 2 * k)
    with h5py.File(path) as file:
        for start in range(0, len(file["train"]), batch_size):
            kmeans.partial_fit(file["train"][start : start + batch_size])
    return kmeans.cluster_centers_


def compare_faiss_kmeans(name: str, x: np.ndarray) -> Row:
    k = CENTROID_COUNTS[name]
    trainers = partial(ivfq.train_centroids, x, k), partial(train_faiss, x, k)
    return compare_trainers(f"k-means, k={k}: FAISS", name, x, *trainers, 15 if k == 4096 else 10, max_excess=0.005)


def compare_at_equal_inertia(peer_name: str, name: str, x: np.ndarray, baseline: Trainer) -> Row:
    trainer = match_inertia(x, partial(ivfq.train_centroids, x, CENTROID_COUNTS[name]), baseline())
    return compare_trainers(f"k-means: {peer_name}", name, x, trainer, baseline, 2)


def compare_faiss_superkmeans(name: str, x: np.ndarray) -> Row:
    baseline = partial(train_faiss, x, CENTROID_COUNTS[name], "SuperKmeans")
    return compare_at_equal_inertia("FAISS `SuperKmeans`", name, x, baseline)


def measure_kmeans(name: str, options: Options) -> Iterator[Row]:
    x = read_rows(options.open_task(name))
    k = CENTROID_COUNTS[name]
    trainer = partial(ivfq.train_centroids, x, k)
    yield compare_faiss_kmeans(name, x)

    runs = {quantizer: time_job(partial(train_superkmeans, x, k, quantizer)) for quantizer in ("f32", "sq8")}
    fastest = min(runs, key=lambda quantizer: runs[quantizer][0])
    _, centroids = runs[fastest]
    baseline = partial(train_superkmeans, x, k, fastest)
    yield compare_trainers("k-means: SuperKMeans", name, x, match_inertia(x, trainer, centroids), baseline, 3)

    yield compare_faiss_superkmeans(name, x)
    for class_name, n_iter in RABITQLIB_ITERATIONS.items():
        baseline = partial(train_rabitqlib, x, k, class_name, n_iter)
        yield compare_at_equal_inertia(f"rabitqlib `{class_name}`", name, x, baseline)

    path = options.get_path(name)
    baseline = partial(train_sklearn_streamed, path, k)
    streamed = partial(ivfq.train_centroids, path, k, metric="euclidean", method="minibatch", memory="200MB")
    streamed = match_inertia(x, streamed, baseline())
    yield compare_trainers("streamed mini-batch: scikit-learn", name, x, streamed, baseline, 10)


def measure_product_quantizer(name: str, options: Options) -> Row:
    x = read_rows(options.open_task(name))
    dim = x.shape[1]
    quantizer = ivfq.ProductQuantizer(dim // 8)
    baseline = import_faiss().ProductQuantizer(dim, dim // 8, 8)

    def run_baseline() -> np.ndarray:
        baseline.train(x)
        return baseline.compute_codes(x)

    (seconds, codes), (baseline_seconds, baseline_codes) = time_alternately(
        lambda: quantizer.fit(x).encode(x), run_baseline, rounds=2
    )
    excess = np.square(x - quantizer.decode(codes)).mean() / np.square(x - baseline.decode(baseline_codes)).mean() - 1
    figures = f"{seconds:.2f} s, error {excess:+.1%}", f"{baseline_seconds:.2f} s"
    return make_ratio_row(
        "8-bit PQ, train and encode: FAISS", name, *figures, baseline_seconds / seconds, 3, excess <= 0.01
    )


def measure_build(name: str, options: Options) -> Row:
    task = options.open_task(name)
    build = partial(ivfq.Index.build, task.source, metric=task.metric, recall=None, rerank="int8")
    baseline = FaissAdapter(list_factories(task, thorough=False)[0])
    (seconds, _), (baseline_seconds, _) = time_alternately(build, partial(baseline._build, task))
    figures = f"{seconds:.2f} s", f"{baseline_seconds:.2f} s: `{baseline.name}`"
    target = 3 if name == "fashion-784" else 5
    return make_ratio_row("whole build, by hand: FAISS", name, *figures, baseline_seconds / seconds, target)


def measure_startup(name: str, options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        index_path = Path(directory, "x.ivfq")
        query_path = Path(directory, "query.npy")
        ivfq.Index.build(options.get_path(name), path=index_path)
        np.save(query_path, options.open_task(name).queries[:1])
        for work, arguments, target in (
            ("`ivfq --help`", ["--help"], 0.4),
            ("`ivfq search`, one query", ["search", index_path, query_path], 1.5),
        ):
            ((seconds, _),) = time_alternately(
                partial(subprocess.run, [*COMMAND, *arguments], check=True, capture_output=True)
            )
            yield make_row(work, name, f"{seconds:.2f} s", "", f"{seconds:.2f} s", f"{target} s", seconds <= target)


def measure(options: Options) -> Iterator[Row]:
    for name in options.select_datasets(REAL_DATASETS):
        yield from measure_kmeans(name, options)
        yield measure_product_quantizer(name, options)
        yield measure_build(name, options)
    yield from measure_startup(options.select_datasets(REAL_DATASETS)[-1], options)
