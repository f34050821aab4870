"""`SpectralClustering`."""

from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.base import ClusterMixin
from sklearn.utils import Tags

from ivfq.cluster.cost import should_use_shift_invert
from ivfq.cluster.precomputed.matrix import SPARSE_MATRIX_NAME, PairwiseEstimator
from ivfq.cluster.spectral.affinity import (
    ExponentialKernel,
    build_knn_affinity,
    build_precomputed_knn_affinity,
    symmetrize_precomputed,
)
from ivfq.cluster.spectral.embedding import compute_embedding
from ivfq.cluster.spectral.label_assignment import assign_by_cluster_qr, assign_by_discretization, assign_by_kmeans
from ivfq.cluster.spectral.nystrom import KernelFactory, TooFewLandmarksError, compute_nystrom_embedding
from ivfq.estimator.validation import make_rng, read_all_rows
from ivfq.estimator.warn import warn_at_caller
from ivfq.io import Data, Source
from ivfq.linalg.normalized_rows import check_rows
from ivfq.linalg.normalizer import Normalizer
from ivfq.runtime.arrays import Float64Array
from ivfq.runtime.errors import InputError, check_choice, check_float, check_integer
from ivfq.runtime.memory import check_allocation
from ivfq.runtime.pickling import public

KERNEL_AFFINITIES = ("rbf", "laplacian")
PRECOMPUTED_AFFINITIES = ("precomputed", "precomputed_nearest_neighbors")
DISCONNECTED_WARNING = "Graph is not fully connected, spectral embedding may not work as expected."
# For n_landmarks="auto".
MAX_EXACT_ROWS = 10_000
DEFAULT_LANDMARK_COUNT = 1000
MAX_AUTO_LANDMARK_COUNT = 4000


