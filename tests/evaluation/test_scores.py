import numpy as np
import pytest
import sklearn.metrics
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import blobs, distances, normal, write_h5

import ivfq
from ivfq import metrics
from ivfq.metrics import sampling

SCORE_NAMES = ("silhouette_score", "davies_bouldin_score", "calinski_harabasz_score")


def make_labels(row_count, k):
    """Return at least two clusters, of very unequal sizes."""
    return np.append([0, 1, 1], np.random.default_rng(k).random(row_count - 3) ** 3 * k).astype(int) - 1


@settings(max_examples=60)
@given(
    row_count=st.integers(3, 700),
    dim=st.sampled_from([1, 2, 3, 8, 17, 101]),
    k=st.sampled_from([2, 3, 10, 400]),
    metric=st.sampled_from(["euclidean", "sqeuclidean", "manhattan", "cosine"]),
)
@example(row_count=45, dim=1, k=3, metric="euclidean")  # has a close pair in a small cluster
def test_scores_match_scikit_learn(row_count, dim, k, metric):
    x = normal(row_count, dim + 1 if metric == "cosine" else dim).astype(float)
    labels = make_labels(row_count, k)
    expected = sklearn.metrics.silhouette_samples(x, labels, metric=metric)
    np.testing.assert_allclose(metrics.silhouette_samples(x, labels, metric=metric), expected, atol=2e-5)
    matrix = sklearn.metrics.pairwise_distances(x, metric=metric)
    np.testing.assert_allclose(metrics.silhouette_samples(matrix, labels, metric="precomputed"), expected, atol=1e-5)
    for name in SCORE_NAMES:
        assert getattr(metrics, name)(x, labels) == pytest.approx(getattr(sklearn.metrics, name)(x, labels), 1e-3, 1e-6)


def test_sample_is_the_one_that_scikit_learn_draws():
    x = normal(900, 5)
    labels = make_labels(900, 4).astype(str)
    options = {"sample_size": 200, "random_state": 3}
    expected = pytest.approx(sklearn.metrics.silhouette_score(x, labels, **options), abs=1e-6)
    assert metrics.silhouette_score(x, labels, **options) == expected
    assert metrics.silhouette_score(distances(x, x), labels, metric="precomputed", **options) == expected


@pytest.mark.parametrize("large_cluster_count", [1, 2])
@pytest.mark.parametrize("small_cluster_size", [1, 2, 5])
def test_sampled_silhouette_counts_a_cluster_that_the_sample_missed(large_cluster_count, small_cluster_size):
    # The small cluster is the nearest other one for every row, so leaving it out changes all silhouettes.
    labels = np.arange(3000) % large_cluster_count
    labels[:small_cluster_size] = 2
    x = normal(3000, 32) + np.float32([0, 40, 20])[labels, None]
    score = metrics.silhouette_score(x, labels, sample_size=50, random_state=0)
    assert score == pytest.approx(sklearn.metrics.silhouette_score(x, labels), abs=0.005)


def test_sampled_silhouette_with_more_clusters_than_sampled_rows():
    labels = np.arange(1200) // 4
    x = 20 * normal(300, 16, seed=1)[labels] + normal(1200, 16)
    score = metrics.silhouette_score(x, labels, sample_size=30, random_state=0)
    assert score == pytest.approx(sklearn.metrics.silhouette_score(x, labels), abs=0.02)


def test_added_rows_are_bounded_and_go_to_sampled_and_then_large_clusters(monkeypatch):
    labels = np.repeat([0, 1, 2, 3, 4], [3, 5, 1, 9, 7])
    indices = np.array([0, 20, 21])
    rng = np.random.default_rng(0)
    assert np.bincount(labels[sampling.add_missing_clusters(indices, labels, rng)]).tolist() == [2, 2, 1, 2, 2]
    monkeypatch.setattr(sampling, "MAX_ADDED_ROWS", 4)
    extended = sampling.add_missing_clusters(indices, labels, rng)
    assert np.bincount(labels[extended]).tolist() == [2, 0, 0, 2, 2]
    assert set(indices) < set(extended)


@pytest.mark.parametrize("name", SCORE_NAMES)
def test_scores_do_not_depend_on_offset_scale_storage_or_threads(name, tmp_path):
    x = blobs(3000, 200, count=4)
    labels = np.arange(3000) // 750
    compute_score = getattr(metrics, name)
    expected = compute_score(x, labels)
    for transformed in (x + 10_000, x * 1e-20, x * 1e15):
        assert compute_score(transformed, labels) == pytest.approx(expected, 1e-4)
    ivfq.set_threads(3)
    assert compute_score(write_h5(tmp_path / "x.h5", {"chunks": (7, 200)}, train=x), labels) == expected


@pytest.mark.parametrize("name", SCORE_NAMES)
def test_scores_of_identical_rows_match_scikit_learn(name):
    arguments = np.ones((9, 2)), np.arange(9) % 2
    assert getattr(metrics, name)(*arguments) == getattr(sklearn.metrics, name)(*arguments)


