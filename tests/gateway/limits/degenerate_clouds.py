"""Well-formed clouds with degenerate geometry or extreme values."""

import numpy as np


def _replace_points(value, fraction):
    return lambda xyz, rng: np.where(rng.random((len(xyz), 1)) < fraction, value, xyz)


def _make_noise(*size):
    return lambda xyz, rng: rng.uniform(-1, 1, xyz.shape) * size


# Each maps an ordinary cloud and an RNG to a cloud with at most as many points.
DEGENERATE_CLOUDS = {
    "one point": lambda xyz, _: xyz[:1],
    "a few points": lambda xyz, rng: rng.permutation(xyz)[: rng.integers(2, 130)],
    "all equal": lambda xyz, _: np.ones_like(xyz),
    "all zero": lambda xyz, _: np.zeros_like(xyz),
    "a few duplicated points": lambda xyz, rng: rng.permutation(xyz)[rng.integers(min(len(xyz), 100), size=len(xyz))],
    "mostly one point": _replace_points(1.0, 0.9),
    "a tight cluster": lambda xyz, rng: np.where(rng.random((len(xyz), 1)) < 0.9, rng.normal(1, 1e-4, xyz.shape), xyz),
    "a line": lambda xyz, rng: rng.uniform(-3, 3, (len(xyz), 1)) * (1, 0.5, 0.4),
    "a long line": _make_noise(900, 0, 0),
    "a pole": _make_noise(0, 0, 1.5),
    "a floor": lambda xyz, _: xyz * (1, 1, 0),
    "a wall": lambda xyz, _: xyz * (0, 1, 1),
    "a lattice": lambda xyz, _: np.round(xyz),
    "noise in a room": _make_noise(4, 4, 1.5),
    "noise in a street": _make_noise(60, 60, 3),
    "noise in a town": _make_noise(950, 950, 2),
    "noise in space": _make_noise(1e7, 1e7, 1e7),
    "every magnitude": lambda xyz, rng: xyz * 10 ** rng.uniform(-30, 30, (len(xyz), 1)),
    "float32's largest": _make_noise(3e38, 3e38, 3e38),
    "float64's largest": _make_noise(1.7e308, 1.7e308, 1.7e308),
    "too large to square": lambda xyz, _: xyz * 1e160,
    "float32 denormals": lambda xyz, _: xyz * 1e-42,
    "float64 denormals": lambda xyz, _: xyz * 1e-315,
    "millimetres": lambda xyz, _: xyz * 1000,
    "georeferenced": lambda xyz, _: xyz + np.array([5e5, 5e6, 100]),
    "offset beyond float64's precision": lambda xyz, _: xyz + 1e17,
    "upside down": lambda xyz, _: -xyz,
    "outliers": _replace_points(1e6, 0.002),
    "float32's largest outliers": _replace_points(3e38, 0.002),
    "float64's largest outliers": _replace_points(-1.7e308, 0.002),
    "all at float64's minimum": _replace_points(-1.7e308, 1),
    "all at float32's maximum": _replace_points(3e38, 1),
    "one axis at float64's maximum": lambda xyz, _: xyz + np.array([1.7e308, 0, 0]),
    "some NaN": _replace_points(np.nan, 0.3),
    "some infinite": _replace_points(-np.inf, 0.3),
    "all NaN": _replace_points(np.nan, 1),
}


def make_degenerate_cloud(name, xyz, rng):
    """Return float64 points, since some of the values overflow float32."""
    return DEGENERATE_CLOUDS[name](np.asarray(xyz, np.float64), rng)
