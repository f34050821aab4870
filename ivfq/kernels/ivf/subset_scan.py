"""An exact search of a few thousand rows that are packed as int8 panels, for a filter that serves many queries.

For a row x and a query q with the quantizations x' and q', step 8 of `error_bound.py` gives

    score >= (|x|² + |q|²) (1 - margin) - 2 x'·q' - 2 E_x |q| - 2 |x'| E_q

where dot products lack the first term. The k rows with the lowest bounds are re-ranked, and then every row whose bound
does not exceed the k-th score. The result is therefore that of re-ranking all rows.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32, uint8

from ivfq.kernels.arguments import KernelArguments
from ivfq.kernels.error_bound import ABSOLUTE_SQUARED_ERROR, compute_error_bound
from ivfq.kernels.instructions import extract_int8_sums, multiply_add_int8
from ivfq.kernels.int8 import (
    TILE_PANELS,
    TILE_ROWS,
    Int8Queries,
    compute_int8_tile,
    get_row_scale,
    quantize_row_int8,
)
from ivfq.kernels.int16 import dot
from ivfq.kernels.ivf.project import DOT, normalize_query
from ivfq.kernels.ivf.rerank import RerankContext, convert_score, get_score_conversion, score_candidates
from ivfq.kernels.jit import jit_function, jit_inline, jit_kernel
from ivfq.kernels.memory_layout import find_cache_line_start
from ivfq.kernels.simd import (
    compare_le_mask,
    disable_unrolling,
    load,
    load_scalar,
    minimum,
    prefetch,
    select_if_less,
    splat,
    store,
    to_float,
)
from ivfq.kernels.target import LANES
from ivfq.kernels.topk import BUFFER_PADDING, MAX_DISTANCE, append_masked, partition_top_k, sort_top_k
from ivfq.runtime.arrays import CACHE_LINE_BYTES, Float32Array, Int32Array, Int64Array

BATCH_QUERIES = 4 * TILE_ROWS  # that share each load of a panel
PANEL_GROUP = 4  # panels that one query is multiplied with at a time
GROUP_ROWS = PANEL_GROUP * LANES
MARGIN_FACTOR = 8  # times the arithmetic error: for both squared norms, the centering, and the re-rank's own rounding


class PackedSubset(NamedTuple):
    """Arrays of shape (n,) are padded to a multiple of `GROUP_ROWS`."""

    vectors: Int8Queries  # the rows, less `center`, in the layout that `search_exact` uses for its queries
    norms: Float32Array  # (n,): |x'|
    offsets: Float32Array  # (n,): the row's own term of the bound; infinite for padding and for a removed row
    rows: Int32Array  # (n,)
    center: Float32Array  # (count_padded_columns(dim),)


class SubsetContext(NamedTuple):
    subset: PackedSubset
    unpacked_rows: Int32Array  # more rows, which are always re-ranked
    rerank: RerankContext


class _QueryBatch(NamedTuple):
    """Up to `BATCH_QUERIES` quantized queries, and their factors and terms in the bound."""

    values: Int32Array  # (n, count_padded_columns(dim) / 4), of four bytes each
    product_factors: Float32Array
    error_factors: Float32Array
    norm_factors: Float32Array
    offsets: Float32Array


@jit_function
def _quantize_query(
    query: Float32Array, context: SubsetContext, centered: Float32Array, batch: _QueryBatch, index: int
) -> bool:
    """Fill entry `index` of `batch`, or return False if `query` is invalid. `centered` is scratch, ending in zeros."""
    rerank = context.rerank
    if not normalize_query(query, rerank.center, rerank.scale, rerank.metric, centered[: len(query)]):
        return False
    for j in range(len(query)):
        centered[j] -= context.subset.center[j]
    squared_norm = dot(centered, centered)
    scale = get_row_scale(squared_norm)
    arithmetic_error = compute_error_bound(len(query)).arithmetic
    out = batch.values[index].view(uint8)
    _, error = quantize_row_int8(centered, squared_norm, scale, arithmetic_error, out, query, 4 * len(query))
    batch.product_factors[index] = -2 * scale
    batch.error_factors[index] = -2 * (1 + arithmetic_error) * np.sqrt(squared_norm)
    batch.norm_factors[index] = -2 * error
    batch.offsets[index] = 0 if rerank.metric == DOT else squared_norm * (1 - MARGIN_FACTOR * arithmetic_error)
    return True


@jit_inline
def _store_bounds(
    sums: Any, subset: PackedSubset, start: int, batch: _QueryBatch, index: int, bounds: Float32Array
) -> None:
    """Write the bounds of query `index`, less its offset, for the panel that begins at row `start`."""
    products = to_float(extract_int8_sums(sums)) * load(subset.vectors.scales, start)
    total = load(subset.offsets, start) + products * splat(load_scalar(batch.product_factors, index))
    total = total + load(subset.vectors.errors, start) * splat(load_scalar(batch.error_factors, index))
    total = total + load(subset.norms, start) * splat(load_scalar(batch.norm_factors, index))
    store(bounds, index * bounds.shape[1] + start, total)


@jit_function
def _bound_tiles(subset: PackedSubset, batch: _QueryBatch, query_count: int, bounds: Float32Array) -> None:
    """Fill `bounds[:query_count]`, which is a multiple of `TILE_ROWS`."""
    for panel in range(0, len(subset.vectors.panels), TILE_PANELS):
        for first in range(0, query_count, TILE_ROWS):
            sums = compute_int8_tile(batch.values, first, subset.vectors, panel)
            for i in range(TILE_PANELS):
                for r in range(TILE_ROWS):
                    _store_bounds(sums[r][i], subset, (panel + i) * LANES, batch, first + r, bounds)


@jit_function
def _bound_query(subset: PackedSubset, batch: _QueryBatch, index: int, bounds: Float32Array) -> None:
    """Fill `bounds[index]`."""
    panels, initial_sums = subset.vectors.panels, subset.vectors.initial_sums
    column_count = panels.shape[1]
    stride = column_count * LANES
    for start in range(0, len(subset.rows), GROUP_ROWS):
        a, b = load(initial_sums, start), load(initial_sums, start + LANES)
        c, d = load(initial_sums, start + 2 * LANES), load(initial_sums, start + 3 * LANES)
        for j in range(column_count):
            quad = splat(load_scalar(batch.values, index * batch.values.shape[1] + j))
            position = start * column_count + j * LANES
            # The hardware prefetcher loses four short streams, so the next group is fetched as one.
            for line in range(0, 4 * GROUP_ROWS, CACHE_LINE_BYTES):
                prefetch(panels, 4 * ((start + GROUP_ROWS) * column_count + j * GROUP_ROWS) + line)
            a = multiply_add_int8(a, quad, load(panels, position))
            b = multiply_add_int8(b, quad, load(panels, position + stride))
            c = multiply_add_int8(c, quad, load(panels, position + 2 * stride))
            d = multiply_add_int8(d, quad, load(panels, position + 3 * stride))
        sums = a, b, c, d
        for i in range(PANEL_GROUP):
            _store_bounds(sums[i], subset, start + i * LANES, batch, index, bounds)


@jit_function
def _estimate_kth_bound(bounds: Float32Array, k: int, scores: Float32Array, candidates: Int32Array) -> float32:
    """Return a value that at least `k` of `bounds` do not exceed: the k-th smallest minimum of disjoint groups."""
    disable_unrolling()
    group_count = min((3 * k + GROUP_ROWS - 1) // GROUP_ROWS * GROUP_ROWS, len(bounds))
    for group in range(0, group_count, GROUP_ROWS):
        a = b = c = d = splat(MAX_DISTANCE)
        for start in range(group, len(bounds), group_count):
            a, b = minimum(a, load(bounds, start)), minimum(b, load(bounds, start + LANES))
            c, d = minimum(c, load(bounds, start + 2 * LANES)), minimum(d, load(bounds, start + 3 * LANES))
        minima = a, b, c, d
        for i in range(PANEL_GROUP):
            store(scores, group + i * LANES, minima[i])
    _, threshold = partition_top_k(scores, candidates, group_count, k, k + k // 4)
    return threshold


@jit_function
def _collect_rows(
    bounds: Float32Array, rows: Int32Array, threshold: float32, scores: Float32Array, candidates: Int32Array, count: int
) -> int:
    """Append the `rows` whose bound is at most `threshold`, and make their bounds infinite. Return the new count."""
    disable_unrolling()
    limit = splat(threshold)
    for start in range(0, len(bounds), GROUP_ROWS):
        low = minimum(load(bounds, start), load(bounds, start + LANES))
        high = minimum(load(bounds, start + 2 * LANES), load(bounds, start + 3 * LANES))
        if compare_le_mask(minimum(low, high), limit):
            for i in range(start, start + GROUP_ROWS, LANES):
                values = load(bounds, i)
                count = append_masked(scores, candidates, count, values, load(rows, i), compare_le_mask(values, limit))
                store(bounds, i, select_if_less(limit, values, values, splat(float32(np.inf))))
    return count


@jit_function
def _rerank_by_bounds(
    query: Float32Array, query_offset: float32, bounds: Float32Array, context: SubsetContext, scores: Float32Array,
    candidates: Int32Array, normalized: Float32Array, k: int,
) -> None:  # fmt: skip
    """Leave the `k` nearest rows, sorted, in `scores` and `candidates`. `bounds` and `normalized` are overwritten."""
    subset, unpacked_rows, rerank = context
    threshold = _estimate_kth_bound(bounds, k, scores, candidates)
    for i in range(len(unpacked_rows)):
        candidates[i] = unpacked_rows[i]
    count = _collect_rows(bounds, subset.rows, threshold, scores, candidates, len(unpacked_rows))
    score_candidates(query, scores, candidates, count, rerank, normalized)
    sort_top_k(scores, candidates, count, k)
    threshold = scores[k - 1] - query_offset + ABSOLUTE_SQUARED_ERROR
    count = _collect_rows(bounds, subset.rows, threshold, scores, candidates, k)
    if count > k:
        kth_score = scores[k - 1]
        score_candidates(query, scores[k:], candidates[k:], count - k, rerank, normalized)
        kept_count = k
        for i in range(k, count):  # few are nearer, so this saves most of the sort
            scores[kept_count], candidates[kept_count] = scores[i], candidates[i]
            kept_count += int(scores[i] <= kth_score)
        if kept_count > k:
            sort_top_k(scores, candidates, kept_count, k)


@jit_kernel
def search_subset(arguments: KernelArguments, queries: Float32Array, distances: Float32Array, rows: Int64Array) -> bool:
    """Search `queries` (n, dim) with a packed `SubsetContext`. Return True at the first invalid query.

    distances, rows: (n, k), outputs, where k is at most the number of rows
    """
    context = arguments.parts  # type: ignore[attr-defined]
    subset, unpacked_rows, _ = context
    k = rows.shape[1]
    batch_size = max(1, min(BATCH_QUERIES, len(queries)))
    padded_dim = len(subset.center)
    capacity = len(subset.rows) + len(unpacked_rows) + BUFFER_PADDING

    # One allocation, for the latency of a single query.
    free = np.empty(batch_size * (len(subset.rows) + padded_dim + 4) + 2 * capacity + 2 * padded_dim + 16, float32)
    free = free[find_cache_line_start(free) :]
    bounds, free = free[: batch_size * len(subset.rows)].reshape(batch_size, -1), free[batch_size * len(subset.rows) :]
    centered, free = free[:padded_dim], free[padded_dim:]
    normalized, free = free[: queries.shape[1]], free[padded_dim:]
    values, free = free[: batch_size * padded_dim // 4].view(int32), free[batch_size * padded_dim // 4 :]
    terms, free = free[: 4 * batch_size].reshape(4, -1), free[4 * batch_size :]
    scores, candidates = free[:capacity], free[capacity : 2 * capacity].view(int32)
    batch = _QueryBatch(values.reshape(batch_size, -1), terms[0], terms[1], terms[2], terms[3])
    for j in range(queries.shape[1], padded_dim):
        centered[j] = 0

    for first in range(0, len(queries), batch_size):
        query_count = min(batch_size, len(queries) - first)
        for index in range(query_count):
            if not _quantize_query(queries[first + index], context, centered, batch, index):
                return True
        tiled_count = query_count // TILE_ROWS * TILE_ROWS
        if tiled_count:
            _bound_tiles(subset, batch, tiled_count, bounds)
        for index in range(query_count):
            if index >= tiled_count:
                _bound_query(subset, batch, index, bounds)
            n = first + index
            _rerank_by_bounds(
                queries[n], batch.offsets[index], bounds[index], context, scores, candidates, normalized, k
            )
            conversion = get_score_conversion(queries[n], float32(0), context.rerank)
            for i in range(k):
                distances[n, i] = convert_score(scores[i], conversion)
                rows[n, i] = candidates[i]
    return False