@public
class SpectralClustering(ClusterMixin, PairwiseEstimator):
    """Cluster the leading eigenvectors of the rows' affinities. For embeddings, use `affinity="nearest_neighbors"`.

    Parameters
    ----------
    n_clusters, n_components, random_state, n_init, gamma, n_neighbors, assign_labels, n_jobs, verbose
        As in scikit-learn.
    affinity : "rbf", "laplacian", "nearest_neighbors", "precomputed" or "precomputed_nearest_neighbors"
        Neighbors come from `neighbor_graph`, by Euclidean distance. "precomputed" takes affinities, dense or sparse.
        "precomputed_nearest_neighbors" takes distances, which may also be a `NeighborGraph`.
    n_landmarks : "auto", int or None
        For "rbf" and "laplacian". An integer selects Nyström's method, which streams the rows. It samples that many
        landmarks, and adds up to a quarter more for small clusters. None computes every affinity, at 12 bytes a pair.
        "auto" is None up to 10,000 rows, and above that 1,000, doubled up to 4,000 until they cover the rows.
    eigen_solver : None, "arpack" or "lobpcg"
        None is Chebyshev-filtered subspace iteration, or ARPACK for the neighbors of rows in a plane. The named
        solvers are SciPy's, and exclude Nyström's method.
    eigen_tol : "auto" or float
        The solver's stopping tolerance. A number excludes Nyström's method.
    degree, coef0, kernel_params
        These belong to kernels that ivfq lacks, so values other than the defaults are refused.

    Attributes
    ----------
    labels_ : array of shape (n_samples,)
    affinity_matrix_ : array or sparse matrix of shape (n_samples, n_samples)
        None under Nyström's method.
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        eigen_solver: str | None = None,
        n_components: int | None = None,
        random_state: Any = None,
        n_init: int = 10,
        gamma: float = 1.0,
        affinity: str = "rbf",
        n_neighbors: int = 10,
        eigen_tol: float | str = "auto",
        assign_labels: str = "kmeans",
        degree: float = 3,
        coef0: float = 1,
        kernel_params: None = None,
        n_jobs: int | None = None,
        verbose: int = False,
        n_landmarks: int | str | None = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.eigen_solver = eigen_solver
        self.n_components = n_components
        self.random_state = random_state
        self.n_init = n_init
        self.gamma = gamma
        self.affinity = affinity
        self.n_neighbors = n_neighbors
        self.eigen_tol = eigen_tol
        self.assign_labels = assign_labels
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.n_landmarks = n_landmarks

    def _check_parameters(self) -> None:
        check_choice("affinity", self.affinity, (*KERNEL_AFFINITIES, "nearest_neighbors", *PRECOMPUTED_AFFINITIES))
        check_choice("eigen_solver", self.eigen_solver, (None, "arpack", "lobpcg"))
        check_choice("assign_labels", self.assign_labels, ("kmeans", "discretize", "cluster_qr"))
        for name, default in (("degree", 3), ("coef0", 1), ("kernel_params", None)):
            self._require_default(name, default, 'Compute that kernel yourself, and use affinity="precomputed".')
        check_integer("n_init", self.n_init)
        check_integer("n_neighbors", self.n_neighbors, 2)  # a row is its own first neighbor
        check_float("gamma", self.gamma)
        if self.eigen_tol != "auto":
            check_float("eigen_tol", self.eigen_tol)
        if self.n_landmarks not in ("auto", None) and not self._allows_nystrom():
            raise InputError('n_landmarks needs affinity="rbf" or "laplacian", and no eigen_solver or eigen_tol.')

    def _overrides_file_metric(self) -> bool:
        return self.affinity in PRECOMPUTED_AFFINITIES

    def _allows_nystrom(self) -> bool:
        return self.affinity in KERNEL_AFFINITIES and self.eigen_solver is None and self.eigen_tol == "auto"

    def _resolve_landmark_count(self, row_count: int, n_components: int) -> int | None:
        """Return None if every affinity is to be computed."""
        if self.n_landmarks is None:
            return None
        if self.n_landmarks != "auto":
            return check_integer("n_landmarks", self.n_landmarks, n_components)
        if row_count > MAX_EXACT_ROWS and self._allows_nystrom():
            return max(DEFAULT_LANDMARK_COUNT, 4 * n_components)
        return None

    def _open_vectors(self, X: Data, min_rows: int) -> Source:
        source = self._open_to_fit(X, min_rows)
        if len(source) == source.width:
            warn_at_caller(
                f'{source.name} is square, but is read as vectors. For affinities, set affinity="precomputed".'
            )
        return source

    def _read_precomputed(self, X: Any, min_rows: int) -> Any:
        source = self._open_square_matrix(X, 'affinity="precomputed"', min_rows)
        if not isinstance(source, Source):
            return symmetrize_precomputed(source.astype(float, copy=False), SPARSE_MATRIX_NAME)
        job = f"A dense affinity matrix on the {len(source):,} rows of {source.name}"
        check_allocation(20 * len(source) ** 2, job, "Give a sparse one.")
        return symmetrize_precomputed(read_all_rows(source).astype(float), source.name)

    def _embed_by_landmarks(
        self,
        source: Source,
        create_kernel: KernelFactory,
        landmark_count: int,
        n_components: int,
        rng: np.random.Generator,
    ) -> Float64Array:
        while True:
            job = f"Nyström's method with {landmark_count:,} landmarks"
            check_allocation(150 * min(landmark_count, len(source)) ** 2, job, "Lower n_landmarks.")
            try:
                return compute_nystrom_embedding(source, create_kernel, landmark_count, n_components, rng)
            except TooFewLandmarksError:
                landmark_count *= 2
                if self.n_landmarks != "auto" or landmark_count > MAX_AUTO_LANDMARK_COUNT:
                    raise

    def _embed_by_kernel(self, source: Source, n_components: int, rng: np.random.Generator) -> Float64Array:
        landmark_count = self._resolve_landmark_count(len(source), n_components)
        if not landmark_count:
            check_allocation(
                (28 if self.eigen_solver else 12) * len(source) ** 2,
                f"The affinity matrix of the {len(source):,} rows of {source.name}",
                'Use affinity="nearest_neighbors", or n_landmarks=1000 for Nyström\'s method: both take linear memory.',
            )
        normalizer = Normalizer.from_source(source)
        check_rows(source, normalizer)
        source = normalizer.shift_source(source)
        create_kernel = partial(ExponentialKernel, name=self.affinity, gamma=float(self.gamma), scale=normalizer.scale)
        if landmark_count:
            self.affinity_matrix_ = None
            return self._embed_by_landmarks(source, create_kernel, landmark_count, n_components, rng)
        rows = read_all_rows(source)
        self.affinity_matrix_ = create_kernel(rows)(rows)
        return self._embed_affinity_matrix(n_components, rng)

    def _embed_affinity_matrix(self, n_components: int, rng: np.random.Generator) -> Float64Array:
        matrix: Any = self.affinity_matrix_
        if sparse.issparse(matrix):
            component_count = connected_components(matrix > 0, directed=False, return_labels=False)
            if component_count > self.n_clusters:
                warn_at_caller(
                    f"{DISCONNECTED_WARNING} Its {component_count:,} connected components are grouped into "
                    f"{self.n_clusters} clusters arbitrarily. Raise n_neighbors or n_clusters."
                )
            elif component_count > 1:
                warn_at_caller(DISCONNECTED_WARNING)
        solver = self.eigen_solver
        if solver is None and self.affinity == "nearest_neighbors" and should_use_shift_invert(self.n_features_in_):
            solver = "arpack"
        tol = None if self.eigen_tol == "auto" else float(self.eigen_tol)
        return compute_embedding(matrix, n_components, solver, tol, self.affinity in KERNEL_AFFINITIES, rng)

    def _embed(self, X: Data, n_components: int, rng: np.random.Generator) -> Float64Array:
        """Set `affinity_matrix_`, and return the embedding, of shape (n_samples, n_components)."""
        min_rows = max(2, self.n_clusters, n_components)
        if self.affinity in KERNEL_AFFINITIES:
            return self._embed_by_kernel(self._open_vectors(X, min_rows), n_components, rng)
        if self.affinity == "precomputed":
            self.affinity_matrix_ = self._read_precomputed(X, min_rows)
        elif self.affinity == "precomputed_nearest_neighbors":
            distances = self._open_distance_matrix(X, f'affinity="{self.affinity}"', min_rows)
            n_neighbors = check_integer("n_neighbors", self.n_neighbors, maximum=distances.shape[0])
            self.affinity_matrix_ = build_precomputed_knn_affinity(distances, n_neighbors)
        else:
            source = self._open_vectors(X, min_rows)
            n_neighbors = check_integer("n_neighbors", self.n_neighbors, maximum=len(source))
            self.affinity_matrix_ = build_knn_affinity(source, n_neighbors, rng)
        return self._embed_affinity_matrix(n_components, rng)

    def fit(self, X: Data, y: None = None) -> Self:
        """Compute the embedding, and assign labels.

        Parameters
        ----------
        X : array, data frame, h5py dataset, path or Source of shape (n_samples, n_features)
            If `affinity` is precomputed, a dense or sparse matrix of shape (n_samples, n_samples).
        y : ignored

        Returns
        -------
        self
        """
        self._check_parameters()
        n_clusters = check_integer("n_clusters", self.n_clusters)
        n_components = n_clusters if self.n_components is None else check_integer("n_components", self.n_components)
        rng = make_rng(self.random_state)
        with self._limit_threads():
            embedding = self._embed(X, n_components, rng)
            if self.verbose:
                print(f"Labeling {len(embedding):,} rows by {self.assign_labels}")
            if self.assign_labels == "kmeans":
                self.labels_ = assign_by_kmeans(embedding, n_clusters, self.n_init, self.verbose, rng)
            elif self.assign_labels == "cluster_qr":
                self.labels_ = assign_by_cluster_qr(embedding)
            else:
                self.labels_ = assign_by_discretization(embedding)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_precomputed = self.affinity in PRECOMPUTED_AFFINITIES
        tags.input_tags.pairwise = tags.input_tags.sparse = tags.input_tags.positive_only = is_precomputed
        return tags
