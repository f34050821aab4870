# The public names. __init__.py reads this list, and imports each when it is first used.

from . import metrics as metrics
from .cluster.agglomerative import AgglomerativeClustering as AgglomerativeClustering
from .cluster.birch import Birch as Birch
from .cluster.dbscan import DBSCAN as DBSCAN
from .cluster.hdbscan import HDBSCAN as HDBSCAN
from .cluster.judging.choosing import choose_k as choose_k
from .cluster.judging.representatives import representatives as representatives
from .cluster.judging.stability import stability as stability
from .cluster.k_distances import k_distances as k_distances
from .cluster.kmeans import KMeans as KMeans
from .cluster.kmeans import MiniBatchKMeans as MiniBatchKMeans
from .cluster.kmeans import kmeans_plusplus as kmeans_plusplus
from .cluster.layout import layout as layout
from .cluster.mixture import BayesianGaussianMixture as BayesianGaussianMixture
from .cluster.mixture import GaussianMixture as GaussianMixture
from .cluster.pca import PCA as PCA
from .cluster.plots import plot_map as plot_map
from .cluster.plots import plot_silhouettes as plot_silhouettes
from .cluster.plots import plot_sizes as plot_sizes
from .cluster.reduced import reduced_hdbscan as reduced_hdbscan
from .cluster.scaler import StandardScaler as StandardScaler
from .cluster.spectral import SpectralClustering as SpectralClustering
from .compute.threads import get_threads as get_threads
from .compute.threads import set_threads as set_threads
from .curate.clusters.keywords import keywords as keywords
from .curate.dedup import dedup as dedup
from .curate.density import density as density
from .errors import IndexFileError as IndexFileError
from .errors import InputError as InputError
from .graph.build import neighbor_graph as neighbor_graph
from .graph.neighbors import NeighborGraph as NeighborGraph
from .index import Index as Index
from .kmeans import train_centroids as train_centroids
from .quantize import ProductQuantizer as ProductQuantizer
from .sources import Source as Source
from .sources import open as open
from .sources import read_ids as read_ids
from .sources import read_texts as read_texts

__version__: str
