"""A query's lookup table (LUT) of products with the codewords, and its sums over a block of codes."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32, uint8, uint16

from ivfq.kernels.instructions import lookup_nibbles
from ivfq.kernels.jit import jit_function, jit_inline
from ivfq.kernels.pq.layout import BLOCK_SIZE, SUBSPACE_GROUP_SIZE
from ivfq.kernels.simd import (
    absolute,
    average,
    bitcast,
    disable_unrolling,
    iota,
    lane_max,
    load,
    load_as,
    load_repeated,
    load_scalar,
    maximum,
    prefetch,
    splat,
    stack_allocate,
    store,
    store_bytes,
    store_folded,
    store_scalar,
)
from ivfq.kernels.target import AVX2, LANES, VECTOR_BYTES
from ivfq.runtime.arrays import Array, Float32Array, Int64Array, UInt8Array

# Whether 8-bit codes are looked up with byte shuffles. That needs one block's subspace to fill one vector, and x86's
# rule that an index with its top bit set gives zero. The sums are the same either way.
SHUFFLES_8_BIT_CODES = AVX2 and VECTOR_BYTES == BLOCK_SIZE


class LutQuantization(NamedTuple):
    """A sum of byte entries stands for `sum * step + base`."""

    step: float32
    base: float32


@jit_inline
def _convert_to_differences(lut: UInt8Array, n_subspaces: int) -> None:
    """Rewrite each subspace's 256 entries, as 16 rows of 16, in the form that `_sum_with_shuffles` reads.

    Rows 8-15 become the differences (modulo 256) of successive rows. Rows 0-7 become those of `row i - row (i + 8)`.
    """
    second_row_mask = bitcast(splat(int32(0)) - (iota(0) >> splat(int32(2))), uint8)
    for start in range(0, 256 * n_subspaces, 256):
        for low in range(start + 96, start, -32):
            high_difference = load(lut, low + 128) - load(lut, low + 112)
            store(lut, low, load(lut, low) - load(lut, low - 16) - high_difference)
            store(lut, low + 128, high_difference)
        high_difference = load(lut, start + 128) - (load_repeated(lut, start + 128) & second_row_mask)
        store(lut, start, load(lut, start) - (load_repeated(lut, start) & second_row_mask) - high_difference)
        store(lut, start + 128, high_difference)


@jit_inline
def _multiply_16_codewords(
    query: Float32Array, codewords: Float32Array, subspace_offsets: Int64Array, out: Float32Array
) -> float32:
    """Write each subspace's `query . codeword` to `out`, and return the largest magnitude."""
    largest = zero = splat(float32(0))
    for subspace in range(len(subspace_offsets) - 1):
        low = high = zero  # the same 16 codewords twice, if a vector has 16 lanes
        for j in range(load_scalar(subspace_offsets, subspace), load_scalar(subspace_offsets, subspace + 1)):
            x = splat(load_scalar(query, j))
            low = low + x * load(codewords, 16 * j)
            high = high + x * load(codewords, 16 * j + 16 - LANES)
        store(out, 16 * subspace, low)
        store(out, 16 * subspace + 16 - LANES, high)
        largest = maximum(largest, maximum(absolute(low), absolute(high)))
    return lane_max(largest)


@jit_inline
def _multiply_256_codewords(
    query: Float32Array, codewords: Float32Array, subspace_offsets: Int64Array, out: Float32Array
) -> float32:
    """Like `_multiply_16_codewords`. These subspaces are wider, so it takes four sums to hide the latency."""
    largest = zero = splat(float32(0))
    for subspace in range(len(subspace_offsets) - 1):
        for first in range(0, 256, 4 * LANES):
            a = b = c = d = zero
            for j in range(load_scalar(subspace_offsets, subspace), load_scalar(subspace_offsets, subspace + 1)):
                x, start = splat(load_scalar(query, j)), 256 * j + first
                a, b = a + x * load(codewords, start), b + x * load(codewords, start + LANES)
                c, d = c + x * load(codewords, start + 2 * LANES), d + x * load(codewords, start + 3 * LANES)
            products = a, b, c, d
            for i in range(4):
                store(out, 256 * subspace + first + i * LANES, products[i])
                largest = maximum(largest, absolute(products[i]))
    return lane_max(largest)


