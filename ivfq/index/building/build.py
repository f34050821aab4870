"""The build pipeline: train, encode into sorted runs, merge, choose the re-rank vectors, and tune.

Each stage is stored as a checkpoint, from which a killed build on disk resumes.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ivfq.index.building.checkpoints import CheckpointStore, open_disk_checkpoints
from ivfq.index.building.duplicates import hold_out_duplicates
from ivfq.index.building.ground_truth import EXTRA_NEIGHBORS, GroundTruth
from ivfq.index.building.plan import BuildPlan, BuildSettings
from ivfq.index.building.runs import RunEncoder
from ivfq.index.building.tune import tune_search
from ivfq.index.history import IndexHistory, check_source_metric
from ivfq.index.maintenance.state import MaintenanceState
from ivfq.index.outliers import FitLimits
from ivfq.index.parts import TrainedParts
from ivfq.index.quantizers import IndexQuantizers
from ivfq.index.snapshot import MAX_EXHAUSTIVE_ROWS, IndexSnapshot
from ivfq.index.training import train_quantizers
from ivfq.index.tuning import TUNED_KS, Tuning
from ivfq.index.writer import IndexWriter
from ivfq.io import Data, Source, open_queries
from ivfq.io.fingerprint import get_file_stats
from ivfq.io.sampling import limit_pass_threads, read_rows_at, sample_stratified_indices
from ivfq.linalg.normalizer import Normalizer, describe_validated_row
from ivfq.quantizers.row_router import RowRouter
from ivfq.runtime.arrays import Float32Array, Int64Array
from ivfq.runtime.errors import InputError
from ivfq.runtime.memory import check_disk_space
from ivfq.runtime.source_hash import compute_source_hash
from ivfq.runtime.tasks import tasks_share_memory
from ivfq.storage.archive import ArchiveWriteSpec, read_archive, write_archive
from ivfq.storage.attributes import NO_ATTRIBUTES, AttributeTable
from ivfq.storage.header import lock_unchanged, read_checksum
from ivfq.storage.id_map import create_id_archive
from ivfq.storage.ids import IdColumn
from ivfq.storage.list_merge import merge_lists
from ivfq.storage.vector_store import make_vector_archive, write_vectors
from ivfq.storage.vector_writer import RerankVectorWriter

MIN_QUERY_COUNT = 100
MAX_QUERY_COUNT = 1000
MIN_ROUTED_ROWS = 100_000  # fewer do not repay the fit of a `RowRouter`
MAX_ALWAYS_EXACT_BYTES = 8 << 20  # quantizing less float32 data than this gains nothing
MAX_CODES_ONLY_RECALL = 0.9  # for a higher target, rerank="auto" does not try the codes alone
# The fraction of the allowed misses that int8 rounding may cause. Beyond it, compensating costs more than float32 does.
MAX_INT8_MISS_FRACTION = 0.5
MAX_KEPT_INT8_MISS_FRACTION = 0.8  # for rows that are int8 already, since only later rows would gain

NO_PARTS = TrainedParts(None, None, None)


class KeptVectors(NamedTuple):
    """The vectors of an index that is being retrained, which the build stores in place of encoding its source."""

    specs: Mapping[str | None, Callable[[], ArchiveWriteSpec]]  # by `rerank`
    normalizer: Normalizer | None  # the one that int8 vectors depend on


NO_KEPT_VECTORS = KeptVectors({}, None)


class BuildResult(NamedTuple):
    writer: IndexWriter
    checksum: int | None  # of the saved file, if any


def read_sample_queries(data: Data, source: Source, metric: str) -> Float32Array:
    """Return the sample of the user's queries on which the build measures recall."""
    queries = open_queries(data)
    if queries.width != source.width or len(queries) < MIN_QUERY_COUNT:
        raise InputError(
            f"To measure recall, pass at least {MIN_QUERY_COUNT} queries of {source.width} columns; there are "
            f"{len(queries):,} of {queries.width} in {queries.name}."
        )
    check_source_metric(queries, metric, overridden_metric=source.metric)
    return read_rows_at(queries, sample_stratified_indices(len(queries), MAX_QUERY_COUNT, np.random.default_rng(0)))


