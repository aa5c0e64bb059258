import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np

from pointserve.cloud import Cloud
from pointserve.runtime.compute_pool import ComputePool
from pointserve_partseg.partslip.rendering.surface import build_surface
from pointserve_partseg.preprocessing.normalization import normalize_shape


def list_lazy_loads(*arguments):
    """Run first_requests.py in a fresh process, and return what it prints."""
    command = [sys.executable, Path(__file__).with_name("first_requests.py"), *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def make_box_grid(*sides):
    """Return the integer grid points on the faces of a box."""
    xyz = np.array(list(product(*map(range, sides))), float)
    return xyz[((xyz == 0) | (xyz == np.array(sides) - 1)).any(axis=1)]


def make_surface(xyz, rgb=None):
    return build_surface(normalize_shape(Cloud(xyz.astype(np.float32), rgb=rgb)), np.eye(3), ComputePool())
