"""Exhaustive search over row-major PQ codes, with the results of float32 brute force.

A code is treated as a string of bytes at either width: two 4-bit subspaces merge into one table of 256 entries. The
tables of a group of queries are stored query-minor, so one vector load fetches the entries of many queries for one
code byte, and the codes need no repacking. Those entries are integer lower bounds, scaled so that a sum saturates just
beyond the query's current k-th distance. Only the few sums that do not saturate are recomputed in float32.
"""

from typing import Any

import numpy as np
from numba import types
from numpy import float32, int32

from ivfq.kernels.exact_knn import trim_buffer
from ivfq.kernels.jit import jit_function, jit_inline, jit_kernel
from ivfq.kernels.simd import (
    I32,
    I64,
    add_saturating,
    bitcast,
    compare_le_mask,
    compare_ne_mask,
    count_trailing_zeros,
    disable_unrolling,
    emit_pointer,
    iota,
    load,
    load_scalar,
    operation,
    splat,
    stack_allocate,
    store,
    store_scalar,
)
from ivfq.kernels.target import LANES, VECTOR_BYTES
from ivfq.kernels.topk import (
    BUFFER_PADDING,
    MAX_DISTANCE,
    append_masked,
    get_buffer_capacity,
    partition_top_k,
    sort_top_k,
)
from ivfq.runtime.arrays import Array, Float32Array, Int32Array, Int64Array, UInt8Array

GROUP_BYTES = 2 * VECTOR_BYTES  # of the entries for one code byte: one for each query of a group
TILE_ROWS = 4
CHUNK_ROWS = 512
STAGE_BYTES = 4
REQUANTIZATION_GROWTH = 2


@jit_function
def _quantize_tables(
    tables: Float32Array, bounds: Float32Array, max_entry: int, gains: Float32Array, lut: Array
) -> None:
    """Fill `lut` (output) with `tables` rounded down, in steps such that `bounds` map to just below `max_entry`."""
    for i in range(len(gains)):
        gains[i] = float32(max_entry - 1) / max(bounds[i], float32(1e-30)) if bounds[i] < MAX_DISTANCE else 0
    limit = float32(max_entry)
    for byte in range(len(tables)):
        for value in range(256):
            entries, quantized = tables[byte, value], lut[byte, value]
            for i in range(len(entries)):
                quantized[i] = int32(min(entries[i] * gains[i], limit))


@jit_inline
def _add_entries(low: object, high: object, lut: Array, offset: int, vector_lanes: int) -> tuple[object, object]:
    return add_saturating(low, load(lut, offset)), add_saturating(high, load(lut, offset + vector_lanes))


@jit_inline
def _store_sums(low: object, high: object, sums: Array, offset: int, vector_lanes: int) -> int:
    """Store a row's sums, and return one bit for each 32-bit word that holds an unsaturated sum."""
    store(sums, offset, low)
    store(sums, offset + vector_lanes, high)
    saturated = splat(int32(-1))
    return compare_ne_mask(bitcast(low, int32), saturated) | compare_ne_mask(bitcast(high, int32), saturated) << LANES


@jit_inline
def _append_row(
    scores: Float32Array, rows: Int32Array, count: int, bound: float32, k: int, score: float32, row: int
) -> tuple[int, float32]:
    """Append to a top-k buffer that holds `count` rows, and return the new count and bound."""
    scores[count] = score
    rows[count] = row
    count, bound = trim_buffer(scores, rows, count + 1, k, bound)
    return count, bound


@jit_function
def _write_results(
    scores: Float32Array, rows: Int32Array, count: int, out_scores: Float32Array, out_rows: Int64Array
) -> None:
    for i in range(sort_top_k(scores, rows, count, len(out_rows))):
        out_scores[i] = scores[i]
        out_rows[i] = rows[i]


