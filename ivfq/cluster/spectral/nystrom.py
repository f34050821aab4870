"""The spectral embedding by Nyström's method, which needs only the affinities to a sample of landmark rows."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy import linalg

from ivfq.cluster.spectral.affinity import ExponentialKernel
from ivfq.io import Source
from ivfq.io.sampling import read_rows_at, sample_stratified_indices, track_blocks
from ivfq.runtime.arrays import Float32Array, Float64Array
from ivfq.runtime.blas import single_blas_thread
from ivfq.runtime.errors import InputError
from ivfq.runtime.tasks import split_range
from ivfq.runtime.threads import parallel_map

TASK_AFFINITY_COUNT = 1 << 21
MIN_EXPLAINED_AFFINITY = 0.05  # the fraction of a typical row's affinity to itself that the landmarks must explain
CHECK_SAMPLE_SIZE = 256  # rows on which that is measured
MAX_UNCOVERED_FRACTION = 0.01  # of the rows; with more, the approximate graph splits where the true one does not
COVERAGE_SAMPLE_SIZE = 4096  # rows on which that is measured
MIN_CONNECTED_DEGREE = 2  # a row with less is an outlier, whatever the landmarks; its affinity to itself is 1
MAX_ADDED_FRACTION = 0.25  # of the sampled landmarks
MAX_SAMPLE_AFFINITY = 2  # summed over the sampled landmarks; they represent a row that has more
MIN_INNER_DEGREE = 0.05  # of a row within its small cluster
MIN_INNER_RATIO = 10  # of that to its degree outside the cluster
LANDMARK_ADVICE = 'Lower gamma, raise n_landmarks, or use affinity="nearest_neighbors".'

type KernelFactory = Callable[[Float32Array], ExponentialKernel]


class TooFewLandmarksError(InputError):
    """The kernel is so narrow that some of the rows have no landmark in reach."""


def _map_affinities[T](
    source: Source, kernel: ExponentialKernel, n_landmarks: int, task: Callable[[Float64Array], T]
) -> Iterator[T]:
    """Yield `task(affinities)` for consecutive slices of the rows' affinities to the landmarks."""
    task_rows = max(1, TASK_AFFINITY_COUNT // n_landmarks)
    chunks = (
        (block[start:stop],)
        for _, block in track_blocks(source, "Nyström")
        for start, stop in split_range(len(block), task_rows)
    )
    return parallel_map(lambda rows: task(kernel(rows)), chunks)


def _compute_degrees(source: Source, kernel: ExponentialKernel, row_count: int) -> Float64Array:
    """Return the summed affinities of each of the `row_count` reference rows of `kernel` to all rows."""
    return sum(_map_affinities(source, kernel, row_count, lambda block: block.sum(axis=0)), np.zeros(row_count))


def _choose_landmarks(source: Source, create_kernel: KernelFactory, sample: Float32Array) -> Float32Array:
    """Return `sample` without its outliers, whose affinity to themselves would make each a cluster, and completed."""
    row_sums = []
    degrees = np.zeros(len(sample))
    for block_row_sums, column_sums in _map_affinities(
        source, create_kernel(sample), len(sample), lambda block: (block.sum(axis=1), block.sum(axis=0))
    ):
        row_sums.append(block_row_sums)
        degrees += column_sums
    is_connected = degrees >= min(MIN_CONNECTED_DEGREE, np.median(degrees))  # most rows cannot be outliers
    missed = _find_missed_landmarks(source, create_kernel, sample, np.concatenate(row_sums))
    return np.concatenate([sample[is_connected], missed])


def _find_missed_landmarks(
    source: Source, create_kernel: KernelFactory, sample: Float32Array, sample_affinities: Float64Array
) -> Float32Array:
    """Return landmarks for the clusters that are too small for the uniform `sample` to represent.

    Their rows have low `sample_affinities` (n_rows,), which are summed over the sample, and nearly all of their degree
    among each other. Any other row with a low degree is an outlier.
    """
    lowest = np.argsort(sample_affinities, kind="stable")[: len(sample)]
    candidate_indices = np.sort(lowest[sample_affinities[lowest] < MAX_SAMPLE_AFFINITY])
    if not len(candidate_indices):
        return sample[:0]
    candidates = read_rows_at(source, candidate_indices)
    kernel = create_kernel(candidates)
    affinities = kernel(candidates)
    degrees = _compute_degrees(source, kernel, len(candidates))
    is_member = np.ones(len(candidates), bool)
    while True:  # a candidate that drops out counts as external to the others
        inner_sums = affinities @ is_member
        inner_degrees = inner_sums - affinities.diagonal()
        is_kept = is_member & (inner_degrees > np.maximum(MIN_INNER_DEGREE, MIN_INNER_RATIO * (degrees - inner_sums)))
        if np.array_equal(is_kept, is_member):
            break
        is_member = is_kept
    members = np.flatnonzero(is_member)
    max_count = math.ceil(MAX_ADDED_FRACTION * len(sample))
    return candidates[members[_select_farthest_first(affinities[np.ix_(members, members)], max_count)]]


def _select_farthest_first(affinities: Float64Array, max_count: int) -> list[int]:
    """Return up to `max_count` indices, each with the least affinity to those before it."""
    selected = []
    max_affinities = np.zeros(len(affinities))
    for _ in range(min(max_count, len(affinities))):
        selected.append(index := int(max_affinities.argmin()))
        np.maximum(max_affinities, affinities[index], out=max_affinities)
    return selected


def _check_coverage(
    source: Source, create_kernel: KernelFactory, rows: Float32Array, estimated_degrees: Float64Array, n_landmarks: int
) -> None:
    """Raise if too many of the sampled `rows` are connected to other rows, but not through the landmarks."""
    is_isolated = estimated_degrees < 1
    if is_isolated.mean() <= MAX_UNCOVERED_FRACTION:
        return
    isolated_rows = rows[is_isolated]
    true_degrees = _compute_degrees(source, create_kernel(isolated_rows), len(isolated_rows))
    uncovered_fraction = np.count_nonzero(true_degrees >= MIN_CONNECTED_DEGREE) / len(rows)
    if uncovered_fraction > MAX_UNCOVERED_FRACTION:
        raise TooFewLandmarksError(
            f"{uncovered_fraction:.0%} of the rows of {source.name} have neighbors, but almost no affinity to any of "
            f"{n_landmarks:,} landmarks. {LANDMARK_ADVICE}"
        )


def compute_nystrom_embedding(
    source: Source, create_kernel: KernelFactory, n_landmarks: int, n_components: int, rng: np.random.Generator
) -> Float64Array:
    """Return the embedding, of shape (n_rows, n_components), for the affinity matrix `C @ pinv(W) @ C.T`.

    C holds the affinities of the rows to the landmarks, and W those among the landmarks. Up to two passes
    complete the landmarks. C is then computed in each of three passes, and never stored.
    """

    def read_sample(size: int) -> Float32Array:
        return read_rows_at(source, sample_stratified_indices(len(source), size, rng))

    sample = read_sample(n_landmarks)
    landmarks = _choose_landmarks(source, create_kernel, sample)
    kernel = create_kernel(landmarks)
    map_affinities = partial(_map_affinities, source, kernel, len(landmarks))

    def estimate_degrees(affinities: Float64Array) -> Float64Array:
        """A row far from every landmark still has its affinity of 1 to itself."""
        return np.maximum(affinities @ degree_weights, 1)[:, None]

    def compute_normalized_gram(affinities: Float64Array) -> Float64Array:
        affinities /= np.sqrt(estimate_degrees(affinities))
        return affinities.T @ affinities

    with single_blas_thread():
        values, vectors = linalg.eigh(kernel(landmarks), driver="evd")
        is_significant = values > 1e-6 * values[-1]  # the others are rounding error of the float32 distances
        inverse_root = vectors[:, is_significant] / np.sqrt(values[is_significant])  # times its transpose, pinv(W)
        self_affinities = np.square(kernel(read_sample(CHECK_SAMPLE_SIZE)) @ inverse_root).sum(axis=1)
        if np.median(self_affinities) < MIN_EXPLAINED_AFFINITY:
            raise InputError(
                f"Most rows of {source.name} have almost no affinity to any of {len(sample):,} landmarks. "
                + LANDMARK_ADVICE
            )
        degree_weights = inverse_root @ (inverse_root.T @ _compute_degrees(source, kernel, len(landmarks)))
        coverage_rows = read_sample(COVERAGE_SAMPLE_SIZE)
        _check_coverage(source, create_kernel, coverage_rows, kernel(coverage_rows) @ degree_weights, len(sample))
        gram = sum(map_affinities(compute_normalized_gram))
        values, vectors = linalg.eigh(inverse_root.T @ gram @ inverse_root, driver="evd")
        leading = slice(None, -n_components - 1, -1)
        projection = inverse_root @ (vectors[:, leading] / np.sqrt(np.maximum(values[leading], 1e-12)))
        embeddings = map_affinities(lambda affinities: affinities @ projection / estimate_degrees(affinities))
        return np.concatenate(list(embeddings))
