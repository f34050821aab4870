"""The recall promise: default builds reach the asked recall, less 0.02, on every kind of query and after changes."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

import ivfq
from bench.common import Options, Row, make_row, read_rows
from ivfq import Index
from ivfq.linalg.recall import mark_true_neighbors

ASKED_RECALLS = (0.9, 0.95, 0.99)
TOLERANCE = 0.02
MAX_TAIL_FRACTION = 0.01  # of the queries with a recall under 0.7, when 0.95 is asked
MAX_TAIL_QUERIES = 10_000  # 1,000 would give a standard error of a third of that fraction
TOPIC_COUNT = 20
COPY_COUNT = 12
MAX_CHANGED_ROWS = 36_000  # the cases that need builds of their own use at most this many rows
QUERY_COUNTS = {1: 1000, 10: 1000, 100: 200, 1000: 50}  # by k
LISTED_TIES = 2 * COPY_COUNT
DATASETS = ("fashion-784", "glosses-384", "lengths-384", "sift-128", "terms-768", "tokens-768")


class Truth(NamedTuple):
    queries: np.ndarray
    k: int
    distances: np.ndarray
    ids: np.ndarray

    @classmethod
    def compute(cls, x: np.ndarray, ids: np.ndarray, queries: np.ndarray, k: int, metric: str) -> Truth:
        distances, rows = ivfq.search_exact(x, queries, k + LISTED_TIES, metric)
        return cls(queries, k, distances, ids[rows])

    def measure_recalls(self, index: Index) -> np.ndarray:
        return mark_true_neighbors(index.search(self.queries, self.k)[1], self.ids, self.distances).mean(axis=1)


def make_recall_row(case: str, name: str, truth: Truth, indexes: list[Index]) -> Row:
    recalls = [truth.measure_recalls(index).mean() for index in indexes]
    is_met = all(recall >= asked - TOLERANCE for recall, asked in zip(recalls, ASKED_RECALLS, strict=True))
    return make_row(case, name, "", "", ", ".join(f"{recall:.3f}" for recall in recalls), "0.88, 0.93, 0.97", is_met)


def measure_queries(name: str, x: np.ndarray, queries: np.ndarray, metric: str, options: Options) -> Iterator[Row]:
    indexes = [Index.build(x, metric=metric, recall=asked) for asked in ASKED_RECALLS]
    ids = np.arange(len(x))
    for k, count in QUERY_COUNTS.items():
        truth = Truth.compute(x, ids, queries[:count], k, metric)
        yield make_recall_row(f"k = {k:,}", name, truth, indexes)
    truth = Truth.compute(x, ids, queries[:MAX_TAIL_QUERIES], 10, metric)
    tail = (truth.measure_recalls(indexes[1]) < 0.7).mean()
    work = f"queries under 0.7, of {len(truth.queries):,}"
    yield make_row(work, name, "", "", f"{tail:.2%}", "under 1%", tail < MAX_TAIL_FRACTION)
    means = queries[:1500].reshape(3, 500, -1).mean(axis=0)
    yield make_recall_row("means of three rows", name, Truth.compute(x, ids, means, 10, metric), indexes)
    if name == "glosses-384":
        with h5py.File(options.get_path("glosses-384-short")) as file:
            truth = Truth.compute(x, ids, file["test"][()], 10, metric)
        yield make_recall_row("one- and two-word queries", name, truth, indexes)


def measure_changes(name: str, x: np.ndarray, queries: np.ndarray, metric: str) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    x = x[rng.permutation(len(x))[:MAX_CHANGED_ROWS]]
    ids = np.arange(len(x))
    topics = ivfq.CoarseQuantizer(TOPIC_COUNT).fit(x)
    queries = queries if metric != "dot" else queries * np.linalg.norm(x, axis=1).mean()  # for their topics
    row_topics, query_topics = topics.assign(x), topics.assign(queries)

    def build_each(rows: np.ndarray, change: Callable[[Index], object] = len, row_ids: object = None) -> list[Index]:
        """Build for each asked recall, then change, save and load."""
        indexes = []
        with tempfile.TemporaryDirectory() as directory:
            for asked in ASKED_RECALLS:
                index = Index.build(rows, metric=metric, recall=asked, ids=row_ids)
                change(index)
                index.save(path := Path(directory, f"{asked}.ivfq"))
                indexes.append(Index.load(path, mmap=False))
        return indexes

    copies = np.repeat(x[: len(x) // COPY_COUNT], COPY_COUNT, axis=0)
    copies[1::2] += 0.01 * x.std() * rng.standard_normal(copies[1::2].shape, np.float32)
    truth = Truth.compute(copies, ids, queries[:1000], 10, metric)
    yield make_recall_row("12 copies or near-copies of each row", name, truth, build_each(copies))

    is_kept = row_topics % 2 == 0
    indexes = build_each(x, lambda index: index.remove(ids[~is_kept]))
    truth = Truth.compute(x[is_kept], ids[is_kept], queries[query_topics % 2 == 1][:500], 10, metric)
    yield make_recall_row("half of the topics removed; queries of those", name, truth, indexes)

    new_topics = np.argsort(np.bincount(query_topics, minlength=TOPIC_COUNT))[-4:-2]
    is_new = np.isin(row_topics, new_topics)
    indexes = build_each(x[~is_new], lambda index: index.add(x[is_new], ids[is_new]), ids[~is_new])
    truth = Truth.compute(x, ids, queries[np.isin(query_topics, new_topics)][:500], 10, metric)
    yield make_recall_row("added rows of new topics", name, truth, indexes)

    if metric == "euclidean":
        old, new = x[: len(x) // 2], x[-3000:] / 255
        truth = Truth.compute(np.vstack([old, new]), ids, queries[:500] / 255, 10, metric)
        yield make_recall_row("added rows of another scale", name, truth, build_each(old, lambda index: index.add(new)))


def measure(options: Options) -> Iterator[Row]:
    for name in options.select_datasets(DATASETS):
        task = options.open_task(name)
        x = read_rows(task)
        yield from measure_queries(name, x, task.queries, task.metric, options)
        yield from measure_changes(name, x, task.queries, task.metric)
