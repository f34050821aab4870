"""A ground truth that duplicates cannot inflate.

A held-out row with duplicates finds them in its first list, so tuning on it would choose far too little effort for a
new query. If duplicates fill many of the true results, a second pass holds each query's duplicates out with it.
"""

from typing import NamedTuple

import numpy as np

from ivfq.index.building.ground_truth import EXTRA_NEIGHBORS, GroundTruth
from ivfq.io import Source
from ivfq.io.sampling import map_blocks, read_rows_at
from ivfq.kernels.exact_knn import ExactKnn, KnnResult
from ivfq.linalg.normalizer import describe_validated_row
from ivfq.runtime.arrays import Array, Float32Array, Int64Array

# Neighbors are duplicates if their squared distances are below this fraction of the next neighbor's.
MAX_DISTANCE_RATIO = 0.15
# If a group fills the neighbor list, the next neighbor is taken to be at this fraction of the nearest other query.
QUERY_DISTANCE_FACTOR = 0.005
# With a smaller fraction of duplicates among the true results, the misses are underestimated by at most a tenth.
MIN_DUPLICATE_FRACTION = 0.1
MAX_HELD_OUT_FRACTION = 0.25
MIN_QUERY_COUNT = 25
# In standard errors. A query finds all of a group or none, and the index is easier without the held-out groups.
MARGIN = 2
INSPECTED_QUERY_COUNT = 64


class _DuplicateGroups(NamedTuple):
    squared_radius: float  # between normalized rows
    mean_size: float  # of a row's group, with the row itself


def _compute_neighbor_distances(
    ground_truth: GroundTruth, source: Source, queries: Float32Array, query_indices: Int64Array
) -> Array:
    """Return the ascending squared distances from the normalized `queries[query_indices]` to their neighbors."""
    knn = ground_truth.knn
    depth = min(ground_truth.ks[-1] + EXTRA_NEIGHBORS, len(source) - len(ground_truth.held_out))
    if not ground_truth.transform.is_dot:
        return knn.scores[query_indices, :depth]
    rows, inverse_indices = np.unique(knn.rows[query_indices, :depth], return_inverse=True)
    vectors = ground_truth.transform.normalizer.transform(read_rows_at(source, rows), describe_validated_row)
    pairs = zip(queries[query_indices], inverse_indices, strict=True)
    return np.sort([np.square(vectors[neighbors] - query).sum(axis=1) for query, neighbors in pairs])


def _find_duplicate_groups(ground_truth: GroundTruth, source: Source, queries: Float32Array) -> _DuplicateGroups | None:
    """Look for a gap in the distances from normalized `queries` to their neighbors. Return None if few have one."""
    query_indices = np.arange(len(queries))[ground_truth.get_query_slice(ground_truth.ks[-1])]
    query_indices = query_indices[:: max(1, len(query_indices) // INSPECTED_QUERY_COUNT)]
    distances = _compute_neighbor_distances(ground_truth, source, queries, query_indices)
    query_knn = ExactKnn(queries[query_indices], min(len(queries), 32), is_dot=False)
    query_distances = query_knn.search(queries).scores
    is_unlisted = query_distances > distances[:, -1:]
    next_distances = np.where(is_unlisted, query_distances, np.inf).min(axis=1)
    next_distances[np.isinf(next_distances)] = 0
    distances = np.column_stack([distances, QUERY_DISTANCE_FACTOR * next_distances])

    has_gap = distances[:, :-1] < MAX_DISTANCE_RATIO * distances[:, 1:]
    duplicate_counts = np.where(has_gap, np.arange(1, distances.shape[1]), 0).max(axis=1)
    k = ground_truth.ks[0]
    if np.minimum(duplicate_counts, k).mean() < MIN_DUPLICATE_FRACTION * k:
        return None
    distinct_distances = distances[np.arange(len(distances)), duplicate_counts][duplicate_counts > 0]
    squared_radius = 2 * MAX_DISTANCE_RATIO * float(np.median(distinct_distances))
    # Groups that are larger than the neighbor lists show as collisions among the queries.
    collision_rate = (query_distances[:, 1:] <= squared_radius).sum(axis=1).mean() / len(queries)
    return _DuplicateGroups(squared_radius, 1 + max(duplicate_counts.mean(), collision_rate * len(source)))


def hold_out_duplicates(ground_truth: GroundTruth, source: Source) -> GroundTruth:
    """Return the complete `ground_truth` of held-out rows, or a new one in which their duplicates are held out too."""
    transform = ground_truth.transform
    queries = transform.normalizer.transform(ground_truth.queries, describe_validated_row)
    groups = _find_duplicate_groups(ground_truth, source, queries)
    if groups is None:
        return ground_truth
    query_count = min(len(queries), int(MAX_HELD_OUT_FRACTION * len(source) / groups.mean_size))
    if query_count < MIN_QUERY_COUNT:
        return ground_truth
    selected = np.arange(query_count) * len(queries) // query_count
    queries = queries[selected]
    result = GroundTruth(
        transform,
        len(source),
        ground_truth.queries[selected],
        ground_truth.held_out[selected],
        describe_validated_row,
        ground_truth.ks,
        adds_mixtures=True,
    )
    result.margin = MARGIN
    result.with_duplicates = ground_truth

    def search_block(first_row: int, block: Float32Array) -> tuple[int, Int64Array, KnnResult]:
        normalized = transform.normalizer.transform(block, describe_validated_row)
        is_duplicate = ExactKnn(normalized, 1, is_dot=False).search(queries).scores[:, 0] <= groups.squared_radius
        neighbors = result.search_block(
            first_row, normalized, transform.project_rows(block, describe_validated_row), is_duplicate
        )
        return first_row, first_row + np.flatnonzero(is_duplicate), neighbors

    held_out = [result.held_out]
    for first_row, duplicate_rows, neighbors in map_blocks(search_block, source, "Holding out duplicates"):
        result.knn.merge(first_row, neighbors)
        held_out.append(duplicate_rows)
    result.held_out = np.unique(np.concatenate(held_out))
    has_enough_rows = len(source) - len(result.held_out) >= max(len(source) // 2, result.knn.rows.shape[1])
    return result if has_enough_rows else ground_truth
