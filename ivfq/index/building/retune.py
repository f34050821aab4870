"""Another recall for an existing index: from the build's levels, or else by tuning on the stored vectors."""

from dataclasses import replace
from numbers import Real

import numpy as np

from ivfq.index.building.build import MAX_QUERY_COUNT
from ivfq.index.building.duplicates import hold_out_duplicates
from ivfq.index.building.ground_truth import GroundTruth
from ivfq.index.building.tune import tune_search
from ivfq.index.maintenance.stored_rows import DitheredRows
from ivfq.index.snapshot import MAX_EXHAUSTIVE_ROWS, IndexSnapshot
from ivfq.index.tuning import TUNED_KS, Tuning, interpolate_levels, raise_level
from ivfq.io.sampling import map_blocks, sample_stratified_indices
from ivfq.kernels.exact_knn import KnnResult
from ivfq.linalg.normalizer import describe_validated_row
from ivfq.runtime.arrays import Float32Array
from ivfq.runtime.errors import InputError

MAX_CHANGED_FRACTION = 0.25  # of the rows, after which a cached tuning is measured again
LEVEL_TOLERANCE = 0.004  # by which the highest level may fall short of a recall, and still serve it
RECALL_TOLERANCE = 0.015  # by which a search may ask for more than the stored vectors allow


def _compute_ground_truth(snapshot: IndexSnapshot) -> GroundTruth:
    source = DitheredRows(snapshot)
    transform = snapshot.quantizers.transform
    queries = snapshot.maintenance.queries
    has_own_queries = queries is not None
    held_out_count = 0 if has_own_queries else min(MAX_QUERY_COUNT, len(source) // 8)
    held_out = sample_stratified_indices(len(source), held_out_count, np.random.default_rng(0))
    queries = source.take(held_out) if queries is None else queries
    ground_truth = GroundTruth(
        transform, len(source), queries, held_out, describe_validated_row, TUNED_KS, not has_own_queries
    )

    def search_block(first_row: int, block: Float32Array) -> tuple[int, KnnResult]:
        normalized = transform.normalizer.transform(block, describe_validated_row)
        return first_row, ground_truth.search_block(
            first_row, normalized, transform.project_rows(block, describe_validated_row)
        )

    for first_row, neighbors in map_blocks(search_block, source, "Measuring recall"):
        ground_truth.knn.merge(first_row, neighbors)
    result = ground_truth if has_own_queries else hold_out_duplicates(ground_truth, source)
    for each in filter(None, (result, result.with_duplicates)):
        each.held_out = source.live_rows[each.held_out]
        each.knn.rows = source.live_rows[each.knn.rows]
    return result


def tune_snapshot(snapshot: IndexSnapshot, recall: float) -> Tuning:
    """Return a tuning for `recall`, measured on the stored vectors."""
    if recall == 1 or len(snapshot) <= MAX_EXHAUSTIVE_ROWS:
        row_count = max(len(snapshot), 1)
        return Tuning([snapshot.quantizers.n_lists], [row_count], row_count, recall)
    tuning = tune_search(
        snapshot, _compute_ground_truth(snapshot), recall, allow_lower_recall=True, serves_any_query=True
    )
    assert isinstance(tuning, Tuning)
    return tuning


def retune(snapshot: IndexSnapshot, recall: object) -> IndexSnapshot:
    """Return `snapshot` with a tuning for `recall`, and cache that in `snapshot.retuned_snapshots`."""
    if isinstance(recall, bool) or not (isinstance(recall, Real) and 0 < float(recall) <= 1):
        raise InputError(f"recall must be above 0 and at most 1, such as 0.99, or None; not {recall!r}.")
    target = float(recall)
    tuning = snapshot.tuning
    if target == tuning.target_recall:
        return snapshot.retuned_snapshots.setdefault(target, replace(snapshot))  # a copy avoids a reference cycle
    if tuning.max_recall is not None and target > tuning.max_recall + RECALL_TOLERANCE:
        raise InputError(
            f"With rerank={snapshot.vectors.kind!r} this index reaches a recall of about {tuning.max_recall:.2f}, "
            f"short of {recall}. Build it with recall={recall}, which stores more accurate vectors."
        )
    is_covered = tuning.levels and 1 - target + LEVEL_TOLERANCE >= min(level.miss_rate for level in tuning.levels)
    if tuning.levels and (is_covered or snapshot.vectors.kind is None):
        level = interpolate_levels(tuning.levels, 1 - target)
        if tuning.level and tuning.target_recall and target > tuning.target_recall:
            level = raise_level(level, tuning.level)  # which the build may have corrected beyond its prediction
        tuning = tuning._replace(target_recall=target, level=level)
        return snapshot.retuned_snapshots.setdefault(target, replace(snapshot, tuning=tuning))
    if snapshot.vectors.kind is None:
        raise InputError(
            f"With rerank=None the index stores no vectors to tune recall={recall} on. Pass n_probe, or rebuild it."
        )
    changed_count = snapshot.tuning.changed_row_count
    cached = snapshot.other_tunings.get(target)  # its `changed_row_count` is that of the index when it was measured
    if cached is None or abs(changed_count - cached.changed_row_count) > MAX_CHANGED_FRACTION * cached.row_count:
        cached = snapshot.other_tunings[target] = tune_snapshot(snapshot, target)._replace(
            changed_row_count=changed_count
        )
    return snapshot.retuned_snapshots.setdefault(target, replace(snapshot, tuning=cached))
