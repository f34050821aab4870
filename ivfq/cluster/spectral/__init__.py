"""Spectral clustering: affinities, their leading eigenvectors, and labels from those."""

from ivfq.cluster.spectral.estimator import SpectralClustering

__all__ = ["SpectralClustering"]
