"""Selecting, sorting and merging the smallest scores.

- Candidate buffers are unsorted parallel arrays `scores` and `items`, with `BUFFER_PADDING` spare entries after the
  `count` in use. Equal scores are ordered by item, so no result depends on the order of arrival.
- Sorted lists take one entry at a time (`insert_sorted`) or another sorted list (`merge_top_k`). Of equal scores, the
  earlier arrival comes first.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy import float32, int32, int64

from ivfq.kernels.instructions import compress_store
from ivfq.kernels.jit import jit_function, jit_inline, jit_kernel
from ivfq.kernels.simd import (
    compare_le_mask,
    disable_unrolling,
    lane_max,
    lane_min,
    load,
    load_scalar,
    maximum,
    minimum,
    popcount,
    select_if_less,
    splat,
    stack_allocate,
    store,
    store_scalar,
)
from ivfq.kernels.target import LANES
from ivfq.runtime.arrays import Array, Float32Array, Int32Array, Int64Array, ceil_div
from ivfq.runtime.threads import parallel_for

MAX_DISTANCE = float32(3e38)  # above every real score
PADDING_SENTINEL = float32(3.4e38)  # above MAX_DISTANCE, so that padding passes no bound
BUFFER_PADDING = 48  # one block of 32 appended candidates, and a whole vector stored after them
MAX_RANK_SORT_COUNT = 256
MAX_INSERTION_SORT_COUNT = 12  # quicksort leaves ranges of this length to one final insertion sort
MAX_BISECTION_STEPS = 24
MAX_KERNEL_SEGMENT_LENGTH = 48  # up to which an insertion sort is faster than a call to NumPy


@jit_inline
def count_at_most(scores: Float32Array, count: int, bound: float32) -> int:
    """The vector after the `count` scores must hold `PADDING_SENTINEL`."""
    total = 0
    for i in range(0, count, LANES):
        total += popcount(compare_le_mask(load(scores, i), splat(bound)))
    return total


@jit_inline
def _find_min_max(scores: Float32Array, count: int) -> tuple[float32, float32]:
    store(scores, count, splat(scores[0]))
    lows = highs = load(scores, 0)
    for i in range(LANES, count, LANES):
        lows = minimum(lows, load(scores, i))
        highs = maximum(highs, load(scores, i))
    return lane_min(lows), lane_max(highs)


@jit_inline
def _sort_by_rank(scores: Float32Array, items: Int32Array, count: int) -> bool:
    """Sort without branches, by counting each score's rank. If there are ties, change nothing and return False."""
    sorted_scores = stack_allocate(MAX_RANK_SORT_COUNT, float32)
    sorted_items = stack_allocate(MAX_RANK_SORT_COUNT, int32)
    store(scores, count, splat(PADDING_SENTINEL))
    rank_sum = 0
    for i in range(count):
        rank = count_at_most(scores, count, scores[i]) - 1
        store_scalar(sorted_scores, rank, scores[i])
        store_scalar(sorted_items, rank, items[i])
        rank_sum += rank
    if rank_sum != count * (count - 1) // 2:
        return False
    for i in range(0, count, LANES):
        store(scores, i, load(sorted_scores, i))
        store(items, i, load(sorted_items, i))
    return True


@jit_inline
def _precedes(score: float32, item: int32, other_score: float32, other_item: int32) -> bool:
    return bool((score < other_score) | ((score == other_score) & (item < other_item)))


@jit_inline
def _partition_range(scores: Float32Array, items: Int32Array, start: int, stop: int) -> int:
    """Branchless Lomuto partition around a pseudo-random pivot. Returns the pivot's final index."""
    pivot = start + ((stop * 0x9E3779B1 + start) >> 8) % (stop - start)
    pivot_score, pivot_item = load_scalar(scores, pivot), load_scalar(items, pivot)
    scores[pivot], items[pivot] = scores[stop - 1], items[stop - 1]
    boundary = start
    for i in range(start, stop - 1):
        score, item = load_scalar(scores, i), load_scalar(items, i)
        store_scalar(scores, i, load_scalar(scores, boundary))
        store_scalar(items, i, load_scalar(items, boundary))
        store_scalar(scores, boundary, score)
        store_scalar(items, boundary, item)
        boundary += int64(_precedes(score, item, pivot_score, pivot_item))  # type: ignore[assignment]
    scores[stop - 1], items[stop - 1] = scores[boundary], items[boundary]
    scores[boundary], items[boundary] = pivot_score, pivot_item
    return boundary


