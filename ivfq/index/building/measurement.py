"""Measuring one level of effort against the exact neighbors of sample queries."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ivfq.index.building.ground_truth import GroundTruth
from ivfq.index.searching.brute_force import rerank_rows
from ivfq.index.searching.plan import plan_search
from ivfq.index.searching.query import search_batch
from ivfq.index.snapshot import IndexSnapshot
from ivfq.index.tuning import EffortLevel, Tuning, round_level
from ivfq.kernels.ivf.search import LOG_CANDIDATES, LOG_COLUMNS, LOG_PROBES
from ivfq.linalg.normalizer import describe_validated_row
from ivfq.linalg.recall import get_tie_limit
from ivfq.quantizers.results import allocate_results
from ivfq.runtime.arrays import Array, BoolArray

# Users' queries are often harder than held-out rows, as short texts are against long ones. The sample queries whose
# neighbors are furthest stand for them, with their misses multiplied by a factor.
FAR_FRACTION = 0.2
FAR_MISS_FACTOR = 1.35
NEW_TOPIC_MISS_FACTOR = 2.0
MEAN_STANDARD_ERRORS = 1.5  # added to the miss rate of the means, which are few
COST_SAMPLE_STEP = 8


class Measurement(NamedTuple):
    level: EffortLevel  # its `miss_rate` includes a margin, by about which new queries will differ
    hard_miss_rates: Array  # (3,): of the far queries and of both kinds of mixture, with their factors and margins
    mean_recall: float  # like the next two, without the mixtures
    mean_probes: float
    mean_candidates: float
    recalls: Array  # (len(all_queries),)
    log: Array  # (len(all_queries), LOG_COLUMNS)


def _estimate_miss_rate(recalls: Array, standard_errors: float = 0) -> float:
    if not len(recalls):
        return 0.0
    return float(1 - recalls.mean() + standard_errors * recalls.std() / math.sqrt(len(recalls)))


class RecallMeter:
    def __init__(self, snapshot: IndexSnapshot, ground_truth: GroundTruth) -> None:
        self.snapshot = snapshot.remove_rows(ground_truth.held_out)
        self.ground_truth = ground_truth
        self.k = k = ground_truth.ks[0]
        queries, knn = ground_truth.all_queries, ground_truth.knn
        self.typical_count = count = len(ground_truth.queries)
        self.far_queries = np.argsort(knn.scores[:count, k - 1], kind="stable")[-math.ceil(FAR_FRACTION * count) :]
        far_distance = float(knn.scores[self.far_queries[0], k - 1])
        has_distances = far_distance > 0 and not ground_truth.transform.is_dot
        self.tuning = Tuning(
            [1], [1], len(self.snapshot), level_k=k, far_distance=far_distance if has_distances else None
        )
        # With more ties than are stored, a row is a hit if the index itself finds it as near as the true neighbors.
        self.tie_limits = np.full((len(queries), 1), -np.inf)
        is_tied = ground_truth.has_unresolved_ties(k)
        if is_tied.any() and snapshot.vectors.kind:
            distances, rows = allocate_results(int(is_tied.sum()), k)
            rerank_rows(snapshot, queries[is_tied], knn.rows[is_tied, :k], distances, rows)
            self.tie_limits[is_tied] = get_tie_limit(distances[:, -1:])

    def _search(self, level: EffortLevel, is_selected: BoolArray) -> tuple[Array, Array]:
        """Return the recalls and the log of the selected queries."""
        snapshot = replace(self.snapshot, tuning=self.tuning._replace(level=level))
        log = np.empty((int(is_selected.sum()), LOG_COLUMNS), np.float32)
        log[:] = snapshot.quantizers.n_lists, len(snapshot), 1, 1  # what brute force amounts to
        plan = plan_search(snapshot, self.k, None, None, log=log)
        distances, rows = search_batch(
            snapshot, self.ground_truth.all_queries[is_selected], plan, describe_validated_row
        )
        is_hit = self.ground_truth.mark_hits(rows, is_selected) | (distances <= self.tie_limits[is_selected])
        return is_hit.mean(axis=1), log

    def measure(self, level: EffortLevel, lower: Measurement | None = None) -> Measurement:
        """Search with `level`. Of the queries that a `lower` level solved, only a sample is repeated, for the cost."""
        level = round_level(level)
        if lower is None:
            recalls, log = self._search(level, np.ones(len(self.tie_limits), bool))
        else:
            is_solved = lower.recalls == 1
            is_selected = ~is_solved
            is_selected[np.flatnonzero(is_solved)[::COST_SAMPLE_STEP]] = True
            recalls, log = lower.recalls.copy(), lower.log.copy()
            recalls[is_selected], log[is_selected] = self._search(level, is_selected)
            is_sampled = is_selected & is_solved
            for column in (LOG_PROBES, LOG_CANDIDATES):
                log[~is_selected, column] *= log[is_sampled, column].sum() / max(lower.log[is_sampled, column].sum(), 1)
        typical, mixtures = np.split(recalls, [self.typical_count])
        miss_rate = _estimate_miss_rate(typical, self.ground_truth.margin)
        hard_miss_rates = (
            FAR_MISS_FACTOR * _estimate_miss_rate(typical[self.far_queries]),
            NEW_TOPIC_MISS_FACTOR * _estimate_miss_rate(mixtures[::2]),
            _estimate_miss_rate(mixtures[1::2], MEAN_STANDARD_ERRORS),
        )
        n_probe, n_candidates = log[: self.typical_count, [LOG_PROBES, LOG_CANDIDATES]].mean(axis=0).tolist()
        return Measurement(
            level._replace(miss_rate=miss_rate),
            np.minimum(hard_miss_rates, 1),
            float(typical.mean()),
            n_probe,
            n_candidates,
            recalls,
            log,
        )