@jit_function
def _scan_rows(
    codes: UInt8Array,
    start: int,
    stop: int,
    tables: Float32Array,
    lut: Array,
    max_entry: int,
    sums: Array,
    k: int,
    scores: Float32Array,
    rows: Int32Array,
    counts: Int64Array,
    bounds: Float32Array,
) -> None:
    """Append the rows from `start` to `stop` that score below `bounds` to the queries' top-k buffers."""
    disable_unrolling()
    code_size, group_size = codes.shape[1], lut.shape[2]
    vector_lanes = group_size // 2
    word_lanes = vector_lanes // LANES
    masks = stack_allocate(TILE_ROWS, np.int64)
    for first in range(start, stop, TILE_ROWS):
        a = first * code_size
        b = min(first + 1, stop - 1) * code_size
        c = min(first + 2, stop - 1) * code_size
        d = min(first + 3, stop - 1) * code_size
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(lut.dtype.type(0))
        for byte in range(code_size):
            table = byte * 256
            a0, a1 = _add_entries(a0, a1, lut, (table + load_scalar(codes, a + byte)) * group_size, vector_lanes)
            b0, b1 = _add_entries(b0, b1, lut, (table + load_scalar(codes, b + byte)) * group_size, vector_lanes)
            c0, c1 = _add_entries(c0, c1, lut, (table + load_scalar(codes, c + byte)) * group_size, vector_lanes)
            d0, d1 = _add_entries(d0, d1, lut, (table + load_scalar(codes, d + byte)) * group_size, vector_lanes)
        if not compare_ne_mask(bitcast(a0 & a1 & b0 & b1 & c0 & c1 & d0 & d1, int32), splat(int32(-1))):
            continue
        store_scalar(masks, 0, _store_sums(a0, a1, sums, 0, vector_lanes))
        store_scalar(masks, 1, _store_sums(b0, b1, sums, group_size, vector_lanes))
        store_scalar(masks, 2, _store_sums(c0, c1, sums, 2 * group_size, vector_lanes))
        store_scalar(masks, 3, _store_sums(d0, d1, sums, 3 * group_size, vector_lanes))
        for i in range(min(TILE_ROWS, stop - first)):
            mask, row = load_scalar(masks, i), first + i
            while mask:
                word = count_trailing_zeros(mask)
                mask &= mask - 1
                for query in range(word * word_lanes, (word + 1) * word_lanes):
                    if load_scalar(sums, i * group_size + query) == max_entry:
                        continue
                    score = float32(0)
                    for byte in range(code_size):
                        value = load_scalar(codes, row * code_size + byte)
                        score += load_scalar(tables, (byte * 256 + value) * group_size + query)
                    if score < bounds[query]:
                        counts[query], bounds[query] = _append_row(
                            scores[query], rows[query], counts[query], bounds[query], k, score, row
                        )


@jit_kernel
def search_query_group(
    codes: UInt8Array, tables: Float32Array, lut: Array, max_entry: int, out_scores: Float32Array, out_rows: Int64Array
) -> None:
    """Find the `k <= len(codes)` codes with the lowest sums of table entries, for each query of a group.

    tables: (code_size, 256, group_size), nonnegative; the entries beyond the first n queries are ignored
    lut: scratch of that shape, uint8 or uint16 with the maximum `max_entry`; `lut[0, 0]` has `GROUP_BYTES` bytes
    out_scores, out_rows: (n, k), outputs in ascending order
    """
    (query_count, k), group_size = out_rows.shape, tables.shape[2]
    scores = np.empty((query_count, get_buffer_capacity(k) + BUFFER_PADDING), float32)
    rows = np.empty(scores.shape, int32)
    counts = np.empty(query_count, np.int64)
    bounds = np.empty(group_size, float32)
    gains = np.empty(group_size, float32)
    sums = np.empty(TILE_ROWS * group_size, lut.dtype)
    for query in range(group_size):
        bounds[query] = MAX_DISTANCE if query < query_count else 0
    for query in range(query_count):
        counts[query] = 0

    # The bounds fall fast at first and slowly later, so the tables are requantized at growing intervals.
    start = 0
    while start < len(codes):
        stop = min(len(codes), max(REQUANTIZATION_GROWTH * start, 4 * k + 64))
        _quantize_tables(tables, bounds, max_entry, gains, lut)
        _scan_rows(codes, start, stop, tables, lut, max_entry, sums, k, scores, rows, counts, bounds)
        for query in range(query_count):
            counts[query], bound = partition_top_k(scores[query], rows[query], counts[query], k, k)
            bounds[query] = min(bounds[query], bound)
        start = stop
    for query in range(query_count):
        _write_results(scores[query], rows[query], counts[query], out_scores[query], out_rows[query])