@jit_function
def sort_scores(scores: Float32Array, items: Int32Array, count: int) -> None:
    """Sort a candidate buffer: by rank if it is short and has no ties, else by quicksort and a final insertion sort."""
    disable_unrolling()
    if count <= MAX_RANK_SORT_COUNT and _sort_by_rank(scores, items, count):
        return
    stack = stack_allocate(128, int64)  # (start, stop) pairs
    stack_size = 0
    start, stop = int64(0), count
    while stack_size or stop - start > MAX_INSERTION_SORT_COUNT:
        if stop - start > MAX_INSERTION_SORT_COUNT:
            pivot = _partition_range(scores, items, start, stop)
            is_left_shorter = pivot - start < stop - pivot  # pushing the longer side keeps the stack logarithmic
            store_scalar(stack, stack_size, pivot + 1 if is_left_shorter else start)
            store_scalar(stack, stack_size + 1, stop if is_left_shorter else pivot)
            stack_size += 2
            start, stop = (start, pivot) if is_left_shorter else (pivot + 1, stop)
        else:
            stack_size -= 2
            start, stop = load_scalar(stack, stack_size), load_scalar(stack, stack_size + 1)
    for i in range(1, count):
        score, item = load_scalar(scores, i), load_scalar(items, i)
        j = i
        while j and _precedes(score, item, load_scalar(scores, j - 1), load_scalar(items, j - 1)):
            store_scalar(scores, j, load_scalar(scores, j - 1))
            store_scalar(items, j, load_scalar(items, j - 1))
            j -= 1
        store_scalar(scores, j, score)
        store_scalar(items, j, item)


@jit_inline
def append_masked(
    scores: Float32Array, items: Int32Array, count: int, new_scores: Any, new_items: Any, mask: int
) -> int:
    """Append the lanes of the vectors `new_scores` and `new_items` that are set in `mask`. Returns the new count."""
    compress_store(scores, count, new_scores, mask)
    compress_store(items, count, new_items, mask)
    return count + popcount(mask)


@jit_inline
def _bisect_scores(scores: Float32Array, count: int, min_k: int, max_k: int) -> float32:
    """Return a bound that at least `min_k` scores do not exceed, and if possible at most `max_k`. It pads `scores`."""
    low, bound = _find_min_max(scores, count)
    store(scores, count, splat(PADDING_SENTINEL))
    for _ in range(MAX_BISECTION_STEPS if count > max_k else 0):
        middle = low + (bound - low) * float32(0.5)
        count_below = count_at_most(scores, count, middle)
        low, bound = (middle, bound) if count_below < min_k else (low, middle)
        if min_k <= count_below <= max_k:
            break
    return bound


@jit_function
def find_order_statistic(scores: Float32Array, count: int, rank: int, slack: int) -> float32:
    """Return the score at a rank from `rank` to `rank + slack`, counted from 1. It pads `scores`."""
    disable_unrolling()
    limit = splat(_bisect_scores(scores, count, rank, rank + slack))
    largest = lowest = splat(-PADDING_SENTINEL)
    for i in range(0, count, LANES):
        values = load(scores, i)
        largest = maximum(largest, select_if_less(limit, values, lowest, values))
    return lane_max(largest)


@jit_inline
def keep_at_most(scores: Float32Array, items: Int32Array, count: int, bound: float32) -> int:
    """Move the padded scores that do not exceed `bound` to the front, in their order, and return their count."""
    kept_count = 0
    for i in range(0, count, LANES):
        values = load(scores, i)
        mask = compare_le_mask(values, splat(bound))
        kept_count = append_masked(scores, items, kept_count, values, load(items, i), mask)
    return kept_count


@jit_function
def partition_top_k(scores: Float32Array, items: Int32Array, count: int, min_k: int, max_k: int) -> tuple[int, float32]:
    """Move the `min_k` to `max_k` smallest scores to the front. Returns their count, and a bound that none exceeds."""
    disable_unrolling()
    if count <= max_k:
        return count, MAX_DISTANCE
    bound = _bisect_scores(scores, count, min_k, max_k)
    kept_count = keep_at_most(scores, items, count, bound)
    if kept_count > max_k:  # bisection fails on ties, and on scores of very different magnitudes
        sort_scores(scores, items, kept_count)
        return min_k, scores[min_k - 1]
    return kept_count, bound


