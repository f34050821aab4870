"""The sums of distances that silhouettes need, with each pair of rows computed once.

The rows are sorted by cluster. Each block of one cluster's rows is compared with itself and with all later rows. Both
sides are first centered on the block, so rounding stays small beside its sums, however far it is from the other rows.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32

from ivfq.kernels.int16 import dot
from ivfq.kernels.jit import jit_function, jit_inline, jit_kernel
from ivfq.kernels.memory_layout import find_cache_line_start
from ivfq.kernels.pairwise import (
    EUCLIDEAN,
    MANHATTAN,
    PRODUCT,
    center_panel,
    compute_float_tile,
    compute_panel_distances,
)
from ivfq.kernels.simd import compare_le_mask, load_scalar, minimum, splat, store
from ivfq.kernels.target import LANES
from ivfq.kernels.tiles import PANEL, pack_panels
from ivfq.runtime.arrays import Float32Array, Float64Array, Int32Array, Int64Array, as_readonly
from ivfq.runtime.progress import track_progress
from ivfq.runtime.threads import parallel_map

# The shape of the distances that are computed at a time.
BLOCK_ROWS = 128
BLOCK_COLUMNS = 256
# A squared distance below this fraction of the two squared norms loses digits to cancellation in the expanded form,
# so its tile is computed again from differences.
MIN_EXPANDED_FRACTION = float32(0.01)


class ClusterDistances(NamedTuple):
    """Both have shape (n_rows,)."""

    intra_sums: Float64Array  # the sum of the row's distances to its own cluster
    nearest_means: Float64Array  # its lowest mean distance to another cluster


@jit_inline
def _store_expanded_tile(
    products: Any, squared_norms: Float32Array, panel_norms: Any, tile_start: int, out: Float32Array
) -> bool:
    """Write a tile's squared distances as `|x|² + |y|² - 2 x·y`. Returns whether all of them are accurate."""
    min_margins = splat(float32(0))
    for tile_row in range(4):
        row = tile_start + tile_row
        squared_norm = splat(load_scalar(squared_norms, min(row, len(squared_norms) - 1)))
        for half in range(2):
            norm_sums = panel_norms[half] + squared_norm
            distances = norm_sums - splat(float32(2)) * products[tile_row][half]
            min_margins = minimum(min_margins, distances - norm_sums * splat(MIN_EXPANDED_FRACTION))
            store(out, row * BLOCK_COLUMNS + half * LANES, distances)
    return compare_le_mask(splat(float32(0)), min_margins) == (1 << LANES) - 1


@jit_function
def _compute_distances(
    rows: Float32Array,
    squared_norms: Float32Array,
    center: Float32Array,
    panels: Int32Array,
    kind: int,
    centered_panel: Float32Array,
    out: Float32Array,
) -> None:
    """Write Manhattan, or else squared Euclidean, distances to `out` (BLOCK_ROWS * BLOCK_COLUMNS,).

    `rows` already has `center` subtracted, and `panels` does not. `centered_panel` is scratch.
    """
    panel_bits = centered_panel.view(int32)
    for panel_index in range(len(panels)):
        panel_norms = center_panel(panels[panel_index], center, centered_panel)
        panel_out = out[panel_index * PANEL :]
        if kind == MANHATTAN:
            compute_panel_distances(rows, panel_bits, kind, panel_out, BLOCK_COLUMNS)
            continue
        for start in range(0, len(rows), 4):
            products = compute_float_tile(rows, start, centered_panel, PRODUCT)
            if not _store_expanded_tile(products, squared_norms, panel_norms, start, panel_out):
                tile_out = panel_out[start * BLOCK_COLUMNS :]
                compute_panel_distances(rows[start : start + 4], panel_bits, kind, tile_out, BLOCK_COLUMNS)


