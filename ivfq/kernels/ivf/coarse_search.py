"""Finding the lists that a query should probe.

A large set of centroids is itself a small IVF-PQ index. The search compares the query with the top-level centroids,
scans the codes of the centroids in the nearest top-level lists, and computes exact distances to the best of those.
That is what makes many short lists affordable.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy import float32, int32

from ivfq.kernels.distances import compute_selected_distances
from ivfq.kernels.ivf.scan import IvfPq, allocate_scan_buffers, convert_slots_to_rows, scan_lists
from ivfq.kernels.jit import jit_kernel
from ivfq.kernels.simd import load_scalar
from ivfq.kernels.topk import BUFFER_PADDING, sort_top_k
from ivfq.runtime.arrays import BoolArray, Float32Array, Int32Array, as_readonly

TOP_LEVEL_LIST_SIZE = 128  # centroids in a top-level list, on average
NO_EXCLUDED_ROWS: BoolArray = as_readonly(np.zeros(0, bool))


class CoarseSearchContext(NamedTuple):
    centroids: Float32Array  # (n_lists, dim)
    bias: Float32Array  # (n_lists,): added to each list's score for the ranking
    top_level: IvfPq  # its rows are the centroids
    top_level_n_probe: Int32Array  # top-level lists to scan for up to 1, 2, 4... probes
    excluded_mask: BoolArray  # empty
    is_dot: bool


@register_jitable
def count_centroid_candidates(n_probe: int) -> int:
    """Return how many centroids must be compared exactly to find the nearest `n_probe`, despite their codes' errors."""
    return n_probe + n_probe // 2 + 8


@register_jitable
def search_centroids(
    points: Float32Array, n_probe: int, context: CoarseSearchContext
) -> tuple[Int32Array, Float32Array]:
    """Return the nearest lists (n, n_probe) of `points` (n, dim), and their scores without the bias."""
    return rank_centroids(points, n_probe, count_centroid_candidates(n_probe), context)


@jit_kernel
def rank_centroids(
    points: Float32Array, n_probe: int, candidate_count: int, context: CoarseSearchContext
) -> tuple[Int32Array, Float32Array]:
    """Like `search_centroids`, among the `candidate_count` centroids whose codes are nearest.

    A row is padded with -1 if the scanned top-level lists hold too few centroids. The order must be exact, because a
    scan stops at the first centroid that is far enough.
    """
    centroids, bias, top_level, top_level_n_probe, excluded_mask, is_dot = context
    top_level_count = len(top_level.centroids)
    if 3 * candidate_count + TOP_LEVEL_LIST_SIZE > len(centroids):  # a scan would cost more than it saves
        candidate_count = len(centroids)
    exponent = 0
    while 1 << exponent < n_probe:
        exponent += 1
    scanned_count = np.int64(top_level_n_probe[exponent]) if exponent < len(top_level_n_probe) else top_level_count

    # Two allocations in place of four, for the latency of a single query.
    results = np.empty((2, len(points), n_probe), int32)
    probes, distances = results[0], results[1].view(float32)
    scratch = np.empty((2, top_level_count + BUFFER_PADDING), int32)
    top_lists, top_scores = scratch[0], scratch[1].view(float32)
    buffers = allocate_scan_buffers(top_level.codebooks, candidate_count)
    scores, candidates = buffers.scores, buffers.candidates
    for n in range(len(points)):
        point = points[n]
        if candidate_count < len(centroids):
            for i in range(top_level_count):
                top_lists[i] = i
            compute_selected_distances(point, top_level.centroids, top_lists, top_level_count, is_dot, top_scores)
            top_probes = top_lists[: sort_top_k(top_scores, top_lists, top_level_count, scanned_count)]
            count = scan_lists(point, top_probes, top_scores, top_level, excluded_mask, candidate_count, buffers)
            convert_slots_to_rows(top_level.base_lists.rows, top_level.delta_lists.rows, candidates, count)
        else:
            count = len(centroids)
            for i in range(count):
                candidates[i] = i
        compute_selected_distances(point, centroids, candidates, count, is_dot, scores)
        for i in range(count):
            scores[i] += load_scalar(bias, candidates[i])
        count = sort_top_k(scores, candidates, count, n_probe)
        for i in range(count):
            probes[n, i] = candidates[i]
            distances[n, i] = scores[i] - load_scalar(bias, candidates[i])
        for i in range(count, n_probe):
            probes[n, i] = -1
    return probes, distances


@jit_kernel
def extend_probes(
    point: Float32Array, coarse: CoarseSearchContext, probes: Int32Array, centroid_distances: Float32Array, count: int
) -> tuple[Int32Array, Float32Array]:
    """Return `probes` followed by the others of the nearest `count` lists, and their distances.

    The coarse search is approximate, so a wider one need not start with the lists of a narrower one.
    """
    new_probes, new_distances = search_centroids(point.reshape(1, -1), count, coarse)
    all_probes = np.empty(len(probes) + count, np.int32)
    all_distances = np.empty(len(probes) + count, float32)
    is_listed = np.zeros(len(coarse.centroids), np.bool_)
    for i in range(len(probes)):
        is_listed[probes[i]] = True
        all_probes[i] = probes[i]
        all_distances[i] = centroid_distances[i]
    total = len(probes)
    for i in range(count):
        if new_probes[0, i] >= 0 and not is_listed[new_probes[0, i]]:
            all_probes[total] = new_probes[0, i]
            all_distances[total] = new_distances[0, i]
            total += 1
    return all_probes[:total], all_distances[:total]
