"""The exact neighbors of the sample queries, against which a build measures recall."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from ivfq.io import Source
from ivfq.io.sampling import gather_rows
from ivfq.kernels.exact_int8 import Int8Filter
from ivfq.kernels.exact_knn import ExactKnn, KnnResult
from ivfq.kernels.exact_rows import RowScaling
from ivfq.kernels.ivf.rerank import rerank_batch
from ivfq.linalg.exact_search_cost import get_max_projected_pass_rate
from ivfq.linalg.normalizer import RowDescriber, describe_validated_row
from ivfq.linalg.recall import get_tie_limit, mark_true_neighbors
from ivfq.quantizers.transform import ProjectedRows, VectorTransform
from ivfq.runtime.arrays import BoolArray, Float32Array, Int64Array
from ivfq.storage.vector_store import encode_vectors, make_rerank_context

EXTRA_NEIGHBORS = 10  # kept beyond the k-th, so that rows that tie with it count as hits
MAX_QUERIES_FOR_SECOND_K = 64
MAX_MIXTURE_COUNT = 200
MIXTURE_SIZE = 3
MIN_INT8_VALUES = 1 << 25  # in the projected rows; a smaller build would gain too little to repay one more kernel
INT8_DELAY_ROWS = 8192  # searched with int16 tiles while the bounds are loose; doubled whenever int8 gives up


def _mix_queries(queries: Float32Array) -> Float32Array:
    """Return means of queries. Every second one is moved away from the center, to where a new topic would lie."""
    count = min(MAX_MIXTURE_COUNT, len(queries) // MIXTURE_SIZE)
    selected = np.random.default_rng(0).choice(len(queries), (count, MIXTURE_SIZE), replace=False)
    mixtures = queries[selected].mean(axis=1, dtype=np.float64)
    center = np.median(queries, axis=0)
    mixtures[::2] = center + MIXTURE_SIZE**0.5 * (mixtures[::2] - center)
    clipped = mixtures.clip(queries.min(axis=0), queries.max(axis=0)).astype(np.float32)
    return clipped[clipped.any(axis=1)]  # a zero vector has no cosine


class GroundTruth:
    """The neighbors of `queries` for one or two `ks`, merged block by block. `held_out` rows are never neighbors.

    With `adds_mixtures`, `all_queries` continues with means of several queries. They lie between the clusters of the
    data, where held-out rows do not, and so show what effort unusual queries need.
    """

    def __init__(
        self,
        transform: VectorTransform,
        row_count: int,
        queries: Float32Array,
        held_out: Int64Array,
        describe_query: RowDescriber,
        ks: Sequence[int],
        adds_mixtures: bool = False,
    ) -> None:
        self.transform = transform
        self.queries = queries
        self.held_out = held_out
        self.ks = ks
        self.margin = 1  # standard errors by which the recall of these queries must exceed a target
        self.with_duplicates: GroundTruth | None = None  # the original, if this one holds duplicates out
        transform.without_rotation.project_queries(queries, describe_query)  # raises for an invalid query
        self.all_queries = np.vstack([queries, _mix_queries(queries)]) if adds_mixtures else queries
        normalized = transform.without_rotation.project_queries(self.all_queries, describe_validated_row).points
        projections = self._get_projections(transform.project_queries(self.all_queries, describe_validated_row))
        self.knn = ExactKnn(normalized, ks[-1] + EXTRA_NEIGHBORS, transform.is_dot, projections)
        for k in ks:
            self.knn.depths[self.get_query_slice(k)] = k + EXTRA_NEIGHBORS
        is_large = row_count * transform.output_dim >= MIN_INT8_VALUES
        self._int8_filter = self._create_int8_filter(normalized, projections) if is_large else None
        self._next_int8_row = self._int8_delay_rows = INT8_DELAY_ROWS

    def _create_int8_filter(self, queries: Float32Array, projections: Float32Array | None) -> Int8Filter | None:
        query_count, dim = queries.shape
        column_count = dim if projections is None else projections.shape[1]
        max_pass_rate = get_max_projected_pass_rate(column_count, query_count, dim)
        if max_pass_rate <= 0:
            return None
        scaling = RowScaling(np.zeros(column_count, np.float32), 1.0, False)
        no_axes = np.empty((0, column_count), np.float32)
        k = self.knn.rows.shape[1]
        return Int8Filter(scaling, queries, self.transform.is_dot, k, no_axes, max_pass_rate, projections)

    def get_query_slice(self, k: int) -> slice:
        """Select all queries for the first k, and fewer for the second, which only shows large groups of duplicates."""
        if k == self.ks[0]:
            return slice(None)
        return slice(0, len(self.queries), 1 + len(self.queries) // MAX_QUERIES_FOR_SECOND_K)

    def _get_projections(self, projected: ProjectedRows) -> Float32Array | None:
        """The discarded norm becomes one more dimension, as if it had the same direction in every row."""
        if not (self.transform.is_rotated and self.transform.preserves_distances):
            return None
        return np.column_stack([projected.points, np.sqrt(projected.discarded_squared_norms)])

    def fork(self) -> GroundTruth:
        """Return a copy with no neighbors yet, for one run."""
        forked = copy(self)
        forked.knn = self.knn.fork()
        return forked

    def search_block(
        self, first_row: int, normalized: Float32Array, projected: ProjectedRows, is_excluded: BoolArray | None = None
    ) -> KnnResult:
        """Return the nearest rows of one block, for `knn.merge`. It skips held-out rows and any `is_excluded`."""
        start, stop = np.searchsorted(self.held_out, (first_row, first_row + len(normalized)))
        is_skipped = np.zeros(len(normalized), bool) if is_excluded is None else is_excluded.copy()
        is_skipped[self.held_out[start:stop] - first_row] = True
        projections = self._get_projections(projected)
        if self._int8_filter and first_row >= self._next_int8_row:
            result, searched_count = self._int8_filter.search(
                normalized, self.knn.get_bounds(), projections, is_skipped
            )
            if searched_count == len(normalized):
                return result
            self._next_int8_row = first_row + self._int8_delay_rows
            self._int8_delay_rows *= 2
        return self.knn.search(normalized, projections, np.where(is_skipped, np.float32(np.inf), np.float32(0)))

    def mark_hits(self, found_rows: Int64Array, selected_queries: slice | BoolArray = slice(None)) -> BoolArray:
        """Return which of `found_rows`, of shape (n_queries, k), are as near as the true k-th neighbor."""
        known = selected_queries, slice(found_rows.shape[1] + EXTRA_NEIGHBORS)
        return mark_true_neighbors(found_rows, self.knn.rows[known], self.knn.scores[known])

    def has_unresolved_ties(self, k: int) -> BoolArray:
        """Return which queries may have more ties with their k-th neighbor than are stored."""
        return self.knn.scores[:, k + EXTRA_NEIGHBORS - 1] <= get_tie_limit(self.knn.scores[:, k - 1])

    def compute_max_int8_recall(self, source: Source, k: int) -> float:
        """Return the recall of re-ranking with int8 vectors if the scan missed no neighbor."""
        rows, candidates = np.unique(self.knn.rows[: len(self.queries), : k + EXTRA_NEIGHBORS], return_inverse=True)
        normalizer = self.transform.normalizer
        vectors = [
            encode_vectors(block, "int8", normalizer, describe_validated_row) for _, block in gather_rows(source, rows)
        ]
        context = make_rerank_context(self.transform, "int8", np.concatenate(vectors))
        distances = np.empty((len(candidates), k), np.float32)
        found = np.empty((len(candidates), k), np.int64)
        rerank_batch(context, candidates, False, self.queries, distances, found)
        return float(self.mark_hits(rows[found], slice(len(found))).mean())
