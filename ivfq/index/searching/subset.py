"""The exact search of a narrow filter's rows. They are packed once the filter has served enough queries."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy import float32, int32

from ivfq.index.searching.prepared import BoundKernel, bind_kernel
from ivfq.index.snapshot import IndexSnapshot
from ivfq.kernels.arguments import pack_arguments
from ivfq.kernels.error_bound import compute_error_bound
from ivfq.kernels.int8 import Int8Queries, count_padded_columns, pack_int8_queries
from ivfq.kernels.ivf.rerank import decode_vectors, merge_reranked, rerank_batch
from ivfq.kernels.ivf.subset_scan import GROUP_ROWS, MARGIN_FACTOR, PackedSubset, SubsetContext, search_subset
from ivfq.runtime.arrays import Float32Array, Int64Array, aligned_copy, as_readonly, ceil_div

CHUNK_VALUES = 1 << 16  # packed at a time, so that the temporary arrays stay in the cache
CENTER_SAMPLE_SIZE = 256
MAX_STALE_FRACTION = 1 / 16  # of the packed rows, that may be added or removed before packing again


class SubsetRows(NamedTuple):
    """The allowed rows, by where their most accurate vectors are."""

    inliers: Int64Array  # ascending rows of the index
    outlier_positions: Int64Array  # in the outlier segment

    @classmethod
    def from_rows(cls, snapshot: IndexSnapshot, rows: Int64Array) -> Self:
        outlier_rows = snapshot.outliers.rows
        if not len(outlier_rows):
            return cls(rows, rows[:0])
        positions = outlier_rows.searchsorted(rows)
        is_outlier = outlier_rows.take(positions, mode="clip") == rows
        return cls(rows[~is_outlier], positions[is_outlier])


class PackedRows(NamedTuple):
    """Vectors never change within a generation, so later snapshots can use these too."""

    rows: Int64Array  # ascending
    subset: PackedSubset

    @classmethod
    def from_rows(cls, snapshot: IndexSnapshot, rows: Int64Array) -> Self:
        transform, context = snapshot.quantizers.transform, snapshot.rerank_context
        dim = transform.input_dim
        arithmetic_error = float(compute_error_bound(dim).arithmetic)
        center = np.zeros(count_padded_columns(dim), float32)
        if not transform.is_dot:  # rounding errors are in proportion to the norms
            sample = rows[:: ceil_div(len(rows), CENTER_SAMPLE_SIZE)].copy()
            center[:dim] = decode_vectors(context, sample, dim)[0].mean(axis=0)

        padded_rows = np.pad(rows, (0, -len(rows) % GROUP_ROWS), "edge")
        step = GROUP_ROWS * ceil_div(CHUNK_VALUES, GROUP_ROWS * dim)
        offsets = np.zeros(len(padded_rows), float32)
        chunks = []
        for start in range(0, len(padded_rows), step):
            vectors, corrections = decode_vectors(context, padded_rows[start : start + step], dim)
            vectors -= center[:dim]
            chunks.append(pack_int8_queries(vectors, arithmetic_error))
            if not transform.is_dot:
                squared_norms = np.einsum("ij,ij->i", vectors, vectors)
                margins = MARGIN_FACTOR * arithmetic_error * (squared_norms - corrections)
                offsets[start : start + step] = squared_norms + corrections - margins
        offsets[len(rows) :] = np.inf
        packed = Int8Queries(*(aligned_copy(np.concatenate(field)) for field in zip(*chunks, strict=True)))
        norms = np.sqrt(packed.squared_norms * float32(1 + 2 * arithmetic_error))
        return cls(rows, PackedSubset(packed, norms, offsets, padded_rows.astype(int32), center))

    @property
    def nbytes(self) -> int:
        return self.subset.vectors.panels.nbytes + 36 * len(self.rows)

    def create_context(self, snapshot: IndexSnapshot, rows: Int64Array) -> SubsetContext | None:
        """Return a context that searches exactly the ascending `rows`, or None if they differ too much from these."""
        subset = self.subset
        if np.array_equal(rows[: len(self.rows)], self.rows):
            unpacked_rows = rows[len(self.rows) :]
            stale_count = len(unpacked_rows)
        else:
            positions = self.rows.searchsorted(rows)
            is_packed = self.rows.take(positions, mode="clip") == rows
            unpacked_rows, positions = rows[~is_packed], positions[is_packed]
            stale_count = len(unpacked_rows) + len(self.rows) - len(positions)
            offsets = np.full(len(subset.offsets), np.inf, float32)
            offsets[positions] = subset.offsets[positions]
            subset = subset._replace(offsets=offsets)
        if stale_count > MAX_STALE_FRACTION * len(self.rows):
            return None
        return SubsetContext(subset, unpacked_rows.astype(int32), snapshot.rerank_context)


def bind_subset_search(snapshot: IndexSnapshot, rows: SubsetRows, context: SubsetContext | None) -> BoundKernel:
    """Return `run(queries, distances, rows)`, which is true for an invalid query. A `context` has `rows.inliers`."""
    if context is None:
        run = bind_kernel(rerank_batch, snapshot.rerank_context, rows.inliers[None], True)
    else:
        run = bind_kernel(search_subset, pack_arguments(context))
    if not len(rows.outlier_positions):
        return run
    outliers = snapshot.outlier_snapshot.rerank_context, rows.outlier_positions[None]
    return partial(_run_with_outliers, run, bind_kernel(merge_reranked, *outliers, as_readonly(snapshot.outliers.rows)))


def _run_with_outliers(
    search_inliers: BoundKernel,
    merge_outliers: BoundKernel,
    queries: Float32Array,
    distances: Float32Array,
    rows: Int64Array,
) -> bool:
    distances.fill(np.inf)  # there may be fewer than k inliers
    return bool(search_inliers(queries, distances, rows) or merge_outliers(queries, distances, rows))