@operation
def _load_word(array: Any, index: Any) -> Any:
    """Load four bytes from `index` of a uint8 array, as a little-endian integer."""

    def emit(b: Any, data: Any, i: Any) -> Any:
        return b.zext(b.load(emit_pointer(b, data, i, I32), align=1), I64)

    return types.int64(array, types.intp), emit


@jit_inline
def _add_stage(
    codes: UInt8Array,
    table: Float32Array,
    byte: int,
    is_full_stage: bool,
    rows: Int32Array,
    count: int,
    partial_sums: Float32Array,
) -> None:
    """Add to `partial_sums` the entries of `count` rows for one code byte, or for `STAGE_BYTES` from `byte` on."""
    for i in range(count):
        offset = np.int64(load_scalar(rows, i)) * codes.shape[1] + byte
        total = load_scalar(partial_sums, i)
        if is_full_stage:
            word = _load_word(codes, offset)  # the loop is bound by its loads
            for j in range(STAGE_BYTES):
                total += load_scalar(table, 256 * (byte + j) + (word >> 8 * j & 255))
        else:
            total += load_scalar(table, 256 * byte + load_scalar(codes, offset))
        store_scalar(partial_sums, i, total)


@jit_kernel
def search_single_query(codes: UInt8Array, table: Float32Array, out_scores: Float32Array, out_rows: Int64Array) -> None:
    """Like `search_query_group` for one `table` (code_size, 256), and outputs of shape (k,).

    It sums a few bytes of each code at a time, and abandons the rows whose partial sums reach the bound.
    """
    k, code_size = len(out_rows), codes.shape[1]
    scores = np.empty(get_buffer_capacity(k) + BUFFER_PADDING, float32)
    rows = np.empty(len(scores), int32)
    partial_sums = np.empty(CHUNK_ROWS + LANES, float32)
    active_rows = np.empty(CHUNK_ROWS + LANES, int32)
    count = 0
    bound = MAX_DISTANCE
    for start in range(0, len(codes), CHUNK_ROWS):
        active_count = min(CHUNK_ROWS, len(codes) - start)
        for i in range(0, active_count, LANES):
            store(partial_sums, i, splat(float32(0)))
            store(active_rows, i, iota(start + i))
        byte = 0
        while byte < code_size:
            stage_size = STAGE_BYTES if byte + STAGE_BYTES <= code_size else 1
            _add_stage(codes, table, byte, stage_size == STAGE_BYTES, active_rows, active_count, partial_sums)
            byte += stage_size
            store(partial_sums, active_count, splat(float32(np.inf)))
            kept_count = 0
            for i in range(0, active_count, LANES):
                sums = load(partial_sums, i)
                mask = compare_le_mask(sums, splat(bound))
                kept_count = append_masked(partial_sums, active_rows, kept_count, sums, load(active_rows, i), mask)
            active_count = kept_count
        for i in range(active_count):
            if partial_sums[i] < bound:
                count, bound = _append_row(scores, rows, count, bound, k, partial_sums[i], active_rows[i])
    _write_results(scores, rows, count, out_scores, out_rows)
