import tracemalloc

import numpy as np
import pytest
import sklearn.cluster
from contract import check_contract
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import blobs, normal, write_h5
from scipy import sparse
from scipy.linalg import subspace_angles
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.manifold import spectral_embedding
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph

import ivfq
from ivfq import SpectralClustering
from ivfq.cluster.spectral import chebyshev, estimator
from ivfq.cluster.spectral.embedding import compute_embedding

KNN = {"affinity": "nearest_neighbors"}
pytestmark = pytest.mark.filterwarnings(
    "error::sklearn.exceptions.ConvergenceWarning", "ignore:Graph is not fully connected"
)


def make_overlapping_blobs(row_count):
    x, _ = make_blobs(row_count, 6, centers=5, cluster_std=0.3, center_box=(-1, 1), random_state=1)
    return x.astype(np.float32)


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def fit_predict(x, n_clusters, **parameters):
    return SpectralClustering(n_clusters, random_state=0, **parameters).fit_predict(x)


@pytest.mark.parametrize("parameters", [{}, KNN | {"n_neighbors": 5}, {"n_landmarks": 200}])
def test_contract(parameters, tmp_path):
    check_contract(SpectralClustering(3, n_init=1, **parameters), tmp_path, make_overlapping_blobs(900))


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"affinity": "laplacian", "gamma": 0.5},
        {"gamma": 6, "n_components": 4},
        KNN,
        KNN | {"assign_labels": "cluster_qr"},
        KNN | {"assign_labels": "discretize"},
        KNN | {"eigen_solver": "arpack"},
        KNN | {"eigen_solver": "lobpcg", "eigen_tol": 1e-5},
    ],
    ids=str,
)
@pytest.mark.parametrize("row_count", [70, 900])
def test_affinities_and_labels_match_scikit_learn(parameters, row_count):
    x = make_overlapping_blobs(row_count)
    fitted = SpectralClustering(5, random_state=0, **parameters).fit(x)
    expected = sklearn.cluster.SpectralClustering(5, random_state=0, **parameters).fit(x)
    np.testing.assert_allclose(to_dense(fitted.affinity_matrix_), to_dense(expected.affinity_matrix_), atol=1e-6)
    assert adjusted_rand_score(fitted.labels_, expected.labels_) > 0.99


@settings(max_examples=20)
@given(st.sampled_from([1, 2, 3, 101]), st.sampled_from([1, 2, 7, 30]), st.booleans(), st.integers(0, 3))
def test_embedding_spans_the_same_subspace_as_scikit_learns(dim, n_components, is_sparse, seed):
    assume(is_sparse or dim > 1 or n_components < 30)  # that kernel has fewer than 30 well-separated eigenvalues
    x = normal(650, dim, seed)
    graph = kneighbors_graph(x, 20)
    affinity = graph + graph.T if is_sparse else rbf_kernel(x.astype(float), gamma=10 / dim**2)
    actual = compute_embedding(affinity, n_components, None, None, not is_sparse, np.random.default_rng(seed))
    expected = spectral_embedding(affinity, n_components=n_components, drop_first=False, random_state=0)
    root_degrees = np.sqrt(to_dense(affinity).sum(axis=1) - affinity.diagonal())[:, None]
    max_angle = 0.03 if dim == 101 else 0.01  # noise in many dimensions has almost no gaps between its eigenvalues
    assert subspace_angles(actual * root_degrees, expected * root_degrees).max() < max_angle


@pytest.mark.parametrize("parameters", [KNN, {"gamma": 50}, {"gamma": 50, "n_landmarks": 300}], ids=str)
def test_nonconvex_clusters_are_found(parameters):
    for x, true_labels in (
        make_moons(1500, noise=0.05, random_state=0),
        make_circles(1500, noise=0.03, factor=0.4, random_state=0),
    ):
        assert adjusted_rand_score(fit_predict(x, 2, **parameters), true_labels) == 1


@pytest.mark.parametrize("parameters", [KNN, {"gamma": 0.1}], ids=str)
@pytest.mark.parametrize("dim", [2, 8])
def test_many_disconnected_clusters_are_all_found(parameters, dim):
    x, true_labels = make_blobs(1500, dim, centers=25, center_box=(-500, 500), random_state=0)
    assert adjusted_rand_score(fit_predict(x, 25, **parameters), true_labels) == 1


def test_surplus_connected_components_are_reported_and_not_split():
    x = np.random.default_rng(0).integers(3, size=(2000, 3))
    with pytest.warns(UserWarning, match="Its 27 connected components"):
        labels = fit_predict(x, 3, n_neighbors=4, **KNN)
    assert len(np.unique(np.column_stack([x, labels]), axis=0)) == 27


@pytest.mark.parametrize("parameters", [KNN, {}, {"n_landmarks": 200}], ids=str)
@pytest.mark.parametrize(
    ("scale", "offset", "outlier_factor"), [(1, 1e4, 1), (1e-20, 0, 1), (1e15, 0, 1), (1, 0, 4), (1, 0, 1e6)]
)
def test_labels_do_not_depend_on_offset_scale_or_an_outlier(parameters, scale, offset, outlier_factor):
    x = make_overlapping_blobs(900)
    expected = fit_predict(x, 5, **parameters)
    x[0] *= outlier_factor
    assert adjusted_rand_score(fit_predict(x * scale + offset, 5, gamma=scale**-2, **parameters), expected) > 0.98


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.coo_array])
def test_precomputed_affinities(convert):
    expected = SpectralClustering(5, random_state=0, **KNN).fit(make_overlapping_blobs(700))
    matrix = expected.affinity_matrix_.toarray()
    estimator = SpectralClustering(5, random_state=0, affinity="precomputed")
    assert adjusted_rand_score(estimator.fit_predict(convert(matrix)), expected.labels_) > 0.99
    assert estimator.n_features_in_ == 700
    for invalid_matrix, pattern in ((matrix[:-1], "square"), (matrix[:4, :4], "needs 5 rows")):
        with pytest.raises(ivfq.InputError, match=pattern):
            estimator.fit(convert(invalid_matrix))
    for invalid_value in (-1, np.nan):
        matrix[31, 5] = invalid_value
        with pytest.raises(ivfq.InputError, match="row 31 "):
            estimator.fit(convert(matrix))


