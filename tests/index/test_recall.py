"""The recall that a build promises holds on new queries, for any distribution of values."""

import pickle

import numpy as np
import pytest
from oracle import blobs, distances, fading, normal, recall

from ivfq import Index, InputError, search_exact
from ivfq.index.building import ground_truth as ground_truth_module
from ivfq.index.building.ground_truth import GroundTruth


def scale_entries(x, selection, factor):
    x = x.copy()
    x[selection] *= np.float32(factor)
    return x


# Each makes rows and queries from 20,300 normal rows, of which the last 300 are the queries.
DISTRIBUTIONS = {
    "plain": lambda x: x,
    "offset": lambda x: x + 10_000,
    "tiny": lambda x: x * np.float32(1e-20),
    "huge": lambda x: x * np.float32(1e15),
    "one huge row": lambda x: scale_entries(x, 5, 1e6),
    "one huge column": lambda x: scale_entries(x, np.s_[:, 3], 100),
    "two far halves": lambda x: x + 3000 * (np.arange(len(x), dtype=np.float32) % 2)[:, None],
    "tight blobs": lambda x: x + 100 * normal(40, 32, 1)[np.arange(len(x)) % 40],
    "two columns": lambda x: x[:, :2],
    "zeros and ones": lambda x: (x > 0.8).astype(np.float32),
    "many duplicates": lambda x: x[np.arange(len(x)) % 400],
    "constant columns": lambda x: scale_entries(x, np.s_[:, 4:], 0) + 1,
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_recall_holds_for_any_distribution(name):
    x, queries = np.split(DISTRIBUTIONS[name](normal(20_300, 32)), [20_000])
    index = Index.build(x)
    assert recall(index.search(queries)[1], x, queries) >= 0.94
    # The recall must not come from a fallback to brute force.
    assert index.info()["n_candidates"] <= 300
    assert index.info()["n_probe"] <= 0.4 * index.info()["n_lists"]


@pytest.mark.parametrize("name", ["offset", "tiny", "huge", "one huge row"])
@pytest.mark.parametrize("rerank", [None, "int8"])
def test_manual_settings_are_unaffected_by_offset_scale_and_outliers(name, rerank):
    def measure_recall(distribution):
        x, queries = np.split(distribution(normal(20_300, 32)), [20_000])
        index = Index.build(x, n_lists=100, n_subspaces=16, rerank=rerank, recall=None)
        return recall(index.search(queries, n_probe=30)[1], x, queries)

    assert measure_recall(DISTRIBUTIONS[name]) == pytest.approx(measure_recall(DISTRIBUTIONS["plain"]), abs=0.025)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
@pytest.mark.parametrize("target", [0.5, 0.9, 0.99])
def test_the_target_recall_is_reached(metric, target):
    x, queries = (
        rows * np.linspace(1, 10, len(rows), dtype="f4")[:, None] for rows in (fading(25_000, 96), fading(500, 96, 1))
    )
    index = Index.build(x, metric=metric, recall=target)
    info, measured = index.info(), recall(index.search(queries)[1], x, queries, metric)
    assert info["asked_recall"] == target <= info["measured_recall"]
    assert measured >= target - 0.01
    assert measured == pytest.approx(info["measured_recall"], abs=0.03)


def make_clusters(dim, cluster_count, spread, background_fraction):
    """Return 20,000 rows and 3,000 queries: clusters of unit variance, and a diffuse background."""
    x = normal(23_000, dim) + spread * normal(cluster_count, dim, 1)[np.arange(23_000) % cluster_count]
    is_background = np.random.default_rng(2).random(len(x)) < background_fraction
    x[is_background] = spread * normal(is_background.sum(), dim, 3)
    return np.split(x, [20_000])


@pytest.mark.parametrize("target", [0.9, 0.95, 0.99])
def test_recall_holds_between_well_separated_clusters(target):
    x, queries = make_clusters(64, 200, 2, 0.04)
    index = Index.build(x)
    means = queries[:900].reshape(3, 300, -1).mean(axis=0)
    for each in (queries[:1000], means):
        assert recall(index.search(each, recall=target)[1], x, each) >= target - 0.02


def test_few_queries_lose_most_neighbors():
    x, queries = make_clusters(64, 1000, 1.5, 0)
    expected = search_exact(x, queries, 10)[1]
    index = Index.build(x, seed=2)
    for target in (None, 0.951):  # a higher target must not undo the build's correction
        found = index.search(queries, recall=target)[1]
        hit_counts = (found[:, :, None] == expected[:, None]).sum(axis=(1, 2))
        assert (hit_counts < 7).mean() < 0.01


def test_a_distant_centroid_does_not_disorder_many_probes():
    x, queries = np.split(normal(12_300, 16), [12_000])
    x[:200] += 30
    index = Index.build(x)
    assert recall(index.search(queries, 100, recall=0.99)[1], x, queries) >= 0.98


def test_recall_holds_inside_large_groups_of_near_copies():
    weights = 1 / np.arange(1, 3001) ** 0.7
    groups = np.random.default_rng(0).choice(3000, 13_000, p=weights / weights.sum())
    x, queries = np.split(30 * normal(3000, 256, 1)[groups] + normal(13_000, 256), [12_000])
    index = Index.build(x)
    assert index.info()["measured_on_queries"] < 1000  # so the groups were held out
    assert recall(index.search(queries)[1], x, queries) >= 0.945


def make_topics(row_count, seed):
    """Return rows of 64 dimensions, and their topics. Each of the 20 topics spans its own 16 dimensions."""
    labels = np.random.default_rng(seed).integers(20, size=row_count)
    bases = normal(20 * 16, 64, 97).reshape(20, 16, 64) / 4
    offsets = np.einsum("ij,ijk->ik", normal(row_count, 16, seed + 100), bases[labels])
    return normal(20, 64, 96)[labels] + offsets + 0.1 * normal(row_count, 64, seed + 200), labels


@pytest.mark.parametrize(
    ("metric", "copy_count", "noise"),
    [("euclidean", 12, 0), ("euclidean", 12, 0.01), ("cosine", 4, 0.05), ("dot", 12, 0.01), ("euclidean", 130, 0)],
)
def test_duplicates_do_not_inflate_the_measured_recall(metric, copy_count, noise):
    x = np.repeat(make_topics(2000 if copy_count < 100 else 500, 0)[0], copy_count, axis=0)
    x += noise * normal(len(x), 64, 1)
    queries = make_topics(300, 2)[0]
    index = Index.build(x, metric=metric)
    assert recall(index.search(queries)[1], x, queries, metric) >= 0.93


def test_data_without_duplicates_is_read_once(monkeypatch):
    monkeypatch.setattr("ivfq.index.building.duplicates.map_blocks", None)
    for x in (make_topics(8000, 0)[0], normal(8000, 2), blobs(8000, 16, count=20, apart=100)):
        assert Index.build(x).info()["measured_on_queries"] == 1000


def test_the_cheapest_rerank_is_chosen():
    x = fading(30_000, 96)
    assert [Index.build(x, recall=target).info()["rerank"] for target in (0.4, 0.9, 0.999)] == [None, "int8", "exact"]
    assert Index.build(scale_entries(normal(30_000, 96), np.s_[:, 3], 1000)).info()["rerank"] == "exact"


def test_long_codes_gain_from_correlated_columns(monkeypatch):
    x = normal(5200, 33) * np.geomspace(1, 0.1, 33, dtype=np.float32) @ np.linalg.qr(normal(33, 33, 1))[0]

    def measure_recall():
        index = Index.build(x[200:], rerank=None, recall=None, n_subspaces=16, n_bits=8)
        return recall(index.search(x[:200], n_probe=50)[1], x[200:], x[:200])

    rotated_recall = measure_recall()
    monkeypatch.setattr("ivfq.index.code_design.allocate_eigenvalues", lambda *_: None)
    assert rotated_recall > measure_recall() + 0.015


def test_recall_one_is_exact():
    x, queries = normal(5000, 20), normal(200, 20, 1)
    assert recall(Index.build(x, recall=1).search(queries)[1], x, queries) == 1


def test_sample_queries_from_another_distribution():
    x, queries = blobs(20_000, 32), 3 * normal(900, 32, 1)
    index = Index.build(x, queries=queries[:600])
    assert index.info()["measured_on_queries"] == 600
    assert recall(index.search(queries[600:])[1], x, queries[600:]) >= 0.94
    with pytest.raises(InputError, match="32 columns"):
        Index.build(x, queries=queries[:, :5])


def test_an_unreachable_recall_names_the_remedy(tmp_path):
    x = normal(5000, 64)
    with pytest.raises(InputError, match=r'reaches about 0\.\d+.*rerank="exact"'):
        Index.build(x, rerank=None, recall=0.95, path=tmp_path / "x.ivfq")
    assert not (tmp_path / "x.ivfq").exists()
    with pytest.raises(InputError, match="cannot be measured"):
        Index.build(x[:39], rerank=None, recall=0.99)
    assert 0.2 < Index.build(x, rerank=None).info()["measured_recall"] < 0.95


@pytest.mark.parametrize("initial_count", [5, 2000])
def test_an_index_that_grows_tenfold_keeps_its_recall(initial_count):
    x, queries = normal(20_000, 24), normal(200, 24, 1)
    index = Index.build(x[:initial_count])
    index.add(x[initial_count:])
    assert recall(index.search(queries)[1], x, queries) >= 0.94


def make_subspace_rows(row_count, seed):
    """Return rows of 96 dimensions that lie near a subspace of 12, which `seed` chooses."""
    rows = normal(row_count, 12, seed) @ normal(12, 96, seed + 1) / 3.5 + normal(1, 96, seed + 2)
    return rows + 0.02 * normal(row_count, 96, seed + 3)


@pytest.mark.parametrize(
    ("change", "metric", "rerank"),
    [
        ("new topic", "euclidean", "int8"),
        ("new topic", "cosine", None),
        ("new topic", "dot", "exact"),
        ("smaller", "euclidean", "int8"),
        ("larger", "euclidean", None),
    ],
)
def test_added_rows_that_fit_badly_are_found(tmp_path, change, metric, rerank):
    x, similar = np.split(make_subspace_rows(7100, 0), [6000])
    new_rows = {"new topic": make_subspace_rows(1100, 10), "smaller": similar / 255, "larger": similar * 255}[change]
    queries, new_rows = np.split(new_rows, [100])
    index = Index.build(x, metric=metric, rerank=rerank)
    index.add(new_rows[:900])
    index.remove(np.arange(0, 6900, 3))
    index.save(tmp_path / "x.ivfq")
    loaded = Index.load(tmp_path / "x.ivfq")
    for version in (index, loaded):
        version.add(new_rows[900:])
    ids = index.ids
    live_rows = np.vstack([x, new_rows])[ids]
    has_new_lists = change == "new topic" and rerank is not None
    for version in (index, loaded, pickle.loads(pickle.dumps(loaded))):
        assert version.info()["outlier_rows"] == (0 if has_new_lists else 700)
        found_distances, found = version.search(queries)
        assert recall(np.searchsorted(ids, found), live_rows, queries, metric) >= (0.93 if has_new_lists else 0.99)
        for n in range(5):
            np.testing.assert_array_equal(version.search(queries[n]), (found_distances[n], found[n]))
        assert sorted(version.search(queries[0], allow=[1, 2, 6001, 6003])[1]) == [1, 2, 6001]
        assert version.search(queries[0], allow=[6001])[1].tolist() == [6001]
    if metric != "cosine" and (change, rerank) != ("new topic", "int8"):
        np.testing.assert_array_equal(loaded.reconstruct([1, 6001])[1], new_rows[1])


def test_short_rows_are_outliers_even_near_a_centroid():
    x = np.abs(normal(7000, 8)) * np.geomspace(0.2, 5, 7000, dtype=np.float32)[:, None]
    index = Index.build(x, rerank="int8")
    ids = index.add(x[:500] / 1000)
    np.testing.assert_array_equal(index.search(x[:500] / 1000, 1)[1][:, 0], ids)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_added_rows_like_the_indexed_ones_are_not_outliers(metric):
    x = make_subspace_rows(12_000, 0)
    index = Index.build(x[:6000], metric=metric)
    index.add(x[6000:])
    assert index.info()["outlier_rows"] <= 3


@pytest.mark.parametrize(("metric", "rerank"), [("euclidean", "exact"), ("cosine", "int8"), ("dot", None)])
def test_measure_recall_agrees_with_brute_force(metric, rerank):
    x, queries = normal(6000, 24), normal(100, 24, 1)
    index = Index.build(x[:5000], metric=metric, rerank=rerank, recall=None)
    index.add(x[5000:])
    index.remove(np.arange(0, 6000, 5))
    live_rows = x[index.ids]
    expected = recall(np.searchsorted(index.ids, index.search(queries, 7)[1]), live_rows, queries, metric)
    assert expected < 0.95
    assert index.measure_recall(queries, 7, data=live_rows) == pytest.approx(expected)
    with pytest.raises(InputError, match="each of the 4,800 ids"):
        index.measure_recall(queries, data=x)
    if rerank is None:
        with pytest.raises(InputError, match="data="):
            index.measure_recall(queries)
    else:
        assert index.measure_recall(queries, 7) == pytest.approx(expected, abs=0.01 if rerank == "int8" else 1e-9)


def test_info_drops_the_measured_recall_after_changes():
    x = normal(3100, 8)
    index, exhaustive = Index.build(x[:3000]), Index.build(x[:500])
    index.add(x[3000:3020])
    assert index.info()["measured_recall"] >= 0.95
    index = pickle.loads(pickle.dumps(index))
    index.remove(np.arange(20))
    assert pickle.loads(pickle.dumps(index)).info()["measured_recall"] is None
    exhaustive.add(x[500:900])
    assert exhaustive.info()["measured_recall"] == 1


@pytest.fixture(scope="module")
def topics():
    """Rows, their topics, and their index."""
    x, labels = make_topics(30_000, 0)
    return x, labels, Index.build(x)


@pytest.mark.parametrize("k", [1, 10, 100])
def test_hard_queries_get_more_effort(topics, k):
    x, _, index = topics
    queries = x[:600].reshape(200, 3, -1).mean(axis=1)
    found_distances, found = index.search(queries, k)
    assert recall(found, x, queries) >= 0.93
    assert recall(index.search(queries, k, n_probe=index.info()["n_probe"])[1], x, queries) < 0.85
    for n in range(0, 200, 10):
        np.testing.assert_array_equal(index.search(queries[n], k), (found_distances[n], found[n]))


def test_queries_into_removed_topics_keep_their_recall_after_a_save(topics):
    x, labels, index = topics
    index = pickle.loads(pickle.dumps(index))
    index.remove(np.flatnonzero(labels >= 10))
    queries, query_labels = make_topics(300, 1)
    queries = queries[query_labels >= 10]
    for version in (index, pickle.loads(pickle.dumps(index))):
        assert recall(np.searchsorted(index.ids, version.search(queries)[1]), x[index.ids], queries) >= 0.93


def test_a_search_reaches_another_recall_without_a_rebuild(topics, monkeypatch):
    x, _, index = topics
    index = pickle.loads(pickle.dumps(index))
    index.remove(np.arange(0, 30_000, 10))
    ids, queries = index.ids, make_topics(300, 1)[0]
    default = index.search(queries)[1]
    for target, low, high in ((0.7, 0.68, 0.92), (0.99, 0.98, 1), (1, 1, 1)):
        found = index.search(queries, recall=target)[1]
        assert low <= recall(np.searchsorted(ids, found), x[ids], queries) <= high
        np.testing.assert_array_equal([index.search(query, recall=target)[1] for query in queries[:9]], found[:9])
    np.testing.assert_array_equal(index.search(queries)[1], default)
    monkeypatch.setattr("ivfq.index.building.retune.tune_search", None)  # a small change keeps the tuning
    new_id = index.add(queries[0])[0]
    assert index.search(queries[0], recall=0.99, allow=[1, new_id])[1].tolist() == [new_id, 1]


def test_a_search_refuses_a_recall_that_it_cannot_tune():
    x = normal(1200, 8)
    index = Index.build(x, rerank=None, recall=None)
    for value in (0, 95, "high", True, [0.9], float("nan")):
        with pytest.raises(InputError, match="recall must be"):
            index.search(x[0], recall=value)
    with pytest.raises(InputError, match="rerank=None"):
        index.search(x[0], recall=0.9)


def test_an_index_that_shrinks_tenfold_keeps_its_recall(tmp_path):
    x, queries = normal(20_000, 24), normal(200, 24, 1)
    index = Index.build(x)
    index.remove(np.arange(2000, 20_000))
    index.save(tmp_path / "x.ivfq")
    for version in (index, Index.load(tmp_path / "x.ivfq")):
        assert recall(version.search(queries)[1], x[:2000], queries) >= 0.94


@pytest.mark.parametrize(
    "settings",
    [
        {"recall": 95},
        {"recall": "high"},
        {"metric": "l1"},
        {"rerank": "float"},
        {"n_bits": 6},
        {"n_lists": 0},
        {"seed": -1},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Index.build(normal(50, 4), **settings)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
@pytest.mark.parametrize("max_pass_rate", [0, 0.02, 1], ids=["int16", "int8 gives up", "int8"])
def test_the_ground_truth_is_exact(metric, max_pass_rate, monkeypatch):
    """The projected rows do the filtering, and must never filter out a true neighbor."""
    monkeypatch.setattr(ground_truth_module, "MIN_INT8_VALUES", 0)
    monkeypatch.setattr(ground_truth_module, "INT8_DELAY_ROWS", 1000)
    monkeypatch.setattr(ground_truth_module, "get_max_projected_pass_rate", lambda *_: max_pass_rate)
    x, queries = fading(9000, 120) + 0.01, fading(100, 120, 1) + 0.01
    held_out = np.array([3, 4000])
    x[held_out] = queries[:2]
    transform = Index.build(x, metric=metric, recall=None).transform
    assert transform.is_rotated
    ground_truth = GroundTruth(transform, len(x), queries, held_out, str, [20, 50])
    for first_row in range(0, len(x), 2000):
        block = x[first_row : first_row + 2000]
        normalized = transform.normalizer.transform(block, str)
        result = ground_truth.search_block(first_row, normalized, transform.project_rows(block, str))
        ground_truth.knn.merge(first_row, result)
    all_distances = distances(x, queries, metric)
    all_distances[:, held_out] = np.inf
    found_distances = np.take_along_axis(all_distances, ground_truth.knn.rows, 1)
    is_exact = np.arange(60) < ground_truth.knn.depths[:, None]
    assert set(ground_truth.knn.depths) == {30, 60}
    np.testing.assert_allclose(found_distances[is_exact], np.sort(all_distances)[:, :60][is_exact], rtol=1e-5)