def test_silhouettes_are_accurate_for_close_clusters_far_from_the_rest():
    labels = np.repeat([0, 0, 0, 1, 2], 100)
    x = normal(500, 8) + np.float32([0, 1e5, 1e5 + 2])[labels, None]
    expected = sklearn.metrics.silhouette_samples(distances(x, x), labels, metric="precomputed")
    np.testing.assert_allclose(metrics.silhouette_samples(x, labels), expected, atol=1e-3)


@pytest.mark.parametrize("dim", [1, 8, 384])
@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4])
def test_silhouettes_are_accurate_for_close_pairs_far_from_their_cluster(dim, gap):
    # Each member of cluster 0 has a near-copy that is a cluster of its own, and so the nearest other cluster.
    members = normal(40, dim)
    x = np.concatenate([members, members + gap * normal(40, dim, seed=1)])
    labels = np.concatenate([np.zeros(40, int), np.arange(1, 41)])
    expected = sklearn.metrics.silhouette_samples(distances(x, x), labels, metric="precomputed")
    np.testing.assert_allclose(metrics.silhouette_samples(x, labels), expected, atol=2e-5)


def test_outlier_does_not_affect_the_accuracy_of_other_silhouettes():
    x = normal(400, 8).astype(float)
    x[7] *= 1e7
    labels = np.arange(400) // 200
    expected = sklearn.metrics.silhouette_samples(x, labels)
    np.testing.assert_allclose(metrics.silhouette_samples(x, labels), expected, atol=1e-4)


@pytest.mark.parametrize(
    "evaluate",
    [
        *(getattr(metrics, name) for name in SCORE_NAMES),
        lambda x, labels: metrics.silhouette_score(x, labels, sample_size=20, random_state=0),
        ivfq.representatives,
        lambda x, _: ivfq.choose_k(x, sample_size=50),
        lambda x, _: ivfq.stability(ivfq.KMeans(2), x, sample_size=50),
        lambda x, labels: ivfq.plot_map(x, labels, sample_size=50),
    ],
)
def test_invalid_row_is_named_even_if_no_sample_has_it(evaluate, tmp_path):
    x = normal(1000, 3)
    x[731, 1] = np.inf
    for data in (x, write_h5(tmp_path / "x.h5", train=x)):
        with pytest.raises(ivfq.InputError, match="row 731 "):
            evaluate(data, np.arange(1000) % 2)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda x: metrics.silhouette_score(x, [0] * 4), "Number of labels is 1"),
        (lambda x: metrics.davies_bouldin_score(x, range(4)), "Number of labels is 4"),
        (lambda x: metrics.calinski_harabasz_score(x, [0, 1]), "each of the 4 rows"),
        (lambda x: metrics.silhouette_score(x, [0, 1, np.nan, 1]), "row 2 is NaN"),
        (lambda x: metrics.silhouette_score(x, [0, "a", None, 0]), "all numbers or all text"),
        (lambda x: metrics.silhouette_score(x, [0, 1, 0, 1], metric="jaccard"), "not 'jaccard'"),
        (lambda x: metrics.silhouette_score(x, [0, 1, 0, 1], n_jobs=2), "n_jobs"),
        (lambda x: metrics.silhouette_score(x, [0, 1, 0, 1], sample_size=3, random_state="a"), "random_state"),
        (lambda x: metrics.silhouette_score(x, [0, 1, 0, 1], metric="precomputed"), "square"),
        (lambda x: metrics.silhouette_score(np.ones((4, 4)), [0, 1, 0, 1], metric="precomputed"), "diagonal"),
        (lambda x: metrics.silhouette_score(x * [[1], [0], [1], [1]], [0, 1, 0, 1], metric="cosine"), "row 1 "),
    ],
)
def test_invalid_input_is_named(call, pattern):
    with pytest.raises(ivfq.InputError, match=pattern):
        call(normal(4, 2))


def test_rows_that_exceed_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr("ivfq.runtime.memory.get_usable_memory", lambda: 2 << 20)
    with pytest.raises(ivfq.MemoryBudgetError, match="sample_size"):
        metrics.silhouette_score(np.ones((8000, 1000), np.float32), np.arange(8000) % 2)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("k", "n"), [(2, 1), (60, 4)])
def test_representatives_are_nearest_to_the_mean(metric, k, n):
    x = normal(500, 7) + 1
    labels = make_labels(500, k)
    representatives = ivfq.representatives(x, labels, n, metric=metric)
    assert set(representatives) == set(labels) - {-1}
    if metric == "cosine":
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
    for label, rows in representatives.items():
        to_mean = distances(x, [x[labels == label].mean(axis=0)])[0]
        assert (labels[rows] == label).all()
        np.testing.assert_allclose(to_mean[rows], np.sort(to_mean[labels == label])[:n], atol=1e-5)