def test_nystrom_matches_the_exact_method():
    x = make_overlapping_blobs(2000)
    approximate = SpectralClustering(5, random_state=0, n_landmarks=200).fit(x)
    assert approximate.affinity_matrix_ is None
    assert adjusted_rand_score(approximate.labels_, fit_predict(x, 5, n_landmarks=None)) > 0.99


@pytest.mark.parametrize("affinity", ["rbf", "laplacian"])
@pytest.mark.parametrize("seed", range(3))
def test_nystrom_finds_clusters_that_its_sample_misses(affinity, seed):
    x, true_labels = make_blobs([1500, 1500, 3, 6], 4, cluster_std=0.3, center_box=(-20, 20), random_state=seed)
    assert adjusted_rand_score(fit_predict(x, 4, affinity=affinity, n_landmarks=100), true_labels) == 1


def test_default_landmarks_grow_until_they_cover_the_rows(monkeypatch):
    monkeypatch.setattr(estimator, "MAX_EXACT_ROWS", 1000)
    monkeypatch.setattr(estimator, "DEFAULT_LANDMARK_COUNT", 100)
    x, true_labels = make_circles(4000, noise=0.04, factor=0.5, random_state=0)
    assert adjusted_rand_score(fit_predict(x, 2, gamma=300), true_labels) > 0.99
    with pytest.raises(ivfq.InputError, match="have neighbors, but almost no affinity to any of 100 landmarks"):
        fit_predict(x, 2, gamma=300, n_landmarks=100)
    monkeypatch.setattr(estimator, "MAX_AUTO_LANDMARK_COUNT", 150)
    with pytest.raises(ivfq.InputError, match="have neighbors"):
        fit_predict(x, 2, gamma=300)


@pytest.mark.parametrize("outlier_scale", [1.5, 2, 50])
def test_outliers_among_the_landmarks_are_neither_clusters_nor_uncovered_rows(outlier_scale):
    x, true_labels = make_blobs(3000, 8, centers=3, cluster_std=0.3, center_box=(-2, 2), random_state=0)
    x[:90] = outlier_scale * normal(90, 8, seed=1)
    assert adjusted_rand_score(fit_predict(x, 3, n_landmarks=300)[90:], true_labels[90:]) == 1


def test_large_file_uses_nystrom(tmp_path):
    path = write_h5(tmp_path / "x.h5", train=blobs(12_000, 16, count=4))
    tracemalloc.start()
    labels = fit_predict(path, 4, gamma=0.02)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * 12_000**2
    assert np.count_nonzero(np.diff(labels)) == 3


def test_solver_warns_if_it_does_not_converge(monkeypatch):
    monkeypatch.setattr(chebyshev, "MAX_ITER", 1)
    with pytest.warns(ConvergenceWarning, match="arpack"):
        fit_predict(make_overlapping_blobs(500), 5, **KNN)


@pytest.mark.parametrize(
    ("parameters", "row_count", "pattern"),
    [
        ({"n_landmarks": None}, 2_000_000, r"needs 48TB.*nearest_neighbors.*n_landmarks"),
        ({"gamma": 1e12}, 50, "Lower gamma"),
        ({"gamma": 4000}, 50, r"[234]\d of 50 rows have no affinity"),
        ({"gamma": 1e12, "n_landmarks": 20}, 500, "almost no affinity"),
        ({"n_landmarks": 5}, 50, "at least 8"),
        (KNN | {"n_landmarks": 20}, 50, "n_landmarks needs"),
        (KNN, 9, "n_neighbors can be at most 9"),
        ({"affinity": "poly"}, 50, "affinity must be"),
        ({"affinity": "precomputed"}, 50, "square"),
        ({"eigen_solver": "amg"}, 50, "eigen_solver must be"),
        ({"degree": 2}, 50, "degree=2"),
        ({}, 5, "needs 8 rows"),
    ],
)
def test_invalid_input_is_named(parameters, row_count, pattern):
    with pytest.raises(ivfq.InputError, match=pattern):
        fit_predict(normal(row_count, 3), 8, **parameters)


def test_sparse_affinity_may_exceed_the_maximum_dimension():
    x = blobs(17_000, 3, count=2, apart=30)
    labels = fit_predict(ivfq.neighbor_graph(x, 12).to_scipy("connectivity"), 2, affinity="precomputed")
    assert adjusted_rand_score(labels, ivfq.KMeans(2, random_state=0).fit_predict(x)) == 1


@pytest.mark.parametrize("parameters", [{}, {"n_landmarks": 200}, {"affinity": "laplacian"}], ids=str)
@pytest.mark.parametrize("scale", [1e-5, 1e-20])
def test_default_gamma_works_on_small_values(parameters, scale):
    x = blobs(700, 8, count=4, apart=5)
    expected = ivfq.KMeans(4, n_init=3, random_state=0).fit_predict(x)
    assert adjusted_rand_score(fit_predict(x * scale, 4, **parameters), expected) == 1
