"""The cost model that chooses the filter of `search_exact`: a scan, int16 tiles, or int8 tiles on some axes.

Costs are for one row, in multiply-adds of an int8 tile. They affect the speed only.
"""

import numpy as np
from numpy import float32, float64

from ivfq.kernels.int8 import ROW_TARGET_NORM, TILE_QUERIES
from ivfq.linalg.pca import compute_principal_axes
from ivfq.runtime.arrays import Float32Array, ceil_div
from ivfq.runtime.blas import single_blas_thread

AXIS_COUNTS = (8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256)
MAX_TRAINING_QUERIES = 1024
SAMPLE_QUERIES = 64  # with `SAMPLE_ROWS`, the pairs on which a projection's pass rate is estimated
SAMPLE_ROWS = 512
QUERY_ERROR_RATIO = 0.7  # of a query's int8 rounding error to a row's, typically
MAX_SETUP_FRACTION = 0.03  # of a search without projections


def _estimate_scan_cost(vector_count: int, dim: int) -> float:
    """Float32 products take about four times as long as int8 ones, and each ends in a sum across lanes."""
    return vector_count * (3.7 * dim + 150)


def _estimate_int8_cost(axis_count: int, query_count: int, dim: int) -> float:
    """Return the cost of the filter alone, on `axis_count` axes, or on all columns if that is 0."""
    column_count = axis_count + 4 if axis_count else dim
    padded_query_count = ceil_div(query_count, TILE_QUERIES) * TILE_QUERIES
    centering_cost = 7 * dim + 600
    quantizing_cost = 13 * column_count + 600
    tile_cost = padded_query_count * (column_count + 30)
    return centering_cost + _estimate_scan_cost(axis_count, dim) + quantizing_cost + tile_cost


def _estimate_int16_cost(query_count: int, dim: int) -> float:
    packing_cost = 80 * dim + 400
    return packing_cost + query_count * (2.2 * dim + 20)


def _estimate_exact_score_cost(dim: int) -> float:
    return 12 * dim + 1500


def _estimate_setup_cost(axis_count: int, query_count: int, dim: int) -> float:
    """Return the total cost of a `ProjectionPlanner`."""
    subspace_iteration = axis_count * dim * (8 * min(query_count, MAX_TRAINING_QUERIES) + 40 * axis_count)
    return 2 * (4e7 + subspace_iteration + SAMPLE_ROWS * dim * (axis_count + 64))


def prefers_scan(query_count: int, dim: int) -> bool:
    """Return whether the queries are too few to repay quantizing and packing the rows for int16 tiles."""
    return _estimate_scan_cost(query_count, dim) <= _estimate_int16_cost(query_count, dim)


def get_max_pass_rate(axis_count: int, query_count: int, dim: int) -> float:
    """Return the fraction of pairs that may pass the int8 filter before another is faster. It may be negative."""
    other_cost = min(_estimate_scan_cost(query_count, dim), _estimate_int16_cost(query_count, dim))
    saving = other_cost - _estimate_int8_cost(axis_count, query_count, dim)
    return saving / (query_count * _estimate_exact_score_cost(dim))


def get_max_projected_pass_rate(column_count: int, query_count: int, dim: int) -> float:
    """Like `get_max_pass_rate`, for rows that the caller has projected to `column_count` columns."""
    saving = _estimate_int16_cost(query_count, column_count) - _estimate_int8_cost(0, query_count, column_count)
    return saving / (query_count * _estimate_exact_score_cost(dim))


def choose_max_axis_count(row_count: int, query_count: int, dim: int) -> int:
    """Return the number of principal axes that are worth computing, which may be 0."""
    max_setup_cost = MAX_SETUP_FRACTION * row_count * query_count * dim
    affordable = (count for count in AXIS_COUNTS if _estimate_setup_cost(count, query_count, dim) <= max_setup_cost)
    return max((count for count in affordable if 2 * count <= min(dim, query_count)), default=0)


def _compute_residual_norms(x: Float32Array, coordinates: Float32Array) -> Float32Array:
    """Return the norm that each row of `x` has beyond its first 1, 2, ... `coordinates`: (n, axis_count)."""
    return np.sqrt(np.maximum(np.vecdot(x, x)[:, None] - np.cumsum(np.square(coordinates), axis=1), 0))


def _estimate_lower_bounds(
    products: Float32Array, query_norms: Float32Array, row_norms: Float32Array, column_count: int, is_dot: bool
) -> Float32Array:
    """Return the scores (n_queries, n_rows) that int8 tiles would guarantee, from `products` before rounding."""
    row_error = float32(np.sqrt(column_count / 12) / ROW_TARGET_NORM)  # rounding errors are uniform
    query_error = QUERY_ERROR_RATIO * row_error
    if is_dot:
        return -2 * (products + (row_error + query_error) * np.outer(query_norms, row_norms))
    distances = np.sqrt(np.maximum(np.add.outer(query_norms**2, row_norms**2) - 2 * products, 0))
    return np.maximum(distances - np.add.outer(query_error * query_norms, row_error * row_norms), 0) ** 2


class ProjectionPlanner:
    """Finds the principal `axes` of centered `queries`, and estimates on `row_sample` how many to filter on.

    The queries' own axes leave them the shortest residuals, which multiply those of the rows in the bound.
    """

    def __init__(self, queries: Float32Array, row_sample: Float32Array, max_axis_count: int, is_dot: bool) -> None:
        self._query_count, self._dim = queries.shape
        self._sampled_queries = slice(None, None, ceil_div(self._query_count, SAMPLE_QUERIES))
        self._sample_lower_bounds = {}  # by axis count, where 0 is no projection: (sampled queries, sampled rows)
        training_queries = queries[:: ceil_div(self._query_count, MAX_TRAINING_QUERIES)]
        query_sample = queries[self._sampled_queries]
        with single_blas_thread():
            axes = compute_principal_axes(training_queries, max_axis_count, clip_norms=True, partial=True).axes
            # The error bound needs them orthonormal up to the last rounding.
            self.axes = np.ascontiguousarray(np.linalg.qr(axes.T.astype(float64))[0].T, float32)
            query_coordinates = query_sample @ self.axes.T
            row_coordinates = row_sample @ self.axes.T
            query_residuals = _compute_residual_norms(query_sample, query_coordinates)
            row_residuals = _compute_residual_norms(row_sample, row_coordinates)
            norms = np.linalg.norm(query_sample, axis=1), np.linalg.norm(row_sample, axis=1)
            self._sample_lower_bounds[0] = _estimate_lower_bounds(
                query_sample @ row_sample.T, *norms, self._dim, is_dot
            )
            for count in AXIS_COUNTS[: AXIS_COUNTS.index(max_axis_count) + 1]:
                products = query_coordinates[:, :count] @ row_coordinates[:, :count].T
                products += np.outer(query_residuals[:, count - 1], row_residuals[:, count - 1])
                self._sample_lower_bounds[count] = _estimate_lower_bounds(products, *norms, count + 1, is_dot)

    def choose_axis_count(self, bounds: Float32Array) -> int:
        """Return the cheapest count for queries that accept scores up to `bounds` (n_queries,); 0 for no projection."""
        shape = self._query_count, self._dim
        costs = {}
        for count, lower_bounds in self._sample_lower_bounds.items():
            pass_rate = np.count_nonzero(lower_bounds <= bounds[self._sampled_queries, None]) / lower_bounds.size
            exact_cost = pass_rate * self._query_count * _estimate_exact_score_cost(self._dim)
            costs[count] = _estimate_int8_cost(count, *shape) + exact_cost
        return min(costs, key=costs.__getitem__)
