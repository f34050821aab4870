"""The cheapest effort for each recall.

A search misses a neighbor by not scanning its list, or by not re-ranking it. Each loss is measured against its own
effort, and their product predicts every combination. The cheapest combinations are the levels.
"""

from typing import NamedTuple

import numpy as np

from ivfq.index.building.effort_series import choose_pilot_level, measure_candidates, measure_probes
from ivfq.index.building.measurement import Measurement, RecallMeter
from ivfq.index.searching.cost import estimate_scan_cost
from ivfq.index.snapshot import IndexSnapshot
from ivfq.index.tuning import EffortLevel, round_level
from ivfq.runtime.arrays import Array

PILOT_PROBE_LOSS = 0.04  # at which the candidates are measured
SUBDIVISIONS = 6  # of a step, for the prediction
LEVEL_RATIO = 0.65  # between the miss rates of the stored levels
HARD_TOLERANCE = 0.017  # by which the miss rate of hard queries may exceed the one promised
MAX_HARD_COST_FACTOR = 3  # by which they may raise the cost of a typical query
FREE_COST_FACTOR = 1.15
MIN_FREE_THRESHOLD_FACTOR = 2
MAX_PROBE_EXCESS = 1.15  # of a level's `n_probe` over the mean that it gave
# Unusual queries lose more in the re-rank, so its loss is also weighted as one more kind of hard query.
CANDIDATE_LOSS_WEIGHT = 3.5


class _Curve(NamedTuple):
    """A series of measurements, subdivided. Each field has one value for each point."""

    thresholds: Array
    margins: Array
    planned_probes: Array
    recalls: Array  # less the margin
    hard_recalls: Array  # (3, n_points)
    n_probe: Array
    n_candidates: Array

    @classmethod
    def from_series(cls, series: list[Measurement]) -> _Curve:
        points = np.arange((len(series) - 1) * SUBDIVISIONS + 1) / SUBDIVISIONS

        def subdivide(values: list[float]) -> Array:
            return np.exp(np.interp(points, np.arange(len(series)), np.log(np.maximum(values, 1e-30))))

        def subdivide_recall(miss_rates: list[float]) -> Array:
            """Misses fall geometrically toward their floor, which may be far above zero."""
            floor = min(miss_rates) - 0.002
            return 1 - floor - subdivide([rate - floor for rate in miss_rates])

        return cls(
            subdivide([each.level.min_progress for each in series]),
            subdivide([each.level.margin for each in series]),
            subdivide([each.level.n_probe for each in series]),
            subdivide_recall([each.level.miss_rate for each in series]),
            np.array(
                [subdivide_recall(rates) for rates in np.transpose([each.hard_miss_rates for each in series]).tolist()]
            ),
            subdivide([each.mean_probes for each in series]),
            subdivide([each.mean_candidates for each in series]),
        )


def _predict_levels(
    snapshot: IndexSnapshot,
    probes: _Curve,
    candidates: _Curve,
    pilot: Measurement,
    serves_any_query: bool,
    has_typical_costs: bool,
) -> list[EffortLevel]:
    """Return the cheapest combinations of the two curves, which cross at `pilot`, by ascending effort."""
    miss_rates = 1 - np.outer(probes.recalls, candidates.recalls) / max(1 - pilot.level.miss_rate, 1e-3)
    costs = estimate_scan_cost(snapshot, probes.n_probe[:, None], candidates.n_candidates[None])
    hard_miss_rates = np.zeros_like(miss_rates)
    if serves_any_query:
        hard_recalls = probes.hard_recalls[:, :, None] * candidates.hard_recalls[:, None]
        rates = 1 - hard_recalls / np.maximum(1 - pilot.hard_miss_rates, 1e-3)[:, None, None]
        # What no effort can find, because of the codes or of rounding, does not count against the hard queries.
        unavoidable = rates.min(axis=(1, 2), keepdims=True) - miss_rates.min()
        hard_miss_rates = (rates - np.maximum(unavoidable, HARD_TOLERANCE)).max(axis=0)
        candidate_losses = candidates.recalls.max() - candidates.recalls
        weighted = miss_rates + (CANDIDATE_LOSS_WEIGHT - 1) * candidate_losses
        hard_miss_rates = np.maximum(hard_miss_rates, weighted - HARD_TOLERANCE)

    levels: list[EffortLevel] = []
    for limit in miss_rates.min() + np.append(LEVEL_RATIO ** np.arange(1, 16), 0):
        is_enough = miss_rates <= limit
        is_affordable = is_enough & (costs <= MAX_HARD_COST_FACTOR * costs[is_enough].min())
        promised = np.where(is_affordable, np.maximum(miss_rates, hard_miss_rates), np.inf)
        is_enough = promised <= max(limit, promised.min())
        i, j = np.unravel_index(np.where(is_enough, costs, np.inf).argmin(), costs.shape)
        # Between well separated clusters, a much higher threshold costs the sample nearly nothing, and protects others.
        highest = np.flatnonzero(costs[:, j] <= FREE_COST_FACTOR * costs[i, j])[-1]
        is_much_higher = probes.thresholds[highest] >= MIN_FREE_THRESHOLD_FACTOR * probes.thresholds[i]
        if serves_any_query and has_typical_costs and is_much_higher:
            i = highest
        level = EffortLevel(
            miss_rate=max(0, min(promised[i, j], limit)),
            min_progress=probes.thresholds[i],
            margin=candidates.margins[j],
            n_probe=min(probes.planned_probes[i], MAX_PROBE_EXCESS * probes.n_probe[i]),
            n_candidates=candidates.n_candidates[j],
        )
        if not levels or level.miss_rate < levels[-1].miss_rate:
            levels.append(round_level(level))
    return levels


def measure_levels(
    meter: RecallMeter, min_gain: float, serves_any_query: bool, has_typical_costs: bool = True
) -> list[EffortLevel]:
    """Without `has_typical_costs`, the meter's queries stop early at any threshold, so a high one only seems free."""
    by_probes = measure_probes(meter, choose_pilot_level(meter), min_gain)
    pilot = next(each for each in by_probes if each.mean_recall >= by_probes[-1].mean_recall - PILOT_PROBE_LOSS)
    by_candidates = measure_candidates(meter, pilot, min_gain)
    curves = _Curve.from_series(by_probes), _Curve.from_series(by_candidates)
    return _predict_levels(meter.snapshot, *curves, pilot, serves_any_query, has_typical_costs)
