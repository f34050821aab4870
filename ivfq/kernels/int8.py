"""Rows quantized to int8, which multiply twice as fast as int16 ones. A tile is four rows times two panels.

The norms are so small that no product of a row and a query overflows int16, so sums need no widening. The rounding
error is then several percent of the norm, and is measured for each vector. `error_bound.py` turns it into a filter.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy import float32, int8, int32, uint8

from ivfq.kernels.error_bound import bound_int8_error
from ivfq.kernels.instructions import INT8_BIAS, MAX_INT8_FACTOR, multiply_add_int8
from ivfq.kernels.int16 import MIN_NORM, dot, reciprocal
from ivfq.kernels.jit import jit_inline, jit_kernel
from ivfq.kernels.simd import bitcast, lane_sum, load, load_scalar, prefetch, splat, store
from ivfq.kernels.target import LANES
from ivfq.runtime.arrays import Array, Float32Array, Int32Array, aligned_zeros, ceil_div

TILE_ROWS = 4
TILE_PANELS = 2  # with one panel and eight rows, the loads would limit the speed
TILE_QUERIES = TILE_PANELS * LANES
COLUMN_ALIGNMENT = 2 * LANES  # vectors are padded with zeros to a multiple of this
ROW_TARGET_NORM = 127
# Adding this rounds a small float32 to an integer, and leaves that plus the bias in the lowest byte.
_ROUNDING_CONSTANT = float32(1.5 * 2**23 + INT8_BIAS)


class Int8Queries(NamedTuple):
    """Queries in panels of `LANES`, padded with zeros to whole tiles. The other fields are (panel_count * LANES,)."""

    panels: Int32Array  # (panel_count, ceil(dim / 4), LANES), of four signed bytes each
    initial_sums: Int32Array  # which cancel the bias of the rows' bytes
    scales: Float32Array
    squared_norms: Float32Array  # after rounding
    errors: Float32Array


@register_jitable
def count_padded_columns(dim: int) -> int:
    return (dim + COLUMN_ALIGNMENT - 1) // COLUMN_ALIGNMENT * COLUMN_ALIGNMENT


@register_jitable
def get_max_row_norm(dim: int) -> float:
    """Return a bound on the norm of a row's integers, each of which rounding can move by a half."""
    return ROW_TARGET_NORM + 1 + dim**0.5 / 2


@jit_inline
def get_row_scale(squared_norm: float32) -> float32:
    return max(np.sqrt(squared_norm), MIN_NORM) * float32(1 / ROW_TARGET_NORM)


@jit_inline
def quantize_row_int8(
    x: Float32Array, squared_norm: float32, scale: float32, arithmetic_error: float32, out: Array,
    source: Float32Array, prefetch_offset: int,
) -> tuple[float32, float32]:  # fmt: skip
    """Write `x / scale`, rounded and biased, to the uint8 `out`. Returns the new squared norm and a bound on the error.

    x, out : (count_padded_columns(dim),)
    source, prefetch_offset : an array and a byte offset, from which as many bytes are prefetched as `x` has
    """
    inverse_scale = splat(reciprocal(scale))
    constant = splat(_ROUNDING_CONSTANT)
    low_squares = high_squares = low_products = high_products = splat(float32(0))
    step = COLUMN_ALIGNMENT * out.itemsize  # a constant would let LLVM unroll the loop
    j = 0
    while j < len(x):
        prefetch(source, prefetch_offset + 4 * j)  # all at once would stall the core
        low, high = load(x, j), load(x, j + LANES)
        low_shifted, high_shifted = low * inverse_scale + constant, high * inverse_scale + constant
        store(out, j, bitcast(low_shifted, int32))
        store(out, j + LANES, bitcast(high_shifted, int32))
        low_rounded, high_rounded = low_shifted - constant, high_shifted - constant
        low_squares, high_squares = low_squares + low_rounded * low_rounded, high_squares + high_rounded * high_rounded
        low_products, high_products = low_products + low * low_rounded, high_products + high * high_rounded
        j += step
    new_squared_norm = lane_sum(low_squares + high_squares) * scale * scale
    product = lane_sum(low_products + high_products) * scale
    return new_squared_norm, bound_int8_error(squared_norm, new_squared_norm, product, arithmetic_error)


@jit_kernel
def _quantize_queries(
    x: Float32Array, target_norm: float, arithmetic_error: float, out: Array, scales: Float32Array,
    squared_norms: Float32Array, errors: Float32Array,
) -> None:  # fmt: skip
    """On input, `scales` are the smallest allowed. All but `x` are outputs."""
    for i in range(len(x)):
        squared_norm = dot(x[i], x[i])
        scales[i] = max(scales[i], max(np.sqrt(squared_norm), MIN_NORM) / target_norm)
        squared_norms[i], errors[i] = quantize_row_int8(
            x[i], squared_norm, scales[i], float32(arithmetic_error), out[i], x, (i + 1) * x.strides[0]
        )


def pack_int8_queries(queries: Float32Array, arithmetic_error: float) -> Int8Queries:
    """Quantize `queries` (n, dim) to the largest norm at which no product with a row overflows."""
    count, dim = queries.shape
    panel_count = ceil_div(count, TILE_QUERIES) * TILE_PANELS
    padded = np.zeros((panel_count * LANES, count_padded_columns(dim)), float32)
    padded[:count, :dim] = queries
    target_norm = np.iinfo(np.int16).max / get_max_row_norm(dim) - 1 - dim**0.5 / 2
    scales = np.abs(padded).max(axis=1) / MAX_INT8_FACTOR
    values = np.empty(padded.shape, uint8)
    squared_norms, errors = np.empty((2, len(padded)), float32)
    _quantize_queries(padded, target_norm, float(arithmetic_error), values, scales, squared_norms, errors)
    values -= uint8(INT8_BIAS)
    initial_sums = (-INT8_BIAS * values.view(int8).sum(axis=1) % 2**16).astype(int32)
    panels = aligned_zeros((panel_count, ceil_div(dim, 4), LANES), int32)
    panels[:] = values.view(int32).reshape(panel_count, LANES, -1).mT[:, : panels.shape[1]]
    return Int8Queries(panels, initial_sums, scales, squared_norms, errors)


@jit_inline
def compute_int8_tile(rows: Int32Array, first_row: int, queries: Int8Queries, panel: int) -> Any:
    """Return `sums[row][i]`: the products of `TILE_ROWS` rows from `first_row` with the panel `panel + i`."""
    column_count = queries.panels.shape[1]
    stride = rows.shape[1]
    a0 = b0 = c0 = d0 = load(queries.initial_sums, panel * LANES)
    a1 = b1 = c1 = d1 = load(queries.initial_sums, (panel + 1) * LANES)
    for j in range(column_count):
        low = load(queries.panels, (panel * column_count + j) * LANES)
        high = load(queries.panels, ((panel + 1) * column_count + j) * LANES)
        start = first_row * stride + j
        x = splat(load_scalar(rows, start))
        a0, a1 = multiply_add_int8(a0, x, low), multiply_add_int8(a1, x, high)
        x = splat(load_scalar(rows, start + stride))
        b0, b1 = multiply_add_int8(b0, x, low), multiply_add_int8(b1, x, high)
        x = splat(load_scalar(rows, start + 2 * stride))
        c0, c1 = multiply_add_int8(c0, x, low), multiply_add_int8(c1, x, high)
        x = splat(load_scalar(rows, start + 3 * stride))
        d0, d1 = multiply_add_int8(d0, x, low), multiply_add_int8(d1, x, high)
    return (a0, a1), (b0, b1), (c0, c1), (d0, d1)
