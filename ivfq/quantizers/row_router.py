"""A faster way than a `CentroidIndex` to find the nearest few lists of many rows. It is derived, and never stored."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy import float32, int32

from ivfq.kernels.exact_knn import search_int16
from ivfq.kernels.int8 import TILE_QUERIES, Int8Queries, pack_int8_queries
from ivfq.kernels.int16 import get_squared_norms, quantize_int16
from ivfq.kernels.ivf.coarse_search import TOP_LEVEL_LIST_SIZE
from ivfq.kernels.ivf.inverted_lists import concatenate_ranges
from ivfq.kernels.ivf.row_routing import GROUP_SIZE, Regions, allocate_routed_rows, scan_regions, select_regions
from ivfq.kernels.memory_layout import sort_by_label
from ivfq.kernels.target import LANES
from ivfq.kernels.tiles import multiply_int16
from ivfq.kmeans import fit_approximate_kmeans
from ivfq.quantizers.centroid_index import ROWS, TRAINED_COVERAGE, CentroidIndex
from ivfq.runtime.arrays import Array, Float32Array, Int32Array, as_readonly

MIN_LIST_COUNT = 512  # fewer need no second level
TYPICAL_REGION_PROBES = 16  # the two levels cost the same if a row scans this many regions
CALIBRATED_LIST_COUNT = 4  # the nearest lists of each sample row, whose regions should be scanned
MIN_ACCURACY = 0.96  # the fraction of sample rows that must get their nearest list
# Empirical costs, in multiply-adds of an int8 tile: of a centroid beyond its product, of a `CentroidIndex` search
# before it scans, and of a code that it scans, beyond one for each subspace.
CENTROID_OVERHEAD = 64
INDEX_SEARCH_OVERHEAD = 40_000
CODE_OVERHEAD = 80
MAX_COST_RATIO = 0.8  # at a similar cost, the `CentroidIndex` finds better second lists


def _pack_slots(vectors: Float32Array, bias: Array | float, slots: Array, slot_count: int) -> Int8Queries:
    """Pack `vectors` into `slots`. The other slots, and the padding, get an infinite norm."""
    padded = np.zeros((slot_count, vectors.shape[1]), float32)
    padded[slots] = vectors
    packed = pack_int8_queries(padded, 0)
    squared_norms = np.full_like(packed.squared_norms, np.inf)
    squared_norms[slots] = packed.squared_norms[slots] + bias
    return packed._replace(squared_norms=squared_norms)


def _compute_margins(points: Float32Array, centers: Float32Array) -> Float32Array:
    """Return the smallest `Regions.margin` (n, n_centers) with which each point would scan each region."""
    packed = quantize_int16(centers)
    scores = get_squared_norms(packed) - 2 * multiply_int16(quantize_int16(points), packed)
    scores -= scores.min(axis=1, keepdims=True)
    return scores / np.maximum(scores.mean(axis=1, keepdims=True), 1e-30)


def _estimate_index_cost(index: CentroidIndex) -> float:
    n_lists, dim = index.centroids.shape
    n_probe = int(index.top_level_n_probe[ROWS, CALIBRATED_LIST_COUNT.bit_length() - 1])
    scanned_count = min(n_lists, TOP_LEVEL_LIST_SIZE * n_probe)
    float_cost = 12 * dim * (len(index.top_level_centroids) + 24)  # the top level, the lookup table and the rescoring
    return INDEX_SEARCH_OVERHEAD + float_cost + scanned_count * (CODE_OVERHEAD + index.codebooks.layout.n_subspaces)


@dataclass(frozen=True)
class RowRouter:
    """Any number of threads may use it. A row's lists do not depend on the other rows."""

    regions: Regions
    centroids: Float32Array
    bias: Float32Array

    @classmethod
    def fit(cls, index: CentroidIndex, sample: Float32Array, rng: np.random.Generator) -> Self | None:
        """Calibrate on several hundred typical points. Return None where `index` itself is faster or more accurate."""
        centroids, bias = index.centroids, index.bias[ROWS]
        n_lists, dim = centroids.shape
        if n_lists < MIN_LIST_COUNT:
            return None
        clustering = fit_approximate_kmeans(centroids, int((TYPICAL_REGION_PROBES * n_lists) ** 0.5), rng, n_iter=6)
        used_labels, labels = np.unique(clustering.labels, return_inverse=True)
        centers = clustering.centroids[used_labels]
        order, starts = sort_by_label(labels.astype(int32), len(centers))
        sizes = np.diff(starts)
        padded_sizes = -(-sizes // GROUP_SIZE) * GROUP_SIZE

        packed = quantize_int16(centroids)
        offsets = get_squared_norms(packed) + bias
        nearest, _ = search_int16(quantize_int16(sample), packed, offsets, CALIBRATED_LIST_COUNT)
        margins = _compute_margins(sample, centers)
        margin = float32(np.quantile(np.take_along_axis(margins, labels[nearest], axis=1), TRAINED_COVERAGE))
        scanned_count = len(centers) + ((margins <= margin) * padded_sizes).sum(axis=1).mean()
        if scanned_count * (dim + CENTROID_OVERHEAD) > MAX_COST_RATIO * _estimate_index_cost(index):
            return None

        first_slots = np.append(0, np.cumsum(padded_sizes))
        slots = concatenate_ranges(first_slots[:-1], sizes)
        list_indices = np.zeros(first_slots[-1] + TILE_QUERIES, int32)
        list_indices[slots] = order
        regions = Regions(
            centers=_pack_slots(centers, 0, np.arange(len(centers)), len(centers)),
            members=_pack_slots(centroids[order], bias[order], slots, len(list_indices)),
            first_panels=(first_slots // LANES).astype(int32),
            list_indices=list_indices,
            margin=margin,
        )
        router = cls(regions, centroids, bias)
        # Int8 cannot tell centroids apart that are close together beside their norms, as in tight clusters.
        return router if (router.find_lists(sample, 1) == nearest[:, :1]).mean() >= MIN_ACCURACY else None

    def find_lists(self, points: Float32Array, count: int) -> Int32Array:
        """Return about the nearest lists (n, count) of `points` (n, dim): the nearest first, padded with -1."""
        rows = allocate_routed_rows(points, self.regions)
        select_regions(points, self.regions, rows)
        order, _ = sort_by_label(rows.nearest_regions, len(self.regions.first_panels))  # near rows share the cache
        out = np.empty((len(points), count), int32)
        scan_regions(points, rows, order, self.regions, as_readonly(self.centroids), as_readonly(self.bias), out)
        return out
