"""Finding the nearest lists of the rows to encode, on int8 centroids that are grouped into small regions.

A row needs only a few lists, so unlike `coarse_search.py` this makes no lookup table and keeps no top-k buffer. A
region is scanned if its distance is within a margin of the nearest one's, and lane-wise minima select the candidates.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32, uint8

from ivfq.kernels.distances import compute_row_distance
from ivfq.kernels.instructions import extract_int8_sums, multiply_add_int8
from ivfq.kernels.int8 import (
    TILE_PANELS,
    TILE_ROWS,
    Int8Queries,
    compute_int8_tile,
    count_padded_columns,
    get_row_scale,
    quantize_row_int8,
)
from ivfq.kernels.int16 import dot
from ivfq.kernels.jit import jit_function, jit_inline, jit_kernel
from ivfq.kernels.memory_layout import prefetch_row
from ivfq.kernels.simd import (
    compare_le_mask,
    count_trailing_zeros,
    disable_unrolling,
    iota,
    lane_min,
    lane_sum,
    load,
    load_scalar,
    minimum,
    select_if_less,
    splat,
    store,
    to_float,
)
from ivfq.kernels.target import LANES
from ivfq.kernels.topk import BUFFER_PADDING, MAX_DISTANCE, partition_top_k, sort_scores
from ivfq.runtime.arrays import Float32Array, Int32Array, Int64Array, ceil_div

GROUP_SIZE = 16  # a region is padded to whole groups.
BUCKET_COUNT = 4 * GROUP_SIZE  # each keeps its best centroid. A row's best two seldom share one.
MASK_BITS = 64
STEP_PANELS = 4  # multiplied at a time
RESCORED_COUNT = 3  # candidates among which float32 chooses the nearest


class Regions(NamedTuple):
    """The `squared_norms` of both `Int8Queries` are infinite for padding, and those of `members` include the bias."""

    centers: Int8Queries
    members: Int8Queries  # the centroids by region, then one tile of padding
    first_panels: Int32Array  # (region_count + 1,): of each region in `members`
    list_indices: Int32Array  # of each slot of `members`
    margin: float32  # as a fraction of the way from the nearest region's squared distance to the mean one


class RoutedRows(NamedTuple):
    """The output of `select_regions`."""

    words: Int32Array  # the int8 rows, padded to whole tiles
    scales: Float32Array
    masks: Int64Array  # (n, mask words): a bit for each region to scan
    nearest_regions: Int32Array  # (n,)


def allocate_routed_rows(points: Float32Array, regions: Regions) -> RoutedRows:
    row_count, dim = points.shape
    return RoutedRows(
        np.zeros((row_count + TILE_ROWS, count_padded_columns(dim) // 4), int32),
        np.zeros(row_count + TILE_ROWS, float32),
        np.empty((row_count, ceil_div(len(regions.first_panels) - 1, MASK_BITS)), np.int64),
        np.empty(row_count, int32),
    )


@jit_inline
def _store_scores(sums: Any, packed: Int8Queries, panel: int, factor: float32, out: Float32Array, index: int) -> None:
    products = to_float(extract_int8_sums(sums)) * load(packed.scales, panel * LANES)
    store(out, index, load(packed.squared_norms, panel * LANES) + splat(factor) * products)


@jit_function
def _score_panels(
    row: Int32Array, scale: float32, packed: Int8Queries, panels: Int32Array, count: int, out: Float32Array
) -> None:
    """Write the squared distances, less the row's squared norm, to `panels[:count]`, rounded up to `STEP_PANELS`."""
    disable_unrolling()
    column_count = packed.panels.shape[1]
    stride = column_count * LANES
    for i in range(0, count, STEP_PANELS):
        p = load_scalar(panels, i), load_scalar(panels, i + 1), load_scalar(panels, i + 2), load_scalar(panels, i + 3)
        a, b = load(packed.initial_sums, p[0] * LANES), load(packed.initial_sums, p[1] * LANES)
        c, d = load(packed.initial_sums, p[2] * LANES), load(packed.initial_sums, p[3] * LANES)
        for j in range(column_count):
            quad = splat(load_scalar(row, j))
            a = multiply_add_int8(a, quad, load(packed.panels, p[0] * stride + j * LANES))
            b = multiply_add_int8(b, quad, load(packed.panels, p[1] * stride + j * LANES))
            c = multiply_add_int8(c, quad, load(packed.panels, p[2] * stride + j * LANES))
            d = multiply_add_int8(d, quad, load(packed.panels, p[3] * stride + j * LANES))
        sums = a, b, c, d
        for r in range(STEP_PANELS):
            _store_scores(sums[r], packed, p[r], float32(-2) * scale, out, (i + r) * LANES)


@jit_function
def _select_regions(scores: Float32Array, regions: Regions, masks: Int64Array) -> int:
    """Set a bit of `masks` for each region to scan, and return the nearest. `scores` are those of the centers."""
    disable_unrolling()
    region_count = len(regions.first_panels) - 1
    minima, totals = splat(MAX_DISTANCE), splat(float32(0))
    for i in range(0, region_count, LANES):
        values = load(scores, i)
        minima = minimum(minima, values)
        totals = totals + select_if_less(values, splat(MAX_DISTANCE), values, splat(float32(0)))
    nearest = lane_min(minima)
    limit = splat(nearest + regions.margin * max(lane_sum(totals) / float32(region_count) - nearest, float32(0)))
    nearest_region = 0
    for word in range(len(masks)):
        first = word * MASK_BITS
        mask = nearest_mask = np.int64(0)
        for i in range(0, min(MASK_BITS, region_count - first), LANES):
            mask |= compare_le_mask(load(scores, first + i), limit) << i
            nearest_mask |= compare_le_mask(load(scores, first + i), splat(nearest)) << i
        masks[word] = mask
        if nearest_mask:
            nearest_region = first + count_trailing_zeros(nearest_mask)
    return nearest_region


