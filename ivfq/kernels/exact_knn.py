"""Brute-force nearest neighbors. Int16 tiles filter the rows and, where results must be exact, float32 decides."""

from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
from numba.extending import register_jitable
from numpy import float32, int32

from ivfq.kernels.distances import compute_row_distance
from ivfq.kernels.error_bound import ABSOLUTE_SQUARED_ERROR, PROJECTION_MARGIN_FACTOR, compute_error_bound
from ivfq.kernels.int16 import get_squared_norms, quantize_int16
from ivfq.kernels.jit import jit_function, jit_inline, jit_kernel
from ivfq.kernels.simd import compare_le_mask, count_trailing_zeros, disable_unrolling, iota, load, splat
from ivfq.kernels.target import LANES
from ivfq.kernels.tiles import PANEL, multiply_panels, pack_panels
from ivfq.kernels.topk import (
    BUFFER_PADDING,
    MAX_DISTANCE,
    append_masked,
    get_buffer_capacity,
    merge_top_k,
    partition_top_k,
    sort_top_k,
)
from ivfq.runtime.arrays import Float32Array, Int32Array, Int64Array, as_readonly
from ivfq.runtime.threads import parallel_for

QUERY_BLOCK_SIZE = 32
ROW_BLOCK_SIZE = 1024  # the products of one block of queries with one block of rows stay in the cache
_EMPTY = np.zeros(0, float32)
_NO_VECTORS = as_readonly(np.zeros((0, 0), float32))


class KnnResult(NamedTuple):
    """Ascending scores for each query. If fewer than k rows were found, a score of `MAX_DISTANCE` ends the list."""

    rows: Int32Array  # (n_queries, k)
    scores: Float32Array  # (n_queries, k)


class CandidateBuffers(NamedTuple):
    scores: Float32Array  # (n_queries, capacity): a candidate buffer for each query
    rows: Int32Array  # (n_queries, capacity)
    counts: Int64Array  # (n_queries,)
    bounds: Float32Array  # (n_queries,)


class _Queries(NamedTuple):
    int16_rows: Int32Array
    offsets: Float32Array  # (n_queries,); a tile's score is `query offset + row offset - 2 * product`
    vectors: Float32Array  # (n_queries, dim), for exact scores


class _Database(NamedTuple):
    panels: Int32Array
    offsets: Float32Array  # (len(panels) * PANEL,), infinite for the padding
    vectors: Float32Array  # (n_rows, dim), for exact scores; empty if the tiles' scores are final
    scales: Float32Array  # (n_rows,), by which `vectors` are multiplied
    penalties: Float32Array  # (n_rows,), which are added to exact scores
    is_dot: bool