def build_index(
    source: Source,
    plan: BuildPlan,
    *,
    ids: IdColumn | None = None,
    attributes: AttributeTable = NO_ATTRIBUTES,
    queries: Float32Array | None = None,
    parts: TrainedParts = NO_PARTS,
    path: Path | None = None,
    kept: KeptVectors = NO_KEPT_VECTORS,
) -> BuildResult:
    """Build an index of `source`, and save it if there is a `path`. A build on a cluster needs one."""
    build = _Build(source, plan, ids, queries, parts, kept)
    replaced_checksum = read_checksum(path) if path else None
    with (
        build.open_checkpoints(path) as checkpoints,
        limit_pass_threads(source, plan.available_bytes // 3),
    ):
        snapshot, vector_file = build.run_stages(checkpoints)
        if attributes:
            snapshot = replace(snapshot, attributes=attributes.take(np.arange(len(source))))
        history = IndexHistory(
            overridden_metric=None if source.metric == plan.settings.metric else source.metric,
            ids_were_row_numbers=snapshot.ids.equals_row_numbers(),
        )
        writer = IndexWriter(snapshot, history)
        if path is None:
            return BuildResult(writer, None)
        with lock_unchanged(path, replaced_checksum):
            checksum = write_archive(path, writer.to_write_spec(), partial_path=vector_file)
            if checkpoints.directory:  # map the index file, since the checkpoints are about to be removed
                writer = IndexWriter.from_archive(read_archive(path, verify=False, access="protected"), path.parent)
        return BuildResult(writer, checksum)


@dataclass(frozen=True)
class _Build:
    source: Source
    plan: BuildPlan
    ids: IdColumn | None
    queries: Float32Array | None
    parts: TrainedParts
    kept: KeptVectors

    @property
    def settings(self) -> BuildSettings:
        return self.plan.settings

    def open_checkpoints(self, path: Path | None) -> AbstractContextManager[CheckpointStore]:
        """Work in memory if even exact vectors fit and a kill would lose little, and otherwise on disk."""
        plan = self.plan
        required_bytes = plan.estimate_index_bytes("exact") + plan.run_bytes_per_row * plan.row_count
        is_worth_resuming = path is not None and plan.row_count > plan.run_rows
        if required_bytes <= plan.available_bytes and not is_worth_resuming and tasks_share_memory():
            return nullcontext(CheckpointStore(None))
        return open_disk_checkpoints(path, self._compute_resume_key())

    def _compute_resume_key(self) -> str | None:
        """Hash everything that the checkpoints depend on. Data that is not in a file cannot be identified."""
        if not self.source.open_arguments:
            return None
        part_digests = [None if part is None else part.compute_digest() for part in self.parts]
        data_identity = self.source.open_arguments, get_file_stats(self.source)
        digest = xxhash.xxh3_64(repr((data_identity, asdict(self.plan), part_digests, compute_source_hash())).encode())
        if self.queries is not None:
            digest.update(self.queries.tobytes())
        return digest.hexdigest()

    def run_stages(self, checkpoints: CheckpointStore) -> tuple[IndexSnapshot, Path | None]:
        """Return the index, and any file that already holds its re-rank vectors at their final offset."""
        source, plan, settings = self.source, self.plan, self.settings
        if checkpoints.directory:
            # The lists are on disk three times: in runs, merged, and in the index.
            required_bytes = plan.estimate_index_bytes("int8") + 2 * plan.list_bytes
            check_disk_space(checkpoints.directory, required_bytes - checkpoints.get_disk_usage(), "This build")
        file_stats = get_file_stats(source)
        measures_recall = self._measures_recall()
        held_out = self._choose_held_out_rows(measures_recall)

        trained = checkpoints.load_or_create(
            "quantizers",
            lambda: train_quantizers(source, plan, held_out, *self.parts, self.kept.normalizer).to_write_spec(),
        )
        quantizers = IndexQuantizers.from_archive(trained)
        ground_truth = self._create_ground_truth(quantizers, held_out) if measures_recall else None

        # The vectors of the likeliest re-rank are stored in the same pass as the codes.
        reranks = self._list_reranks(measures_recall)
        vector_writer = self._create_vector_writer(checkpoints, reranks[0])
        typical_rows = self._read_typical_rows(quantizers, held_out, ground_truth)
        router = self._fit_router(quantizers, typical_rows)
        encoder = RunEncoder(source, quantizers, router, ground_truth, reranks[0], vector_writer, checkpoints)
        runs = encoder.encode(plan.run_rows)
        del encoder, router
        lists = checkpoints.load_or_create("lists", partial(merge_lists, runs, quantizers.layout))
        del runs
        if ground_truth and self.queries is None and not settings.queries_are_rows:
            ground_truth = hold_out_duplicates(ground_truth, source)
        archive = trained.merge(lists).merge(create_id_archive(self.ids, len(source)))
        # Few rows do not show what is typical, and an exhaustive search finds any row.
        if len(source) > MAX_EXHAUSTIVE_ROWS and (measures_recall or settings.recall is None):
            archive = archive.merge(FitLimits.from_sample(quantizers, typical_rows).to_write_spec().to_archive())

        for rerank in reranks:
            if rerank == "int8" and self._is_int8_too_coarse(ground_truth):
                continue
            if rerank != reranks[0]:
                del vector_writer  # free its memory before the next is filled
                vector_writer = self._create_vector_writer(checkpoints, rerank)
                if vector_writer:
                    write_vectors(vector_writer, source, rerank, quantizers.transform.normalizer)
            vector_file = vector_writer.path if vector_writer else None
            if rerank in self.kept.specs:
                vectors = checkpoints.load_or_create(f"kept-{rerank}", self.kept.specs[rerank])
            else:
                vectors = make_vector_archive(source, rerank, vector_writer)
            if get_file_stats(source) != file_stats:
                raise InputError(f"{source.name} changed during the build. Build again once it is complete.")
            default_tuning = self._get_default_tuning(quantizers, rerank).to_write_spec()
            maintenance = self._create_maintenance_state(quantizers, rerank).to_write_spec()
            snapshot = IndexSnapshot.from_archive(
                archive.merge(vectors).merge((default_tuning + maintenance).to_archive())
            )
            if ground_truth is None or settings.recall is None:
                return snapshot, vector_file
            is_last_resort = settings.rerank != "auto" or (settings.needs_vectors and rerank == reranks[-1])
            allow_lower_recall = is_last_resort and not settings.strict_recall
            result = tune_search(snapshot, ground_truth, settings.recall, allow_lower_recall, settings.serves_any_query)
            if isinstance(result, Tuning):
                return replace(snapshot, tuning=result), vector_file
            reachable_recall = math.floor(100 * result) / 100
            del vectors, snapshot
        raise InputError(
            f"With rerank={rerank!r}, recall on {source.name} reaches about {reachable_recall}, short of "
            f'{settings.recall}. Use rerank="exact" or "source", or a lower recall.'
        )

    def _read_typical_rows(
        self, quantizers: IndexQuantizers, held_out: Int64Array, ground_truth: GroundTruth | None
    ) -> Float32Array:
        """Return valid rows to calibrate on: the held-out ones if there are any, since a read may cost a pass."""
        if ground_truth and len(held_out):
            return ground_truth.queries
        rng = np.random.default_rng([self.settings.seed, 2])
        indices = sample_stratified_indices(len(self.source), MAX_QUERY_COUNT, rng)
        rows = read_rows_at(self.source, indices)
        quantizers.transform.project_rows(rows, lambda i: self.source.describe_row(int(indices[i])))
        return rows

    def _fit_router(self, quantizers: IndexQuantizers, typical_rows: Float32Array) -> RowRouter | None:
        if len(self.source) < MIN_ROUTED_ROWS or quantizers.coarse_quantizer.list_bias is None:
            return None
        points = quantizers.transform.project_rows(typical_rows, describe_validated_row).points
        return RowRouter.fit(quantizers.centroid_index, points, np.random.default_rng([self.settings.seed, 3]))

    def _create_vector_writer(self, checkpoints: CheckpointStore, rerank: str | None) -> RerankVectorWriter | None:
        return None if rerank in self.kept.specs else checkpoints.create_vector_writer(self.source.shape, rerank)

    def _create_maintenance_state(self, quantizers: IndexQuantizers, rerank: str | None) -> MaintenanceState:
        settings = self.settings
        return MaintenanceState(
            recall=settings.recall,
            rerank=rerank and settings.rerank,
            n_bits=settings.n_bits,
            trained_row_count=len(self.source),
            trained_n_lists=quantizers.n_lists,
            n_lists=settings.n_lists,
            n_subspaces=settings.n_subspaces,
            spill=None if settings.spill is None else bool(settings.spill),
            seed=settings.seed,
            memory=self.plan.memory,
            has_given_parts=any(part is not None for part in self.parts),
            queries=self.queries,
        )

    def _measures_recall(self) -> bool:
        """Otherwise the search is exhaustive, or has default parameters."""
        settings = self.settings
        row_count = len(self.source)
        can_be_exact = settings.rerank not in (None, "int8")
        is_exhaustive = can_be_exact and (row_count <= MAX_EXHAUSTIVE_ROWS or settings.recall == 1)
        if settings.recall is None or is_exhaustive:
            return False
        has_enough_rows = row_count >= 2 * (TUNED_KS[0] + EXTRA_NEIGHBORS)
        if settings.strict_recall and not has_enough_rows:
            raise InputError(f'Recall cannot be measured on {row_count} rows. Use rerank="exact", or recall=None.')
        return has_enough_rows

    def _choose_held_out_rows(self, measures_recall: bool) -> Int64Array:
        row_count = len(self.source)
        count = min(MAX_QUERY_COUNT, row_count // 8) if measures_recall and self.queries is None else 0
        return sample_stratified_indices(row_count, count, np.random.default_rng([self.settings.seed, 0]))

    def _create_ground_truth(self, quantizers: IndexQuantizers, held_out: Int64Array) -> GroundTruth:
        def describe_query(index: int) -> str:
            if self.queries is None:
                return self.source.describe_row(held_out[index])
            return f"row {index} of the sample of the queries"

        ks = self.settings.tuned_ks[: 2 if len(self.source) > MAX_EXHAUSTIVE_ROWS else 1]
        queries = read_rows_at(self.source, held_out) if self.queries is None else self.queries
        adds_mixtures = self.queries is None and self.settings.serves_any_query
        return GroundTruth(quantizers.transform, len(self.source), queries, held_out, describe_query, ks, adds_mixtures)

    def _list_reranks(self, measures_recall: bool) -> list[str | None]:
        """Return the values of `rerank` to try, the smallest index first."""
        settings = self.settings
        if settings.rerank != "auto":
            return [settings.rerank]
        if "int8" in self.kept.specs:
            return ["int8", "exact"]
        is_small = 4 * math.prod(self.source.shape) <= MAX_ALWAYS_EXACT_BYTES
        if not measures_recall or settings.recall is None or is_small:
            return ["exact"]
        tries_codes = settings.recall <= MAX_CODES_ONLY_RECALL and not settings.needs_vectors
        return [None, "int8", "exact"] if tries_codes else ["int8", "exact"]

    def _is_int8_too_coarse(self, ground_truth: GroundTruth | None) -> bool:
        recall = self.settings.recall
        if self.settings.rerank != "auto" or ground_truth is None or recall is None:
            return False
        max_fraction = MAX_KEPT_INT8_MISS_FRACTION if "int8" in self.kept.specs else MAX_INT8_MISS_FRACTION
        return any(
            1 - each.compute_max_int8_recall(self.source, TUNED_KS[0]) > max_fraction * (1 - recall)
            for each in filter(None, (ground_truth, ground_truth.with_duplicates))
        )

    def _get_default_tuning(self, quantizers: IndexQuantizers, rerank: str | None) -> Tuning:
        """Return an exhaustive search if there is a target recall, and otherwise typical parameters."""
        row_count = len(self.source)
        if self.settings.recall is None:
            n_probe = max(1, round(math.sqrt(quantizers.n_lists) / quantizers.n_assignments))
            return Tuning([n_probe], [6 * TUNED_KS[0]], row_count)
        measured_recall = 1.0 if rerank in ("exact", "source") else None
        return Tuning([quantizers.n_lists], [row_count], row_count, self.settings.recall, measured_recall)
