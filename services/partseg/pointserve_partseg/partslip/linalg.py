"""Row-wise vector operations."""

import numpy as np

from pointserve.cloud import Array


def compute_dot_products(rows: Array, others: Array) -> Array:
    """Return `rows @ others.T` without BLAS, whose threads spin-wait for a long time when the cores are busy."""
    products: Array = np.einsum("ij,...j->i...", rows, others)
    return products


def normalize_rows(vectors: Array) -> Array:
    unit_vectors: Array = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + np.float32(1e-9))
    return unit_vectors
