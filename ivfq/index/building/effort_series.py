"""Measuring the recall as one effort rises: the lists scanned, or the rows re-ranked."""

import math
from collections.abc import Callable

import numpy as np

from ivfq.index.building.measurement import Measurement, RecallMeter
from ivfq.index.searching.effort import UNSTOPPED_PROGRESS
from ivfq.index.tuning import EffortLevel
from ivfq.kernels.ivf.search import LOG_PROGRESS
from ivfq.runtime.progress import track_progress

# The factors by which the mean effort should grow from one measurement to the next, and by which it must
PROBE_STEP = 1.6
CANDIDATE_STEP = 1.6
MIN_STEP = 1.1
MAX_THRESHOLD_RATIO = 10  # between two measurements, beyond which the recall is too uneven to interpolate
MIN_THRESHOLD = 1e-15  # about the least progress that the kernel computes
FIRST_MARGIN_FRACTION = 0.25  # of the pilot's
# The probes are measured with a pilot margin, which grows while that gains a fraction of the recall.
PILOT_MARGIN = 0.12
PILOT_STEP = 1.5
MAX_PILOT_GAIN = 0.02
PILOT_PROBES = 24  # of which a level without a threshold scans its first stage
MAX_PILOT_CANDIDATES = 2000
MAX_INT8_CANDIDATES = 1 << 13
MAX_STEPS = 64
HARD_GAIN_WEIGHT = 0.25


def _adapt_factor(factor: float, growth: float, step: float, max_factor: float) -> float:
    """Return the factor on a kernel parameter that should give `step`, after `factor` made the effort grow so."""
    return min(max(factor ** min(math.log(step, max(growth, 1.01)), 2), 1.05), max_factor)


def _compute_gain(lower: Measurement, higher: Measurement) -> float:
    hard_gain = HARD_GAIN_WEIGHT * float(np.max(lower.hard_miss_rates - higher.hard_miss_rates))
    return max(higher.mean_recall - lower.mean_recall, hard_gain)


def _measure_series(
    first: Measurement,
    measure_next: Callable[[Measurement], Measurement],
    get_size: Callable[[Measurement], float],
    min_size: int,
    max_size: int,
    min_gain: float,
) -> list[Measurement]:
    """Raise one effort until its mean reaches `max_size`, or is beyond `min_size` and gains less than `min_gain`."""
    series = [first]
    for _ in track_progress(range(MAX_STEPS), "Tuning", MAX_STEPS):
        last = series[-1]
        if get_size(last) >= 0.99 * max_size or last.recalls.min() == 1:
            break
        series.append(new := measure_next(last))
        has_grown = get_size(new) >= max(min_size, MIN_STEP**3 * get_size(last))
        if has_grown and _compute_gain(last, new) < min_gain * last.mean_recall:
            break
    return series


def _bisect_thresholds(
    meter: RecallMeter, lower: Measurement, higher: Measurement, min_gain: float
) -> list[Measurement]:
    """Return the measurements that interpolation needs between `lower` and `higher`, by ascending threshold.

    Between well separated clusters, the progress of queries differs by many orders of magnitude.
    """
    low, high = lower.level.min_progress, higher.level.min_progress
    if high <= MAX_THRESHOLD_RATIO * low or _compute_gain(lower, higher) < min_gain:
        return []
    middle = meter.measure(lower.level._replace(min_progress=math.sqrt(low * high)), lower)
    below, above = (_bisect_thresholds(meter, *pair, min_gain) for pair in ((lower, middle), (middle, higher)))
    return [*below, middle, *above]


def measure_probes(meter: RecallMeter, pilot: EffortLevel, min_gain: float) -> list[Measurement]:
    factor = 3.0

    def measure_next(last: Measurement) -> Measurement:
        nonlocal factor
        level = last.level
        if level.min_progress == UNSTOPPED_PROGRESS:
            min_progress = max(float(np.median(last.log[:, LOG_PROGRESS])), 1e-6)
        else:
            min_progress = min(factor * level.min_progress, 1e20)
        n_probe = max(MIN_STEP * level.n_probe, PROBE_STEP * last.mean_probes)
        new = meter.measure(level._replace(min_progress=min_progress, n_probe=n_probe), last)
        factor = _adapt_factor(factor, new.mean_probes / last.mean_probes, PROBE_STEP, 3)
        return new

    first = meter.measure(pilot._replace(min_progress=UNSTOPPED_PROGRESS, n_probe=1))
    n_lists = meter.snapshot.quantizers.n_lists
    _, *rest = _measure_series(first, measure_next, lambda each: each.mean_probes, 8, n_lists, min_gain)
    # Any threshold up to the least progress gives the first measurement, so the curve starts there.
    least_progress = max(float(first.log[:, LOG_PROGRESS].min()), MIN_THRESHOLD)
    first = first._replace(level=first.level._replace(min_progress=least_progress))
    return [first, *(_bisect_thresholds(meter, first, rest[0], min_gain) if rest else []), *rest]


def choose_pilot_level(meter: RecallMeter) -> EffortLevel:
    """Return a level whose margin loses few of the neighbors in the first lists; those lost would hide other losses."""
    last = meter.measure(EffortLevel(1, UNSTOPPED_PROGRESS, PILOT_MARGIN, PILOT_PROBES, 4 * meter.k))
    while meter.snapshot.vectors.kind and last.mean_candidates < MAX_PILOT_CANDIDATES:
        n_candidates = max(MIN_STEP * last.level.n_candidates, 2 * last.mean_candidates)
        wider = meter.measure(
            last.level._replace(margin=PILOT_STEP * last.level.margin, n_candidates=n_candidates), last
        )
        if wider.mean_recall - last.mean_recall <= MAX_PILOT_GAIN * wider.mean_recall:
            break
        last = wider
    return last.level


def measure_candidates(meter: RecallMeter, pilot: Measurement, min_gain: float) -> list[Measurement]:
    snapshot = meter.snapshot
    if snapshot.vectors.kind is None:
        return [pilot]
    factor = 2.0

    def measure_next(last: Measurement) -> Measurement:
        nonlocal factor
        n_candidates = max(MIN_STEP * last.level.n_candidates, CANDIDATE_STEP * last.mean_candidates)
        margin = min(factor * last.level.margin, 1e6)
        new = meter.measure(last.level._replace(margin=margin, n_candidates=n_candidates), last)
        factor = _adapt_factor(factor, new.mean_candidates / last.mean_candidates, CANDIDATE_STEP, 2)
        return new

    first = meter.measure(
        pilot.level._replace(margin=FIRST_MARGIN_FRACTION * pilot.level.margin, n_candidates=1.2 * meter.k)
    )
    max_size = min(len(snapshot), MAX_INT8_CANDIDATES if snapshot.vectors.kind == "int8" else len(snapshot))
    return _measure_series(first, measure_next, lambda each: each.mean_candidates, 3 * meter.k, max_size, min_gain)
