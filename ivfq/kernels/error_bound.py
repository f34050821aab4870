"""The rounding-error bounds of int16 and int8 tiles. Every exact algorithm that filters with them rests on these.

Notation: x and y are rows of dimension d <= 16,385 (the largest input, and one extra column); x' and y' are their
int16 quantizations; n_x and n_y are the squared norms stored with those; T = INT16_TARGET_NORM; u = 2^-24 is the unit
roundoff of float32. A tile computes the product p of x' and y', and the squared distance t = n_x + n_y - 2p.

1. Quantization: |x' - x| <= e |x|, with e = sqrt(d) / 2T + 1.2e-6 (`row`).
   The scale is s = |x| (1 + δ) / T, where |δ| <= (d / 2 + 3) u for a float32 sum of squares in any order. Each value
   moves by at most s / 2, so the row moves by at most s sqrt(d) / 2. The part due to δ is below 0.97e-6 |x|.
   Multiplying by the rounded 1 / s adds 2u |x|, which leaves u |x| for the caller's own rounding of x to float32.

2. Arithmetic: |t - |x' - y'|²| <= a (|x'|² + |y'|²), with a = 1.01 (d + 16) u (`arithmetic`).
   The integer product is exact, because (T + sqrt(d))² < 2^31. Converting and scaling it takes three roundings, a
   stored norm takes at most d + 2 in any order, and the two additions act on values below 2 (|x'|² + |y'|²). That is
   (d + 9) u to first order. The rest of a covers the higher orders, and a caller's further additions.

3. Products: |p - x·y| <= (2e + e² + 4u) |x| |y|, by step 1 and Cauchy-Schwarz. A float32 dot product is itself within
   d u |x| |y| <= e |x| |y| / 3 of x·y. So p is within 3e |x| |y| (`product`) of either.

4. Squared distances, given both norms: by step 1, |x'|² is within (2e + e²) |x|² of |x|², and 2 x'·y' is within
   (2e + e²) (|x|² + |y|²) of 2 x·y. With step 2, and 2a for a float32 evaluation of |x - y|², t is within m (n_x + n_y)
   of the exact or the float32 squared distance, with m = 1.02 (4e + 3a) (`norm_margin`). The factor 1.02 covers e² and
   the use of n_x for |x|², because e < 0.002 and a < 0.001. By step 3, 2p is within the same margin of 2 x·y.

5. Distances, given only n_x: let D = |x - y| and D' = |x' - y'|. The triangle inequality gives |y| <= |x| + D, so
   |D' - D| <= e (2 |x| + D). Likewise |y'|² <= 2 |x'|² + 2 D'², so |t - D'²| <= a (3 |x'|² + 2 D'²). Solving these for
   D and for t gives the three functions below, with r = 1.01 (e + a) (`distance`).

Underflow adds less than 1e-35 to t, and a row with a norm below MIN_NORM moves by less than 1e-20. The absolute errors
below cover both.

For int8 tiles, x' is a row's int8 quantization and q' a query's. Their errors are too large to take the worst case.

6. Quantization: |x' - x|² = |x|² + |x'|² - 2 x·x'. In float32, in any order, that is within 2a (|x|² + |x'|²).
   `bound_int8_error` adds twice as much and takes the root E. Rounding moves a vector by at most |x|, so
   E >= |x' - x| + 0.9 a |x|. That excess covers the rounding of x itself and, with the query's, of a float32 product.

7. Distances: a float32 squared distance of at most B implies |x - q| <= (1 + a) sqrt(B), and by the triangle inequality
   |x' - q'| <= R + E_x, with R = (1 + a) sqrt(B) + E_q. Squaring separates the row's terms from the query's:
   (|x'|² - E_x²) - 2 x'·q' - 2 R E_x <= R² - |q'|². The integer product is exact. Each term takes a few roundings,
   which a factor 1 - a on both squared norms and the excess in R and E_x cover.

8. Products: x·q = x'·q' + (x - x')·q + x'·(q - q') <= x'·q' + E_x (|q'| + E_q) + |x'| E_q, by Cauchy-Schwarz.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy import float32

from ivfq.kernels.int16 import INT16_TARGET_NORM
from ivfq.kernels.jit import jit_inline

UNIT_ROUNDOFF = 2.0**-24
ABSOLUTE_ERROR = float32(1e-15)  # of a distance
ABSOLUTE_SQUARED_ERROR = float32(1e-30)  # of a squared distance or a product
PROJECTION_MARGIN_FACTOR = 2  # times `norm_margin`: allowed to a caller's projection, which may come from int16 tiles


class ErrorBound(NamedTuple):
    """Relative errors for one dimension, as derived in the module docstring."""

    row: float32  # of a quantized row, relative to its norm
    arithmetic: float32  # of a tile's float32 operations, relative to the sum of the two squared norms
    product: float32  # of a tile's product, relative to the product of the two norms
    norm_margin: float32  # of a tile's squared distance, relative to the sum of the two squared norms
    distance: float32  # of a tile's distance, relative to that distance plus twice one row's norm


@register_jitable
def compute_error_bound(dim: int) -> ErrorBound:
    """Both Python and kernels can call it."""
    row = np.sqrt(dim) / (2 * INT16_TARGET_NORM) + 1.2e-6
    arithmetic = 1.01 * (dim + 16) * UNIT_ROUNDOFF
    return ErrorBound(
        row=float32(row),
        arithmetic=float32(arithmetic),
        product=float32(3 * row),
        norm_margin=float32(1.02 * (4 * row + 3 * arithmetic)),
        distance=float32(1.01 * (row + arithmetic)),
    )


@jit_inline
def _compute_distance_error(distance: float32, squared_norm: float32, bound: ErrorBound) -> float32:
    return bound.distance * (distance + float32(2) * np.sqrt(squared_norm)) + ABSOLUTE_ERROR


@jit_inline
def bound_distance_below(tile_squared_distance: float32, squared_norm: float32, bound: ErrorBound) -> float32:
    """Return a lower bound on the true distance. `squared_norm` is the stored one of either row."""
    distance = np.sqrt(max(tile_squared_distance - float32(3) * bound.arithmetic * squared_norm, float32(0)))
    return distance - _compute_distance_error(distance, squared_norm, bound)


@jit_inline
def bound_distance_above(tile_squared_distance: float32, squared_norm: float32, bound: ErrorBound) -> float32:
    """Return an upper bound on the true distance. `squared_norm` is the stored one of either row."""
    distance = np.sqrt(max(tile_squared_distance + float32(3) * bound.arithmetic * squared_norm, float32(0)))
    return distance + _compute_distance_error(distance, squared_norm, bound)


@jit_inline
def bound_tile_distance(max_distance: float32, squared_norm: float32, bound: ErrorBound) -> float32:
    """Return the largest squared distance in a tile from a row of `squared_norm` to any row within `max_distance`."""
    distance = max_distance + _compute_distance_error(max_distance, squared_norm, bound)
    return distance * distance + float32(3) * bound.arithmetic * squared_norm


@jit_inline
def bound_int8_error(
    squared_norm: float32, new_squared_norm: float32, product: float32, arithmetic: float32
) -> float32:
    """Return E of step 6, from a vector's squared norms before and after rounding and the `product` of the two."""
    squared_norms = squared_norm + new_squared_norm
    squared_error = squared_norms * (float32(1) + float32(4) * arithmetic) - float32(2) * product
    return np.sqrt(max(squared_error, ABSOLUTE_SQUARED_ERROR))