@jit_inline
def _center_block(block: Float32Array, center: Float32Array, centered: Float32Array, norms: Float32Array) -> None:
    """Write the other three arguments; `norms` is squared. The center is a median of three, which no outlier moves."""
    for column in range(len(center)):
        first, middle, last = block[0, column], block[len(block) // 2, column], block[len(block) - 1, column]
        center[column] = max(min(first, middle), min(max(first, middle), last))
    for row in range(len(block)):
        for column in range(len(center)):
            centered[row, column] = block[row, column] - center[column]
        norms[row] = dot(centered[row], centered[row])


@jit_inline
def _accumulate_distances(distances: Float32Array, kind: int, column_sums: Float32Array) -> float32:
    """Add one row's `distances` to `column_sums`, and return their sum. For EUCLIDEAN it takes the square roots."""
    total = float32(0)
    for column in range(len(distances)):
        distance = np.sqrt(distances[column]) if kind == EUCLIDEAN else distances[column]
        column_sums[column] += distance
        total += distance
    return total


@jit_kernel
def _sum_block_distances(
    rows: Float32Array, panels: Int32Array, cluster_offsets: Int64Array, cluster: int, start: int, kind: int
) -> tuple[Float64Array, Float64Array, Float32Array]:
    """Compare the block of `cluster` that begins at row `start` with all rows from `start` on.

    Returns
    -------
    intra_sums, nearest_means : (block_rows,)
        As in `ClusterDistances`, but over those rows only.
    column_sums : (n_rows - start,)
        For each of those rows, the sum of its distances to the block.
    """
    block = rows[start : min(start + BLOCK_ROWS, cluster_offsets[cluster + 1])]
    centered = np.empty(block.shape, float32)
    squared_norms = np.empty(len(block), float32)
    center = np.zeros(rows.shape[1], float32)
    _center_block(block, center, centered, squared_norms)
    scratch = np.empty(panels.shape[1] + 16, float32)
    scratch = scratch[find_cache_line_start(scratch) :]
    distances = np.empty((BLOCK_ROWS, BLOCK_COLUMNS), float32)

    intra_sums = np.zeros(len(block))
    nearest_means = np.full(len(block), np.inf)
    column_sums = np.zeros(len(rows) - start, float32)
    current_cluster = cluster
    current_sums = np.zeros(len(block))  # of the distances to `current_cluster` so far
    for window_start in range(start // PANEL * PANEL, len(rows), BLOCK_COLUMNS):
        window_stop = window_start + BLOCK_COLUMNS
        window_panels = panels[window_start // PANEL : window_stop // PANEL]
        _compute_distances(centered, squared_norms, center, window_panels, kind, scratch, distances.ravel())
        segment_start = max(window_start, start)  # a segment is the part of one cluster that is in the window
        while segment_start < min(window_stop, len(rows)):
            cluster_stop = cluster_offsets[current_cluster + 1]
            segment_stop = min(window_stop, cluster_stop)
            segment_sums = column_sums[segment_start - start : segment_stop - start]
            for row in range(len(block)):
                segment = distances[row, segment_start - window_start : segment_stop - window_start]
                current_sums[row] += _accumulate_distances(segment, kind, segment_sums)
            if segment_stop == cluster_stop:
                cluster_size = cluster_stop - cluster_offsets[current_cluster]
                for row in range(len(block)):
                    if current_cluster == cluster:
                        intra_sums[row] = current_sums[row]
                    else:
                        nearest_means[row] = min(nearest_means[row], current_sums[row] / cluster_size)
                    current_sums[row] = 0
                current_cluster += 1
            segment_start = segment_stop
    return intra_sums, nearest_means, column_sums


def compute_cluster_distances(rows: Float32Array, cluster_offsets: Int64Array, kind: int) -> ClusterDistances:
    """Compute the two terms of every row's silhouette.

    Parameters
    ----------
    rows : (n_rows, dim), sorted by cluster
    cluster_offsets : (n_clusters + 1,), the first row of each cluster, and then `n_rows`
    kind : EUCLIDEAN, SQUARED or MANHATTAN
    """
    panels = pack_panels(as_readonly(rows.view(int32)))
    cluster_ranges = list(pairwise(cluster_offsets.tolist()))
    blocks = [
        (cluster, start)
        for cluster, (cluster_start, cluster_stop) in enumerate(cluster_ranges)
        for start in range(cluster_start, cluster_stop, BLOCK_ROWS)
    ]
    results = parallel_map(_sum_block_distances, ((rows, panels, cluster_offsets, *block, kind) for block in blocks))
    intra_sums = np.zeros(len(rows))
    nearest_means = np.full(len(rows), np.inf)
    earlier_sums = np.zeros(len(rows))  # of each row's distances to the current cluster's earlier blocks
    for (cluster, start), result in zip(track_progress(blocks, "Silhouettes", len(blocks)), results, strict=True):
        block_intra_sums, block_nearest_means, column_sums = result
        stop = start + len(block_intra_sums)
        intra_sums[start:stop] = block_intra_sums + earlier_sums[start:stop]
        np.minimum(nearest_means[start:stop], block_nearest_means, out=nearest_means[start:stop])
        earlier_sums[start:] += column_sums
        cluster_start, cluster_stop = cluster_ranges[cluster]
        if stop == cluster_stop:
            later_means = earlier_sums[stop:] / (cluster_stop - cluster_start)
            np.minimum(nearest_means[stop:], later_means, out=nearest_means[stop:])
            earlier_sums[stop:] = 0
    return ClusterDistances(intra_sums, nearest_means)
