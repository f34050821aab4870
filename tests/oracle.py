"""Brute force in double precision, and data to try it on."""

import subprocess
import sys

import h5py
import numpy as np

NAMES = ["=1+1", "007", 'é, "x"', "<script>\r=1", "-5", "'quoted", *(f"id {n}" for n in range(6, 500))]


def distances(x, queries, metric="euclidean"):
    x, queries = np.asarray(x, np.float64), np.asarray(queries, np.float64)
    if metric == "dot":
        return -queries @ x.T
    if metric == "cosine":
        x, queries = (both / np.linalg.norm(both, axis=1, keepdims=True) for both in (x, queries))
    each = np.array([np.einsum("ij,ij->i", gaps := x - query, gaps) for query in queries]).reshape(len(queries), len(x))
    return each / 2 if metric == "cosine" else np.sqrt(each)


def recall(found, x, queries, metric="euclidean"):
    """A row counts if it is as near as the true k-th."""
    assert all(len(set(row)) == len(row) for row in found.tolist())
    every = distances(x, queries, metric)
    last = np.sort(every, axis=1)[:, found.shape[1] - 1, None]
    return (np.take_along_axis(every, found, axis=1) <= last + 1e-6 * np.abs(last)).mean()


def inertia(x, centroids):
    return (distances(x, centroids).min(axis=0) ** 2).mean()


def normal(rows, width, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32)


def blobs(rows, width, count=50, apart=3.0, seed=0):
    """Sorted by blob. The seed picks the rows; the blobs stay where they are."""
    labels = np.sort(np.random.default_rng(seed).integers(count, size=rows))
    return apart * normal(count, width, 99)[labels] + normal(rows, width, seed)


def fading(rows, width, seed=0):
    """Most of the variance lies in a few directions, so an index rotates it."""
    axes = np.linalg.qr(normal(width, width, 98))[0]
    return normal(rows, width, seed) / np.arange(2, width + 2, dtype=np.float32) @ axes


def write_h5(path, options=None, **datasets):
    with h5py.File(path, "w") as file:
        for name, data in datasets.items():
            file.create_dataset(name, data=data, **(options or {}))
    return path


def python(code, *arguments, **options):
    """Run code in a new process, and return what it printed."""
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done