@jit_function
def _score_centers(
    rows: Int32Array, scales: Float32Array, first_row: int, centers: Int8Queries, out: Float32Array
) -> None:
    """Like `_score_panels`, for `TILE_ROWS` rows and every panel. `out` is (TILE_ROWS, padded region count)."""
    for panel in range(0, len(centers.panels), TILE_PANELS):
        sums = compute_int8_tile(rows, first_row, centers, panel)
        for r in range(TILE_ROWS):
            factor = float32(-2) * load_scalar(scales, first_row + r)
            for i in range(TILE_PANELS):
                _store_scores(sums[r][i], centers, panel + i, factor, out, r * out.shape[1] + (panel + i) * LANES)


@jit_function
def _queue_panels(masks: Int64Array, regions: Regions, out: Int32Array) -> int:
    """Write the panels of the regions in `masks` to `out`, followed by padding. Returns their count."""
    disable_unrolling()
    count = 0
    for word in range(len(masks)):
        mask = masks[word]
        while mask:
            region = word * MASK_BITS + count_trailing_zeros(mask)
            mask &= mask - 1
            start, stop = load_scalar(regions.first_panels, region), load_scalar(regions.first_panels, region + 1)
            for panel in range(start, stop, LANES):
                store(out, count + panel - start, iota(panel))
            count += stop - start
    store(out, count, splat(int32(len(regions.members.panels) - 1)))
    return count


@jit_function
def _find_bucket_minima(
    scores: Float32Array, panels: Int32Array, count: int, out_scores: Float32Array, out_slots: Int32Array
) -> None:
    """Write the best score and slot of each bucket. An empty one gets `MAX_DISTANCE`."""
    disable_unrolling()
    for first in range(BUCKET_COUNT // LANES):
        best_scores, best_slots = splat(MAX_DISTANCE), splat(int32(0))
        for i in range(first, count, BUCKET_COUNT // LANES):
            new_scores = load(scores, i * LANES)
            best_slots = select_if_less(new_scores, best_scores, iota(load_scalar(panels, i) * LANES), best_slots)
            best_scores = minimum(new_scores, best_scores)
        store(out_scores, first * LANES, best_scores)
        store(out_slots, first * LANES, best_slots)


@jit_kernel
def select_regions(points: Float32Array, regions: Regions, out: RoutedRows) -> None:
    """Quantize `points` (n, dim), and choose the regions that each is to scan."""
    padded = np.zeros(4 * out.words.shape[1], float32)
    scores = np.empty((TILE_ROWS, len(regions.centers.scales)), float32)
    for first in range(0, len(points), TILE_ROWS):
        stop = min(first + TILE_ROWS, len(points))
        for n in range(first, stop):
            for j in range(points.shape[1]):
                padded[j] = points[n, j]
            squared_norm = dot(points[n], points[n])
            out.scales[n] = scale = get_row_scale(squared_norm)
            prefetch_offset = (n + TILE_ROWS) * points.strides[0]
            quantize_row_int8(
                padded, squared_norm, scale, float32(0), out.words[n].view(uint8), points, prefetch_offset
            )
        _score_centers(out.words, out.scales, first, regions.centers, scores)
        for n in range(first, stop):
            out.nearest_regions[n] = _select_regions(scores[n - first], regions, out.masks[n])


@jit_kernel
def scan_regions(
    points: Float32Array, rows: RoutedRows, order: Int32Array, regions: Regions, centroids: Float32Array,
    bias: Float32Array, out: Int32Array,
) -> None:  # fmt: skip
    """Write the nearest lists of `points[order]` to `out` (n, at most 16): the nearest first, padded with -1."""
    list_count = out.shape[1]
    min_count = max(list_count, RESCORED_COUNT)
    panels = np.empty(len(regions.members.panels) + 2 * LANES, int32)
    scores = np.empty(len(panels) * LANES, float32)
    best_scores = np.empty(BUCKET_COUNT + BUFFER_PADDING, float32)
    best = np.empty(BUCKET_COUNT + BUFFER_PADDING, int32)
    for n in order:
        point = points[n]
        prefetch_row(points, n)
        panel_count = _queue_panels(rows.masks[n], regions, panels)
        _score_panels(rows.words[n], rows.scales[n], regions.members, panels, panel_count, scores)
        _find_bucket_minima(scores, panels, panel_count, best_scores, best)
        kept_count, _ = partition_top_k(best_scores, best, np.int64(BUCKET_COUNT), min_count, min_count + 6)
        sort_scores(best_scores, best, kept_count)

        nearest_rank, nearest_score = 0, MAX_DISTANCE
        for rank in range(RESCORED_COUNT):
            list_index = regions.list_indices[best[rank]]
            score = compute_row_distance(point, centroids, list_index, float32(1), False) + bias[list_index]
            if score < nearest_score and best_scores[rank] < MAX_DISTANCE:
                nearest_rank, nearest_score = rank, score
        best[0], best[nearest_rank] = best[nearest_rank], best[0]
        for rank in range(list_count):
            out[n, rank] = regions.list_indices[best[rank]] if best_scores[rank] < MAX_DISTANCE else -1