@jit_inline
def sort_top_k(scores: Float32Array, items: Int32Array, count: int, k: int) -> int:
    """Move the `k` smallest scores to the front, in ascending order. Returns `min(count, k)`."""
    if count > k + 40:
        count, _ = partition_top_k(scores, items, count, k, k + 16)
    sort_scores(scores, items, count)
    return min(count, k)


def allocate_sorted_lists(list_count: int, k: int) -> tuple[Int32Array, Float32Array]:
    """Return empty (rows, scores) for `insert_sorted`, for scores that are not negative.

    Each list is in columns 1 to `k`. Column 0 is a sentinel, and the later columns pad the last vector.
    """
    scores = np.full((list_count, 1 + ceil_div(k, LANES) * LANES), MAX_DISTANCE)
    scores[:, 0] = -1
    return np.full(scores.shape, -1, int32), scores


@jit_inline
def insert_sorted(rows: Int32Array, scores: Float32Array, list_index: int, row: int, score: float32) -> None:
    """Insert into one list of `allocate_sorted_lists`. It shifts a vector at a time, without branching on lanes."""
    new_score = splat(score)
    list_start = list_index * rows.shape[1]
    for i in range(list_start + rows.shape[1] - LANES, list_start, -LANES):
        previous, current = load(scores, i - 1), load(scores, i)
        # For the first two vectors, stopping early saves less than a mispredicted branch costs.
        is_done = i > list_start + 2 * LANES and load_scalar(scores, i - 1) <= score
        shifted_rows = select_if_less(new_score, previous, load(rows, i - 1), splat(int32(row)))
        store(rows, i, select_if_less(new_score, current, shifted_rows, load(rows, i)))
        store(scores, i, minimum(maximum(previous, new_score), current))
        if is_done:
            break


@jit_kernel
def merge_top_k(
    rows: Int64Array, scores: Float32Array, first_row: int, new_rows: Array, new_scores: Float32Array
) -> None:
    """Merge ascending lists in place, and keep the `k` smallest scores of each.

    rows, scores : (n, k), input and output
    new_rows, new_scores : (n, k); `first_row` is added to each new row
    """
    k = rows.shape[1]
    for i in range(len(rows)):
        new_count = 0
        while new_count < k and new_scores[i, new_count] < scores[i, k - 1 - new_count]:
            new_count += 1
        old_count = k - new_count
        while new_count:  # from the back, so that no entry is overwritten before it has moved
            target = old_count + new_count - 1
            if old_count and scores[i, old_count - 1] > new_scores[i, new_count - 1]:
                old_count -= 1
                rows[i, target], scores[i, target] = rows[i, old_count], scores[i, old_count]
            else:
                new_count -= 1
                rows[i, target], scores[i, target] = first_row + new_rows[i, new_count], new_scores[i, new_count]


@jit_kernel
def _sort_short_segments(start: int, stop: int, segment_starts: Int64Array, keys: Int64Array) -> None:
    for segment in range(start, stop):
        first, end = segment_starts[segment], segment_starts[segment + 1]
        if end - first > MAX_KERNEL_SEGMENT_LENGTH:
            continue
        for i in range(first + 1, end):
            key = keys[i]
            j = i
            while j > first and keys[j - 1] > key:
                keys[j] = keys[j - 1]
                j -= 1
            keys[j] = key


def sort_segments(segment_starts: Int64Array, keys: Int64Array) -> None:
    """Sort each `keys[segment_starts[i] : segment_starts[i + 1]]` in place."""
    parallel_for(_sort_short_segments, len(segment_starts) - 1, 256 * len(keys), segment_starts, keys)
    long_segments = np.flatnonzero(np.diff(segment_starts) > MAX_KERNEL_SEGMENT_LENGTH)
    starts, stops = segment_starts[long_segments].tolist(), segment_starts[long_segments + 1].tolist()
    for start, stop in zip(starts, stops, strict=True):
        keys[start:stop].sort()


@jit_inline
def get_buffer_capacity(k: int) -> int:
    """Return the number of candidates above which a query's buffer is cut back to about `k`."""
    return 2 * k + 32


@register_jitable
def get_max_kept_count(k: int) -> int:
    """Return how many candidates a final selection of `k` may keep. The slack saves partitioning steps."""
    return k + k // 8
