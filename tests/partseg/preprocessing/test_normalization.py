"""Outliers and coordinate systems, for `classify` and `parts`."""

from dataclasses import replace

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve_partseg.partslip.pipeline import _summarize_instances
from pointserve_partseg.preprocessing.normalization import convert_to_local_frame
from pointserve_partseg.synthetic import generate_cloud
from tests.indoor.test_scene_geometry import CRS_CODES, add_floaters, convert_cloud_to_crs, run_model

CHAIR = Cloud(generate_cloud(0.2).xyz.astype(float))


@pytest.mark.parametrize("density", [0.05, 2])
@pytest.mark.parametrize(("fraction", "margin_m"), [(0.01, 0.3), (0.05, 0.5), (0.15, 3)])
def test_outliers_change_neither_class_nor_parts(density, fraction, margin_m):
    chair = Cloud(generate_cloud(density).xyz)
    cloud = add_floaters(chair, fraction, margin_m)
    expected, result = run_model("pct-parts", chair), run_model("pct-parts", cloud)
    assert (run_model("pct-classify", cloud).top[0]["class"], result.category, result.up) == ("chair", "Chair", "z")
    assert np.mean(result.labels[: len(chair)] == expected.labels) > 0.95


@pytest.mark.parametrize("code", [*CRS_CODES, None])
def test_georeferenced_object_is_converted_without_distortion(code):
    in_mixed_units = replace(CHAIR, xyz=CHAIR.xyz / [1, 1, 0.3048], units="m", height_units="ft")
    cloud = convert_cloud_to_crs(CHAIR, code) if code else in_mixed_units
    assert np.ptp(convert_to_local_frame(cloud).cloud.xyz - CHAIR.xyz, axis=0).max() < 0.002
    assert run_model("pct-classify", cloud).top[0]["class"] == "chair"
    assert np.mean(run_model("pct-parts", cloud).labels == run_model("pct-parts", CHAIR).labels) > 0.97


@pytest.mark.parametrize("code", CRS_CODES)
def test_instance_box_is_in_input_coordinates(code):
    cloud = convert_cloud_to_crs(CHAIR, code)
    (instance,) = _summarize_instances(
        convert_to_local_frame(cloud), "z", np.zeros(len(cloud), np.int32), ["chair"], np.ones(1)
    )
    box = {name: np.array(values) for name, values in instance["box"].items()}
    box_coordinates = (cloud.xyz - box["centre"]) @ np.linalg.inv(box["axes"]) / box["size"]
    assert np.allclose([-box_coordinates.min(axis=0), box_coordinates.max(axis=0)], 0.5, atol=0.01)