@jit_inline
def trim_buffer(scores: Float32Array, rows: Int32Array, count: int, k: int, bound: float32) -> tuple[int, float32]:
    """Cut a candidate buffer back if it is over capacity. Returns the new count and bound."""
    if count > get_buffer_capacity(k):
        return partition_top_k(scores, rows, count, k, k + k // 4)
    return count, bound


@jit_inline
def write_result(scores: Float32Array, rows: Int32Array, count: int, query: int, out: KnnResult) -> None:
    """Sort a candidate buffer into row `query` of `out`."""
    k = out.rows.shape[1]
    count = sort_top_k(scores, rows, count, k)
    scores[count] = MAX_DISTANCE
    for i in range(min(count + 1, k)):
        out.rows[query, i] = rows[i]
        out.scores[query, i] = scores[i]


def allocate_result(query_count: int, k: int) -> KnnResult:
    return KnnResult(np.empty((query_count, k), int32), np.empty((query_count, k), float32))


@register_jitable
def allocate_buffers(bounds: Float32Array, k: int) -> CandidateBuffers:
    shape = len(bounds), get_buffer_capacity(k) + BUFFER_PADDING
    return CandidateBuffers(np.empty(shape, float32), np.empty(shape, int32), np.zeros(len(bounds), np.int64), bounds)


@jit_inline
def append_candidate(buffers: CandidateBuffers, query: int, row: int, score: float32, k: int) -> None:
    count = buffers.counts[query]
    buffers.scores[query, count] = score
    buffers.rows[query, count] = row
    buffers.counts[query], buffers.bounds[query] = trim_buffer(
        buffers.scores[query], buffers.rows[query], count + 1, k, buffers.bounds[query]
    )


@jit_inline
def write_results(buffers: CandidateBuffers, out: KnnResult) -> None:
    for query in range(len(buffers.counts)):
        write_result(buffers.scores[query], buffers.rows[query], buffers.counts[query], query, out)


@jit_inline
def _compute_exact_score(query: Float32Array, database: _Database, row: int) -> float32:
    distance = compute_row_distance(query, database.vectors, row, database.scales[row], database.is_dot)
    return distance + database.penalties[row]


@jit_function
def _collect_candidates(
    products: Float32Array,
    first_row: int,
    query: Float32Array,
    query_offset: float32,
    database: _Database,
    is_exact: bool,
    k: int,
    scores: Float32Array,
    rows: Int32Array,
    count: int,
    bound: float32,
) -> tuple[int, float32]:
    """Append to one query's buffer the rows of one block that score at most `bound`. Returns the new count and bound.

    products : (ROW_BLOCK_SIZE,), of the query with the rows from `first_row`
    is_exact : whether the tiles' scores are only lower bounds, which exact scores replace
    scores, rows : the candidate buffer, input and output
    """
    disable_unrolling()
    for start in range(first_row, min(first_row + ROW_BLOCK_SIZE, len(database.offsets)), LANES):
        offsets = load(database.offsets, start) + splat(query_offset)
        tile_scores = offsets - splat(float32(2)) * load(products, start - first_row)
        mask = compare_le_mask(tile_scores, splat(bound))
        if not mask:
            continue
        if is_exact:
            while mask:
                row = start + count_trailing_zeros(mask)
                mask &= mask - 1
                scores[count] = _compute_exact_score(query, database, row)
                rows[count] = row
                count += 1 if scores[count] <= bound else 0
        else:
            count = append_masked(scores, rows, count, tile_scores, iota(start), mask)
        count, bound = trim_buffer(scores, rows, count, k, bound)
    return count, bound


@jit_function
def _bound_exact_scores(query: Float32Array, database: _Database, rows: Int32Array) -> float32:
    """Return a little more than the largest exact score of `rows`."""
    bound = -MAX_DISTANCE
    for i in range(len(rows)):
        bound = max(bound, _compute_exact_score(query, database, rows[i]))
    return bound + abs(bound) * float32(1e-5)


@jit_kernel
def _search_query_range(
    start: int, stop: int, query_fields: Any, database_fields: Any, bounds: Float32Array, out_fields: Any
) -> None:
    """Search for queries `start` to `stop`. The named tuples come as plain ones, which Numba dispatches faster.

    bounds : (n_queries,), the largest score of interest; overwritten
    """
    queries = _Queries(*query_fields)
    database = _Database(*database_fields)
    out = KnnResult(*out_fields)
    k = out.rows.shape[1]
    is_exact = len(database.vectors) > 0
    scores = np.empty((QUERY_BLOCK_SIZE, get_buffer_capacity(k) + BUFFER_PADDING), float32)
    rows = np.empty(scores.shape, int32)
    counts = np.empty(QUERY_BLOCK_SIZE, np.int64)
    products = np.empty((QUERY_BLOCK_SIZE, ROW_BLOCK_SIZE), float32)
    for first_query in range(start, stop, QUERY_BLOCK_SIZE):
        query_block = queries.int16_rows[first_query : min(first_query + QUERY_BLOCK_SIZE, stop)]
        for i in range(len(query_block)):
            counts[i] = 0
        for first_row in range(0, len(database.offsets), ROW_BLOCK_SIZE):
            panels = database.panels[first_row // PANEL : (first_row + ROW_BLOCK_SIZE) // PANEL]
            multiply_panels(query_block, panels, products)
            for i in range(len(query_block)):
                query = first_query + i
                vector = queries.vectors[query]
                offset = queries.offsets[query]
                if is_exact and first_row == 0 and bounds[query] >= MAX_DISTANCE:
                    # Without a bound, most rows would need an exact score. The best k by the tiles alone give one.
                    count, _ = _collect_candidates(
                        products[i], first_row, vector, offset, database, not is_exact, k, scores[i], rows[i],
                        counts[i], bounds[query],
                    )  # fmt: skip
                    if count >= k:
                        count, _ = partition_top_k(scores[i], rows[i], count, k, k + 2)
                        bounds[query] = _bound_exact_scores(vector, database, rows[i, :count])
                counts[i], bounds[query] = _collect_candidates(
                    products[i], first_row, vector, offset, database, is_exact, k, scores[i], rows[i],
                    counts[i], bounds[query],
                )  # fmt: skip
        for i in range(len(query_block)):
            write_result(scores[i], rows[i], counts[i], first_query + i, out)


def _pack_rows(int16_rows: Int32Array, offsets: Float32Array) -> tuple[Int32Array, Float32Array]:
    """Return the `panels` and `offsets` of a `_Database`."""
    panels = pack_panels(int16_rows)
    padded_offsets = np.full(len(panels) * PANEL, np.inf, float32)
    padded_offsets[: len(int16_rows)] = offsets
    return panels, padded_offsets


def _search(queries: _Queries, database: _Database, k: int, bounds: Float32Array) -> KnnResult:
    out = allocate_result(len(bounds), k)
    work = 2 * queries.int16_rows.size * len(database.offsets)
    parallel_for(_search_query_range, len(bounds), work, tuple(queries), tuple(database), bounds, tuple(out))
    return out


class Int16Index:
    """Fixed int16 rows, packed once, that are searched by the rounded score `offsets[row] - 2 * query . row`."""

    def __init__(self, int16_rows: Int32Array, offsets: Float32Array) -> None:
        self._database = _Database(*_pack_rows(int16_rows, offsets), _NO_VECTORS, _EMPTY, _EMPTY, False)

    def search(self, int16_queries: Int32Array, k: int) -> KnnResult:
        count = len(int16_queries)
        queries = _Queries(int16_queries, np.zeros(count, float32), np.empty((count, 0), float32))
        return _search(queries, self._database, k, np.full(count, MAX_DISTANCE))


def search_int16(int16_queries: Int32Array, int16_rows: Int32Array, offsets: Float32Array, k: int) -> KnnResult:
    return Int16Index(int16_rows, offsets).search(int16_queries, k)


class ExactKnn:
    """The exact `k` nearest rows of fixed `queries` (n_queries, dim), accumulated over consecutive blocks of rows.

    A score is a squared distance, or -2 times the dot product if `is_dot`. Of equal scores, the first row wins.

    The tiles may filter on `projections` of both the queries and the rows instead: shorter vectors with the same norms
    (after any common translation, unless `is_dot`), whose dot products are never smaller. `is_translation` says that
    they are only translated, so that they add no error.

    Attributes
    ----------
    rows, scores : ndarray of shape (n_queries, k)
        The nearest rows so far, by ascending score. A missing one is -1, with a score of `MAX_DISTANCE`.
    depths : ndarray of shape (n_queries,)
        Initially `k`. Lowering one saves work, and then only that many of the query's rows are exact.
    """

    def __init__(
        self,
        queries: Float32Array,
        k: int,
        is_dot: bool,
        projections: Float32Array | None = None,
        is_translation: bool = False,
    ) -> None:
        self.rows = np.full((len(queries), k), -1)
        self.scores = np.full((len(queries), k), MAX_DISTANCE)
        self.depths = np.full(len(queries), k)
        self._inherited_bounds = np.full(len(queries), MAX_DISTANCE)
        self._is_dot = is_dot
        margin = compute_error_bound(queries.shape[1]).norm_margin
        if projections is not None and not is_translation:
            margin *= 1 + PROJECTION_MARGIN_FACTOR
        # With squared norms reduced by the error bound, a tile never overestimates a score.
        self._norm_factor = float32(-margin if is_dot else 1 - margin)
        int16_rows = quantize_int16(queries if projections is None else projections)
        offsets = get_squared_norms(int16_rows) * self._norm_factor - ABSOLUTE_SQUARED_ERROR
        self._queries = _Queries(int16_rows, offsets, queries)

    def get_bounds(self) -> Float32Array:
        """Return the largest score (n_queries,) with which a row could still enter each query's results."""
        return np.minimum(self.scores[np.arange(len(self.depths)), self.depths - 1], self._inherited_bounds)

    def search(
        self,
        block: Float32Array,
        projections: Float32Array | None = None,
        penalties: Float32Array | None = None,
        scales: Float32Array | None = None,
    ) -> KnnResult:
        """Return the rows of `block` (n, dim) that may be among the nearest, for `merge`. It is thread-safe.

        projections : (n, projected_dim), if the queries have them
        penalties : (n,), added to the scores; infinity excludes a row
        scales : (n,), by which the rows are multiplied; only with `projections`, which are of the scaled rows
        """
        if penalties is None:
            penalties = np.zeros(len(block), float32)
        if scales is None:
            scales = np.ones(len(block), float32)
        int16_rows = quantize_int16(block if projections is None else projections)
        panels, offsets = _pack_rows(int16_rows, get_squared_norms(int16_rows) * self._norm_factor + penalties)
        database = _Database(panels, offsets, as_readonly(block), scales, penalties, self._is_dot)
        k = self.rows.shape[1]
        min_depth = int(self.depths.min(initial=k))
        bounds = self.get_bounds()
        if min_depth < k and bounds.max() >= MAX_DISTANCE:
            # Without bounds, every query would collect k rows. A shallow search is cheaper, and bounds most of them.
            scores = _search(self._queries, database, min_depth, bounds.copy()).scores
            is_short = (scores == MAX_DISTANCE).any(axis=1)  # then the scores after the terminator are uninitialized
            np.copyto(bounds, scores[:, -1], where=~is_short & (self.depths == min_depth))
        return _search(self._queries, database, k, bounds)

    def merge(self, first_row: int, result: KnnResult) -> None:
        """Add the `result` of the block that starts at `first_row`. Call it in the order of the blocks."""
        merge_top_k(self.rows, self.scores, first_row, *result)

    def fork(self) -> Self:
        """Return an empty copy for later blocks, which collects only rows that could enter the results of this one."""
        forked = copy(self)
        forked.rows = np.full_like(self.rows, -1)
        forked.scores = np.full_like(self.scores, MAX_DISTANCE)
        forked._inherited_bounds = self.get_bounds()
        return forked
