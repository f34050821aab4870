"""The filter of an exact search for many queries: int8 tiles of the rows, or of their projections.

The queries are packed once. Rows are quantized a chunk at a time, and stay in the cache until their exact scores.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32, uint8

from ivfq.kernels.distances import compute_row_distance
from ivfq.kernels.error_bound import (
    ABSOLUTE_SQUARED_ERROR,
    PROJECTION_MARGIN_FACTOR,
    UNIT_ROUNDOFF,
    compute_error_bound,
)
from ivfq.kernels.exact_knn import (
    CandidateBuffers,
    KnnResult,
    allocate_buffers,
    allocate_result,
    append_candidate,
    write_results,
)
from ivfq.kernels.exact_rows import ProjectedRows, RowScaling, allocate_projected_rows, project_rows, project_rows_into
from ivfq.kernels.instructions import compress_store, extract_int8_sums
from ivfq.kernels.int8 import (
    TILE_PANELS,
    TILE_QUERIES,
    TILE_ROWS,
    Int8Queries,
    compute_int8_tile,
    count_padded_columns,
    get_max_row_norm,
    get_row_scale,
    pack_int8_queries,
    quantize_row_int8,
)
from ivfq.kernels.jit import jit_function, jit_inline, jit_kernel
from ivfq.kernels.simd import (
    compare_le_mask,
    iota,
    load,
    load_scalar,
    minimum,
    popcount,
    splat,
    stack_allocate,
    store,
    to_float,
)
from ivfq.kernels.target import LANES
from ivfq.kernels.topk import MAX_DISTANCE
from ivfq.runtime.arrays import Array, BoolArray, Float32Array, Int32Array, as_readonly

# A chunk's stored rows stay in the cache. If the queries do not, a long chunk shares each one's load among more rows.
SHORT_CHUNK_ROWS = 64
LONG_CHUNK_ROWS = 512
MAX_CACHED_QUERY_BYTES = 4 << 20
GROUP_ROWS = 4  # whose float32 vectors stay in the L1 cache until they are quantized
TILE_SIZE = TILE_ROWS * TILE_QUERIES
WARM_UP_PASSES = 50  # for each of the k neighbors: the rows that typically pass while a query's first bound tightens
BURST_FRACTION = 0.25  # of a block's allowance of passes, which may come early
_NO_EXCLUDED_ROWS = np.zeros(0, bool)


class _Block(NamedTuple):
    vectors: Float32Array  # (n, dim), for exact scores
    filtered_vectors: Float32Array  # the same, or the caller's projections
    margins: Float32Array  # (n_queries,), by which a score of `filtered_vectors` may exceed the exact one
    is_excluded: BoolArray  # (n,), or empty


class _Chunk(NamedTuple):
    """Quantized rows. Every field but `values` is (chunk_rows,)."""

    values: Array  # uint8 (chunk_rows, padded columns)
    scales: Float32Array
    errors: Float32Array
    offsets: Float32Array
    exact_scales: Float32Array  # by which the stored rows are multiplied for exact scores


class _Thresholds(NamedTuple):
    """A pair passes if `row offset + row error * weight + row scale * (factor * product + bias) <= limit`.

    This is step 7 of `error_bound.py` for distances, and step 8 for products. Each field has an entry for each query.
    """

    weights: Float32Array
    factors: Float32Array
    biases: Float32Array
    limits: Float32Array


@jit_inline
def _set_threshold(
    queries: Int8Queries, query: int, bound: float32, is_dot: bool, arithmetic_error: float32, out: _Thresholds
) -> None:
    squared_norm, error = queries.squared_norms[query], queries.errors[query]
    out.factors[query] = -2 * queries.scales[query]
    if is_dot:
        out.weights[query] = -2 * (np.sqrt(squared_norm) + error)
        out.biases[query] = -2 * get_max_row_norm(4 * queries.panels.shape[1]) * error
        out.limits[query] = bound + ABSOLUTE_SQUARED_ERROR
    else:
        radius = (1 + arithmetic_error) * np.sqrt(bound) + error
        out.weights[query] = -2 * radius
        out.limits[query] = radius * radius - (1 - arithmetic_error) * squared_norm + ABSOLUTE_SQUARED_ERROR


@jit_function
def _quantize_chunk(
    x: Float32Array, scaling: RowScaling, axes: Float32Array, is_dot: bool, tile: Float32Array, group: ProjectedRows,
    out: _Chunk,
) -> bool:  # fmt: skip
    """Quantize `x` (at most chunk_rows, dim). Returns False if a row is invalid. `tile` and `group` are scratch."""
    arithmetic_error = compute_error_bound(x.shape[1]).arithmetic
    for start in range(0, len(x), GROUP_ROWS):
        rows = x[start : start + GROUP_ROWS]
        if project_rows_into(rows, scaling, axes, tile, group) >= 0:
            return False
        for i in range(len(rows)):
            row = start + i
            scale = get_row_scale(group.squared_norms[i])
            prefetch_offset = (row + GROUP_ROWS) * x.strides[0]
            squared_norm, error = quantize_row_int8(
                group.vectors[i], group.squared_norms[i], scale, arithmetic_error, out.values[row], x, prefetch_offset
            )
            error += group.errors[i]
            out.scales[row] = scale
            out.errors[row] = error
            out.offsets[row] = float32(0) if is_dot else (float32(1) - arithmetic_error) * squared_norm - error * error
            out.exact_scales[row] = group.scales[i]
    return True


@jit_inline
def _filter_chunk(
    chunk: _Chunk, row_count: int, queries: Int8Queries, panel: int, thresholds: _Thresholds, out: Int32Array
) -> int:
    """Write `row * TILE_QUERIES + i` to `out` for each row and query i from `panel` on that pass; return the count."""
    excesses = stack_allocate(TILE_SIZE, float32)
    rows = chunk.values.view(int32)
    zero = splat(float32(0))
    count = 0
    for first_row in range(0, row_count, TILE_ROWS):
        sums = compute_int8_tile(rows, first_row, queries, panel)
        smallest = splat(float32(np.inf))
        for i in range(TILE_PANELS):
            query = (panel + i) * LANES
            weights, limits = load(thresholds.weights, query), load(thresholds.limits, query)
            factors, biases = load(thresholds.factors, query), load(thresholds.biases, query)
            for r in range(TILE_ROWS):
                row = first_row + r
                scores = splat(load_scalar(chunk.offsets, row)) + splat(load_scalar(chunk.errors, row)) * weights
                products = to_float(extract_int8_sums(sums[r][i]))
                excess = scores + splat(load_scalar(chunk.scales, row)) * (factors * products + biases) - limits
                store(excesses, r * TILE_QUERIES + i * LANES, excess)
                smallest = minimum(smallest, excess)
        if compare_le_mask(smallest, zero):
            for start in range(0, min(TILE_ROWS, row_count - first_row) * TILE_QUERIES, LANES):
                mask = compare_le_mask(load(excesses, start), zero)
                compress_store(out, count, iota(first_row * TILE_QUERIES + start), mask)
                count += popcount(mask)
    return count


@jit_function
def _search_chunk(
    block: _Block, first_row: int, chunk: _Chunk, queries: Float32Array, packed: Int8Queries, is_dot: bool, k: int,
    thresholds: _Thresholds, pairs: Int32Array, buffers: CandidateBuffers,
) -> int:  # fmt: skip
    """Add the rows of `chunk`, from row `first_row` of `block` on, to `buffers`. Returns the number of exact scores."""
    x = block.vectors
    arithmetic_error = compute_error_bound(x.shape[1]).arithmetic
    total = 0
    for panel in range(0, len(packed.panels), TILE_PANELS):
        count = _filter_chunk(chunk, min(len(chunk.values), len(x) - first_row), packed, panel, thresholds, pairs)
        total += count
        for i in range(count):
            row, lane = divmod(pairs[i], TILE_QUERIES)
            query = panel * LANES + lane
            score = compute_row_distance(queries[query], x, first_row + row, chunk.exact_scales[row], is_dot)
            if score <= buffers.bounds[query] and not (len(block.is_excluded) and block.is_excluded[first_row + row]):
                append_candidate(buffers, query, first_row + row, score, k)
                bound = buffers.bounds[query] + block.margins[query]
                _set_threshold(packed, query, bound, is_dot, arithmetic_error, thresholds)
    return total


@jit_kernel
def _search_rows(
    scaling_fields: Any, axes: Float32Array, queries: Float32Array, packed_fields: Any, is_dot: bool,
    max_pass_rate: float, block_fields: Any, bounds: Float32Array, out_fields: Any,
) -> int:  # fmt: skip
    scaling = RowScaling(*scaling_fields)
    packed = Int8Queries(*packed_fields)
    block = _Block(*block_fields)
    out = KnnResult(*out_fields)
    k = out.rows.shape[1]
    x = block.filtered_vectors
    arithmetic_error = compute_error_bound(queries.shape[1]).arithmetic
    buffers = allocate_buffers(bounds, k)
    fields = np.zeros((4, len(packed.scales)), float32)
    thresholds = _Thresholds(fields[0], fields[1], fields[2], fields[3])
    thresholds.limits.fill(-np.inf)  # no row passes for the padding
    for query in range(len(queries)):
        _set_threshold(packed, query, bounds[query] + block.margins[query], is_dot, arithmetic_error, thresholds)
    column_count = count_padded_columns(4 * packed.panels.shape[1])
    group = allocate_projected_rows(GROUP_ROWS, column_count)
    tile = np.zeros((GROUP_ROWS, x.shape[1]), float32)
    chunk_rows = SHORT_CHUNK_ROWS if queries.nbytes <= MAX_CACHED_QUERY_BYTES else LONG_CHUNK_ROWS
    fields = np.zeros((4, chunk_rows), float32)
    chunk = _Chunk(np.zeros((chunk_rows, column_count), uint8), fields[0], fields[1], fields[2], fields[3])
    pairs = np.empty((chunk_rows + 1) * TILE_QUERIES, int32)
    passes_per_row = max_pass_rate * len(queries)
    allowance = BURST_FRACTION * passes_per_row * len(x)
    for bound in bounds:
        allowance += WARM_UP_PASSES * k if bound >= MAX_DISTANCE else 0
    start = 0
    while start < len(x) and allowance >= 0:
        rows = x[start : start + chunk_rows]
        if not _quantize_chunk(rows, scaling, axes, is_dot, tile, group, chunk):
            break
        pass_count = _search_chunk(block, start, chunk, queries, packed, is_dot, k, thresholds, pairs, buffers)
        allowance += passes_per_row * len(rows) - pass_count
        start += len(rows)
    write_results(buffers, out)
    return start


class Int8Filter:
    """Searches blocks of rows under `scaling` for fixed `queries` (n_queries, dim), which are valid and scaled.

    axes : (axis_count, dim), as for `project_rows`; there may be none
    max_pass_rate : the fraction of pairs that may need exact scores
    projections : of the queries, as for `ExactKnn`. `scaling` then applies to the rows' projections, with a scale of 1.
    """

    def __init__(
        self,
        scaling: RowScaling,
        queries: Float32Array,
        is_dot: bool,
        k: int,
        axes: Float32Array,
        max_pass_rate: float,
        projections: Float32Array | None = None,
    ) -> None:
        error_bound = compute_error_bound(queries.shape[1])
        filtered_queries = queries if projections is None else projections
        projected, _ = project_rows(filtered_queries, RowScaling(scaling.center, 1.0, False), axes)
        packed = pack_int8_queries(projected.vectors, float(error_bound.arithmetic))
        packed.errors[: len(queries)] += projected.errors
        if scaling.normalize_l2:  # centering and the exact score may each round a unit row, or fuse that operation
            packed.errors[:] += 3 * UNIT_ROUNDOFF
        self._k = k
        self._squared_norms = projected.squared_norms
        self._projection_margin = PROJECTION_MARGIN_FACTOR * error_bound.norm_margin
        self._arguments = tuple(scaling), axes, queries, tuple(packed), is_dot, float(max_pass_rate)

    def search(
        self,
        x: Float32Array,
        bounds: Float32Array,
        projections: Float32Array | None = None,
        is_excluded: BoolArray = _NO_EXCLUDED_ROWS,
    ) -> tuple[KnnResult, int]:
        """Like `scan_rows`, but for the leading rows of `x`, whose number it also returns. It is thread-safe.

        It stops before a chunk that has an invalid row, or when too many pairs have passed.
        """
        if projections is None:
            projections, margins = x, np.zeros_like(bounds)
        else:
            max_squared_norm = np.einsum("ij,ij->i", projections, projections).max()
            margins = self._projection_margin * (self._squared_norms + max_squared_norm)
        block = _Block(as_readonly(x), as_readonly(projections), margins, is_excluded)
        out = allocate_result(len(bounds), self._k)
        return out, _search_rows(*self._arguments, tuple(block), bounds, tuple(out))
