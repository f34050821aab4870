"""Calibrating per-query effort: predict the levels for all recalls, then measure and correct the target's level."""

import math

from ivfq.index.building.effort_levels import HARD_TOLERANCE, MAX_HARD_COST_FACTOR, measure_levels
from ivfq.index.building.ground_truth import GroundTruth
from ivfq.index.building.measurement import Measurement, RecallMeter
from ivfq.index.searching.cost import estimate_scan_cost
from ivfq.index.snapshot import IndexSnapshot
from ivfq.index.tuning import EffortLevel, Tuning, interpolate_levels, raise_level, round_level

TOP_MISS_RATE = 0.01  # levels reach at least this, if they can
NEGLIGIBLE_FRACTION = 0.15  # of a miss rate: a step that gains less ends its series
MAX_CORRECTIONS = 4
# A mean can hide queries that lose many neighbors: the tail. It is limited for targets from MIN_TAIL_TARGET.
MIN_TAIL_TARGET = 0.95
TAIL_RECALL = 0.7
MAX_TAIL_FRACTION = 0.01
TAIL_STANDARD_ERRORS = 2
MAX_HARD_ERROR = 2 * HARD_TOLERANCE  # beyond which the measured miss rate of hard queries is corrected
HARD_MISS_FACTORS = (0.85, 0.7, 0.5, 0.3, 0.15)  # on the allowed miss rate, in successive corrections
MAX_EXCESS_RATIO = 0.92  # a correction that leaves more of the excess is not kept


def _raise_levels(levels: list[EffortLevel], other_levels: list[EffortLevel]) -> list[EffortLevel]:
    """Give each of `levels` at least the effort that `other_levels` need for its miss rate, beyond their lowest."""
    lowest = other_levels[-1].miss_rate
    return [raise_level(level, interpolate_levels(other_levels, level.miss_rate + lowest)) for level in levels]


def tune_search(
    snapshot: IndexSnapshot, ground_truth: GroundTruth, target: float, allow_lower_recall: bool, serves_any_query: bool
) -> Tuning | float:
    """Return the tuning for the recall `target`.

    If `target` is unreachable, return the reachable recall; or its tuning, with `allow_lower_recall`.
    Without `serves_any_query`, the tuning is only for `target`, and only for queries like those of `ground_truth`.
    """
    meter = RecallMeter(snapshot, ground_truth)
    allowed = 1 - target
    min_gain = NEGLIGIBLE_FRACTION * (min(allowed, TOP_MISS_RATE) if serves_any_query else allowed)
    levels = measure_levels(meter, min_gain, serves_any_query)
    if ground_truth.with_duplicates:  # a query may also fall inside a large group, whose rows are hard to rank
        group_meter = RecallMeter(snapshot, ground_truth.with_duplicates)
        group_meter.tuning = meter.tuning
        group_levels = measure_levels(group_meter, min_gain, serves_any_query, has_typical_costs=False)
        levels = _raise_levels(levels, group_levels)

    result = _reach_miss_rate(meter, levels, allowed)
    best_miss_rate = min(levels[-1].miss_rate, result.level.miss_rate)
    if result.level.miss_rate > allowed:
        reachable = 1 - result.level.miss_rate
        if not allow_lower_recall:
            return reachable
        best_miss_rate = result.level.miss_rate
        result = _reach_miss_rate(meter, levels, 1 - 0.99 * reachable)
    elif serves_any_query:
        result = _correct_for_hard_queries(meter, levels, result, target)
    return Tuning(
        [math.ceil(result.mean_probes)],
        [math.ceil(result.mean_candidates)],
        len(snapshot),
        target,
        round(result.mean_recall, 4),
        len(ground_truth.queries),
        level=round_level(result.level),
        levels=levels,
        level_k=meter.k,
        far_distance=meter.tuning.far_distance,
        max_recall=round(1 - best_miss_rate, 4) if snapshot.vectors.kind in (None, "int8") else None,
    )


def _reach_miss_rate(meter: RecallMeter, levels: list[EffortLevel], allowed: float) -> Measurement:
    """Return the measurement of a level that misses at most `allowed`, or else of the most effort that helps."""
    snapshot = meter.snapshot
    aim = allowed
    for attempt in range(MAX_CORRECTIONS):
        result = meter.measure(interpolate_levels(levels, aim))
        error = result.level.miss_rate - allowed
        if error <= 0 or aim <= levels[-1].miss_rate:
            break
        aim -= (attempt + 1) * error + 0.02 * allowed

    # The prediction fell short, so both efforts grow together.
    is_exact = snapshot.vectors.kind in ("exact", "source")
    while result.level.miss_rate > allowed:
        level = result.level
        has_all_lists = result.mean_probes >= snapshot.quantizers.n_lists
        if has_all_lists and (not is_exact or result.mean_candidates >= len(snapshot)):
            break
        higher = meter.measure(
            EffortLevel(1, 2 * level.min_progress, 1.3 * level.margin, 2 * level.n_probe, 2 * level.n_candidates)
        )
        if not is_exact and level.miss_rate - higher.level.miss_rate < (level.miss_rate - allowed) / 10:
            break
        result = higher
    return result


def _compute_hard_excess(meter: RecallMeter, measurement: Measurement, target: float) -> float:
    """Return the largest ratio to its limit among the hard queries' miss rates and an upper bound on the tail."""
    excess = float(measurement.hard_miss_rates.max()) / (1 - target + MAX_HARD_ERROR)
    if target < MIN_TAIL_TARGET:
        return excess
    count = int((measurement.recalls[: meter.typical_count] < TAIL_RECALL).sum())
    tail_bound = (count + TAIL_STANDARD_ERRORS * math.sqrt(count)) / meter.typical_count
    return max(excess, tail_bound / MAX_TAIL_FRACTION)


def _correct_for_hard_queries(
    meter: RecallMeter, levels: list[EffortLevel], result: Measurement, target: float
) -> Measurement:
    """Return `result`, or the measurement of a higher level if hard queries exceed a limit and gain from it."""
    max_cost = MAX_HARD_COST_FACTOR * estimate_scan_cost(meter.snapshot, result.mean_probes, result.mean_candidates)
    for factor in HARD_MISS_FACTORS:
        excess = _compute_hard_excess(meter, result, target)
        if excess < 1:
            break
        higher = meter.measure(interpolate_levels(levels, factor * (1 - target)))
        if estimate_scan_cost(meter.snapshot, higher.mean_probes, higher.mean_candidates) > max_cost:
            break
        has_gained = _compute_hard_excess(meter, higher, target) < MAX_EXCESS_RATIO * excess
        if has_gained and higher.level.miss_rate <= result.level.miss_rate:
            result = higher
    return result
