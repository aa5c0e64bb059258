from itertools import product

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.formats import read_file
from pointserve.geometry.transforms import TO_Z_UP, make_yaw_rotation
from pointserve.task import RequestContext
from pointserve_partseg.preprocessing.normalization import normalize_shape
from pointserve_partseg.preprocessing.up_axis.estimator import estimate_up_axis
from pointserve_partseg.synthetic import generate_cloud
from tests.partseg.helpers import make_box_grid

CHAIR = generate_cloud().xyz


def estimate_up(xyz, default_up="z", compute_penalty=lambda _: 0):
    return estimate_up_axis(normalize_shape(Cloud(xyz)), None, default_up, RequestContext(), compute_penalty)


@pytest.mark.parametrize(("up", "default_up"), list(product(TO_Z_UP, "yz")))
def test_up_axis_is_estimated_for_any_direction_and_yaw(up, default_up):
    assert (
        estimate_up(CHAIR @ make_yaw_rotation(0.6) @ TO_Z_UP[up], default_up)
        == estimate_up(CHAIR @ TO_Z_UP[up], default_up)
        == (up, ())
    )


@pytest.mark.parametrize("up", "yz")
def test_network_is_90_percent_accurate_on_validation_shapes(unpacked_set, up):
    shapes = (read_file(path).xyz for path in sorted(unpacked_set("shapenetpart").glob("val/*/*.ply")))
    assert np.mean([estimate_up(xyz @ TO_Z_UP["y"].T @ TO_Z_UP[up], "y").up == up for xyz in shapes]) > 0.9


@pytest.mark.parametrize(("default_up", "other"), ["yz", "zy"])
def test_cube_gets_default_axis_and_warning(default_up, other):
    estimate = estimate_up(make_box_grid(20, 20, 20), default_up)
    assert estimate.up == default_up and estimate.alternatives[0] == other
    assert estimate.warnings[0].startswith(f"{default_up} was taken as up, but it may be {other}")


def test_model_penalty_is_lazy_and_can_override_network():
    penalized_axes = []
    assert estimate_up(CHAIR, compute_penalty=lambda up: penalized_axes.append(up) or 0).up == "z"
    assert penalized_axes == ["z"]
    assert estimate_up(CHAIR, compute_penalty=lambda up: 30 * (up != "y")) == ("y", ())