@jit_function
def fill_lut(
    query: Float32Array, codewords: Float32Array, subspace_offsets: Int64Array, float_lut: Float32Array, lut: UInt8Array
) -> LutQuantization:
    """Quantize each `-2 query . codeword` to a byte.

    query: (dim,); codewords: (dim, codebook_size)
    float_lut (scratch) and lut (output): `codebook_size` entries for each subspace, padded to whole groups
    """
    disable_unrolling()
    codebook_size = codewords.shape[1]
    n_subspaces = len(subspace_offsets) - 1
    if codebook_size == 16:
        largest = _multiply_16_codewords(query, codewords, subspace_offsets, float_lut)
    else:
        largest = _multiply_256_codewords(query, codewords, subspace_offsets, float_lut)
    for i in range(n_subspaces * codebook_size, len(lut), LANES):
        store(float_lut, i, splat(float32(0)))

    term_count = len(lut) // 64 if codebook_size == 16 else n_subspaces
    zero_point = float32(min(128, 32767 // term_count))  # so that no sum overflows 16 bits
    step = max(largest, float32(1e-30)) / (zero_point - float32(1))
    gain, shift = splat(float32(-1) / step), splat(zero_point)
    for i in range(0, len(lut), 4 * LANES):
        a, b = load(float_lut, i) * gain + shift, load(float_lut, i + LANES) * gain + shift
        c, d = load(float_lut, i + 2 * LANES) * gain + shift, load(float_lut, i + 3 * LANES) * gain + shift
        store_bytes(lut, i, (a, b, c, d))
    if codebook_size == 16:  # each term is the average of four entries, which rounds up by half a step on average
        step = float32(4) * step
        zero_point += float32(0.5)
    elif SHUFFLES_8_BIT_CODES:
        _convert_to_differences(lut, n_subspaces)
    return LutQuantization(float32(2) * step, float32(-2) * step * zero_point * float32(term_count))


@jit_inline
def _look_up_nibbles(blocks: UInt8Array, code_offset: int, lut: UInt8Array, lut_offset: int) -> Any:
    """Return the entries for the low nibbles and for the high nibbles of one vector of code bytes."""
    codes = load(blocks, code_offset + lut_offset)
    entries = load(lut, lut_offset)
    return lookup_nibbles(entries, codes & splat(uint8(15))), lookup_nibbles(entries, codes >> splat(uint8(4)))


@jit_inline
def sum_4_bit_codes(
    blocks: UInt8Array, code_offset: int, prefetch_offset: int, lut: UInt8Array, sums: Array, sums_offset: int
) -> None:
    """Write the 32 LUT sums of the codes at byte `code_offset` of `blocks` to `sums` (uint16; output).

    Averaging four entries keeps nearly all of their 8 bits, and saves three widenings in four. Pairs of bytes are
    added as uint16; the sums of the odd bytes alone then separate the two.
    """
    byte_shift = splat(uint16(8))
    low = low_odd = high = high_odd = splat(uint16(0))
    for group in range(0, len(lut), 16 * SUBSPACE_GROUP_SIZE):
        for line in range(0, 16 * SUBSPACE_GROUP_SIZE, 64):
            prefetch(blocks, prefetch_offset + group + line)
        for part in range(0, 64, VECTOR_BYTES):
            a_low, a_high = _look_up_nibbles(blocks, code_offset, lut, group + part)
            b_low, b_high = _look_up_nibbles(blocks, code_offset, lut, group + part + 64)
            c_low, c_high = _look_up_nibbles(blocks, code_offset, lut, group + part + 128)
            d_low, d_high = _look_up_nibbles(blocks, code_offset, lut, group + part + 192)
            pairs = bitcast(average(average(a_low, b_low), average(c_low, d_low)), uint16)
            low, low_odd = low + pairs, low_odd + (pairs >> byte_shift)
            pairs = bitcast(average(average(a_high, b_high), average(c_high, d_high)), uint16)
            high, high_odd = high + pairs, high_odd + (pairs >> byte_shift)
    store_folded(sums, sums_offset, low - (low_odd << byte_shift), low_odd)
    store_folded(sums, sums_offset + 16, high - (high_odd << byte_shift), high_odd)


@jit_inline
def _look_up_byte(lut: UInt8Array, subspace: int, blocks: UInt8Array, offset: int) -> int:
    return int(load_scalar(lut, 256 * subspace + np.int64(load_scalar(blocks, offset))))


@jit_inline
def _sum_with_scalar_loads(
    blocks: UInt8Array, code_offset: int, lut: UInt8Array, n_subspaces: int, sums: Array, sums_offset: int
) -> None:
    """Eight scalar sums at a time are faster than gathers."""
    for lane in range(0, BLOCK_SIZE, 8):
        a = b = c = d = e = f = g = h = np.int64(0)
        for m in range(n_subspaces):
            i = code_offset + m * BLOCK_SIZE + lane
            a, b = a + _look_up_byte(lut, m, blocks, i), b + _look_up_byte(lut, m, blocks, i + 1)
            c, d = c + _look_up_byte(lut, m, blocks, i + 2), d + _look_up_byte(lut, m, blocks, i + 3)
            e, f = e + _look_up_byte(lut, m, blocks, i + 4), f + _look_up_byte(lut, m, blocks, i + 5)
            g, h = g + _look_up_byte(lut, m, blocks, i + 6), h + _look_up_byte(lut, m, blocks, i + 7)
        totals = a, b, c, d, e, f, g, h
        for i in range(8):
            store_scalar(sums, sums_offset + lane + i, totals[i])


@jit_inline
def _add_two_rows(lut: UInt8Array, offset: int, low_correction: Any, high: Any, indices: Any) -> Any:
    next_indices = indices - splat(uint8(16))
    low_correction = low_correction + lookup_nibbles(load_repeated(lut, offset), indices)
    low_correction = low_correction + lookup_nibbles(load_repeated(lut, offset + 16), next_indices)
    high = high + lookup_nibbles(load_repeated(lut, offset + 128), indices)
    high = high + lookup_nibbles(load_repeated(lut, offset + 144), next_indices)
    return low_correction, high, next_indices - splat(uint8(16))


@jit_inline
def _sum_with_shuffles(
    blocks: UInt8Array, code_offset: int, lut: UInt8Array, n_subspaces: int, sums: Array, sums_offset: int
) -> None:
    """Look up 32 codes in 16 shuffles. An index turns negative after its own row, so the differences add up to it."""
    byte_shift = splat(uint16(8))
    pair_sums = odd_sums = splat(uint16(0))
    for subspace in range(n_subspaces):
        codes = load(blocks, code_offset + subspace * BLOCK_SIZE)
        indices = codes & splat(uint8(127))
        high = low_correction = splat(uint8(0))
        table = 256 * subspace
        # Written out, because `disable_unrolling` keeps LLVM from doing it.
        low_correction, high, indices = _add_two_rows(lut, table, low_correction, high, indices)
        low_correction, high, indices = _add_two_rows(lut, table + 32, low_correction, high, indices)
        low_correction, high, indices = _add_two_rows(lut, table + 64, low_correction, high, indices)
        low_correction, high, indices = _add_two_rows(lut, table + 96, low_correction, high, indices)
        is_low = lookup_nibbles(splat(uint8(255)), codes)
        pairs = bitcast(high + (low_correction & is_low), uint16)
        pair_sums, odd_sums = pair_sums + pairs, odd_sums + (pairs >> byte_shift)

    # Interleave the sums of the even and the odd slots.
    scratch = stack_allocate(BLOCK_SIZE, uint16)
    store(scratch, 0, pair_sums - (odd_sums << byte_shift))
    store(scratch, 16, odd_sums)
    for i in range(0, 16, LANES):
        interleaved = load_as(scratch, i, int32) + (load_as(scratch, 16 + i, int32) << splat(int32(16)))
        store(sums, sums_offset + 2 * i, bitcast(interleaved, uint16))


@jit_function
def sum_8_bit_codes(
    blocks: UInt8Array,
    code_offset: int,
    prefetch_offset: int,
    lut: UInt8Array,
    n_subspaces: int,
    sums: Array,
    sums_offset: int,
) -> None:
    """Like `sum_4_bit_codes`, for tables of 256 entries, which fit no register."""
    disable_unrolling()
    for line in range(0, n_subspaces * BLOCK_SIZE, 64):
        prefetch(blocks, prefetch_offset + line)
    if SHUFFLES_8_BIT_CODES:
        _sum_with_shuffles(blocks, code_offset, lut, n_subspaces, sums, sums_offset)
    else:
        _sum_with_scalar_loads(blocks, code_offset, lut, n_subspaces, sums, sums_offset)
