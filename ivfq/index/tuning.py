"""The search effort that a build measured, for its own target recall and for any other."""

import math
from typing import NamedTuple

import numpy as np

from ivfq.storage import keys
from ivfq.storage.archive import Archive, ArchiveWriteSpec

TUNED_KS = (10, 100)
# Extra rows to scan for each neighbor beyond TUNED_KS: those may lie in other clusters, and so in many lists.
SCANNED_ROWS_PER_RANK = 15
MAX_CHANGED_FRACTION = 0.01  # of the rows, up to which a measured recall is still reported
MIN_MISS_RATE = 1e-4  # stands for zero on a logarithmic scale
STORED_DIGITS = 4
# The effort grows about as these powers of k.
PROBE_EXPONENT = 0.45
CANDIDATE_EXPONENT = 0.9


class EffortLevel(NamedTuple):
    """Search parameters, and the fraction of the true neighbors that they may miss."""

    miss_rate: float
    min_progress: float  # see `kernels/ivf/effort.py`
    margin: float  # see `kernels/ivf/selection.py`
    n_probe: float  # about the mean over the queries; it sets the least and the most that one of them may use
    n_candidates: float


def round_level(level: EffortLevel) -> EffortLevel:
    """Round to the digits that a file stores, so that saving changes no result."""
    return EffortLevel(*(float(f"{value:.{STORED_DIGITS}g}") for value in level))


def raise_level(level: EffortLevel, other: EffortLevel) -> EffortLevel:
    """Return `level` with each parameter at least that of `other`."""
    return EffortLevel(*map(max, level, other))._replace(miss_rate=level.miss_rate)


def interpolate_levels(levels: list[EffortLevel], miss_rate: float) -> EffortLevel:
    """Return the least effort with at most `miss_rate`, between two of the ascending `levels`; or else the last."""
    upper = next((i for i, level in enumerate(levels) if level.miss_rate <= miss_rate), len(levels) - 1)
    if upper == 0 or levels[upper].miss_rate >= miss_rate:
        return levels[upper]
    low, high = np.log(np.maximum(levels[upper - 1 : upper + 1], 1e-30))
    high[0] = max(high[0], math.log(MIN_MISS_RATE))
    weight = (math.log(max(miss_rate, MIN_MISS_RATE)) - low[0]) / min(high[0] - low[0], -1e-9)
    return round_level(EffortLevel(*np.exp(low + min(max(weight, 0), 1) * (high - low))))


class Tuning(NamedTuple):
    # For each of TUNED_KS, or for the first alone. With a `level` they are means, and otherwise every query's minimum.
    n_probe: list[int]
    n_candidates: list[int]
    row_count: int  # of the index when it was tuned
    target_recall: float | None = None
    measured_recall: float | None = None  # recall@10
    query_count: int = 0  # on which recall was measured; 0 if the search is exhaustive
    changed_row_count: int = 0  # rows added or removed since
    level: EffortLevel | None = None  # for `target_recall`; None if per-query effort was not calibrated
    levels: list[EffortLevel] | None = None  # for other recalls, by ascending effort
    level_k: int = TUNED_KS[0]  # at which the levels were measured; only a temporary index has another
    far_distance: float | None = None  # squared and normalized; few sample queries had their neighbors beyond it
    max_recall: float | None = None  # at which the codes or the rounded vectors leveled off, if they did

    @classmethod
    def from_archive(cls, archive: Archive) -> Tuning:
        metadata = archive.metadata[keys.TUNING]
        fields = {name: metadata[key] for name, key in keys.TUNING_FIELDS.items()}
        if effort := metadata.get(keys.TUNING_EFFORT):
            fields["level"] = EffortLevel(*effort[keys.EFFORT_LEVEL])
            fields["levels"] = [EffortLevel(*level) for level in effort[keys.EFFORT_LEVELS]]
            fields["far_distance"] = effort.get(keys.EFFORT_FAR_DISTANCE)
            fields["max_recall"] = effort[keys.EFFORT_MAX_RECALL]
        return cls(**fields, changed_row_count=metadata.get(keys.TUNING_CHANGED_ROWS, 0))

    def to_write_spec(self) -> ArchiveWriteSpec:
        metadata = {key: getattr(self, name) for name, key in keys.TUNING_FIELDS.items()}
        if self.changed_row_count:
            metadata[keys.TUNING_CHANGED_ROWS] = self.changed_row_count
        if self.level and self.levels:
            metadata[keys.TUNING_EFFORT] = {
                keys.EFFORT_LEVEL: list(self.level),
                keys.EFFORT_LEVELS: [list(level) for level in self.levels],
                keys.EFFORT_FAR_DISTANCE: self.far_distance,
                keys.EFFORT_MAX_RECALL: self.max_recall,
            }
        return ArchiveWriteSpec({keys.TUNING: metadata})

    @property
    def is_exhaustive(self) -> bool:
        """Whether every row is a candidate for every query."""
        return self.level is None and self.n_candidates[0] >= self.row_count and self.target_recall is not None

    def record_changes(self, row_count: int) -> Tuning:
        """Return the tuning after `row_count` rows were added or removed."""
        return self._replace(changed_row_count=self.changed_row_count + row_count)

    def get_valid_recall(self, row_count: int) -> float | None:
        """Return `measured_recall`, or None if it may not hold for the index, which now has `row_count` rows."""
        changed_count = max(self.changed_row_count, abs(row_count - self.row_count))  # older files have no count
        is_valid = self.query_count == 0 or changed_count <= MAX_CHANGED_FRACTION * self.row_count
        return self.measured_recall if is_valid else None

    def get_n_probe(self, rank: float, n_lists: int) -> float:
        """Return about the probes that find the neighbors up to `rank`, which under a filter exceeds k."""
        extra_probes = max(0, rank - max(TUNED_KS[-1], self.level_k)) * SCANNED_ROWS_PER_RANK * n_lists / self.row_count
        if self.level:
            return float(self.level.n_probe * max(1, rank / self.level_k) ** PROBE_EXPONENT + extra_probes)
        return _scale_to_k(self.n_probe, rank, PROBE_EXPONENT) + extra_probes

    def get_n_candidates(self, k: int, row_count: int) -> float:
        """Return about the rows to re-rank. A larger `row_count` puts more rows within the codes' error."""
        if self.level:
            return float(self.level.n_candidates * max(1, k / self.level_k) ** CANDIDATE_EXPONENT)
        if self.n_candidates[0] >= self.row_count:
            return row_count
        n_candidates = _scale_to_k(self.n_candidates, k, CANDIDATE_EXPONENT)
        minimum = 1.6 * (k - TUNED_KS[-1]) + min(k, TUNED_KS[-1])
        return float(max(n_candidates, minimum) * max(1, row_count / self.row_count) ** 0.5)


def _scale_to_k(measured: list[int], k: float, exponent: float) -> float:
    """Interpolate between the values at TUNED_KS, biased upward, and extrapolate in proportion to `k**exponent`."""
    fraction = min(1, max(0, math.log(max(k, 1) / TUNED_KS[0], TUNED_KS[1] / TUNED_KS[0]))) ** 0.5
    excess = max(1, k / TUNED_KS[len(measured) - 1])
    return float(measured[0] * (measured[-1] / measured[0]) ** fraction * excess**exponent) - 1e-9
