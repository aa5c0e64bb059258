"""`temporal=true` with the bundled model: on a server, in output files and in evaluation."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest

from pointserve import Client
from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.formats import read_cloud
from pointserve.formats.writers import OUTPUT_FORMATS
from pointserve.result import Result
from pointserve.synthetic.room import generate_cloud as generate_room
from pointserve_segmentation.pipeline import is_inside
from pointserve_segmentation.synthetic import generate_street_scan
from pointserve_segmentation.task import SEGMENT
from pointserve_segmentation.temporal.views import transform_to_view
from tests.support.servers import ROOT

# Percent, on the first ten scans of SemanticKITTI sequence 08.
RECORDED_FLICKER, FLICKER_TOLERANCE = 2.2, 0.5


def test_stream_returns_poses_and_tracks(server):
    scans = [generate_street_scan(0.2, float(x)) for x in range(3)]
    with Client(server.address) as client:
        results = list(client.stream(scans, temporal=True, instances=True))
    assert [result.restarted for result in results] == [False] * 3
    assert sorted(results[-1].arrays) == ["instance_ids", "labels", "moving"] and not results[-1].moving.any()
    np.testing.assert_allclose(np.array(results[-1].pose)[:3, 3], (2, 0, 0), atol=0.1)
    largest = max(results[-1].instances, key=lambda instance: instance["points"])
    assert largest["id"] in [instance["id"] for instance in results[0].instances]


def test_frames_after_warm_up_compile_nothing():
    command = [sys.executable, "-m", "tests.segmentation.temporal.find_lazy_loads"]
    assert json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout) == []


def test_room_is_rejected(server):
    with Client(server.address) as client:
        (result,) = client.stream([generate_room(0.1).to_array()], temporal=True)
    assert isinstance(result.error, InvalidInput) and "`temporal` is for" in str(result.error)


@pytest.mark.parametrize("max_y", [50, 20])
def test_views_stay_inside_the_bounds(max_y):
    bounds = np.array([[-50, -50, -4], [50, max_y, 2]], np.float32)
    points = np.random.default_rng(0).uniform([*bounds[0], 0], [*bounds[1], 1], (2000, 4)).astype(np.float32)
    for view_index in range(1, 6):
        view = transform_to_view(points, view_index, bounds)
        assert is_inside(view, bounds).all() and not np.array_equal(view, points)
        np.testing.assert_allclose(np.linalg.norm(view, axis=1), np.linalg.norm(points, axis=1), atol=1e-4)


def test_outputs_hold_motion_and_track_ids(starter):
    classes, cloud = starter.card.classes, Cloud(np.arange(12.0).reshape(4, 3))
    box = {"centre": [0, 0, 0], "size": [1, 1, 1], "axes": np.eye(3).tolist()}
    instances = [{"id": 65535 * 2**30 + i, "class": "car", "score": 1, "box": box} for i in (7, 3, 9)]
    arrays = {
        "labels": np.int16([classes.index(name) for name in ("car", "car", "person", "road")]),
        "moving": np.array([True, False, True, False]),
        "instance_ids": np.int32([0, 1, 2, -1]),
    }
    result = Result(starter.name, arrays, {"classes": classes, "instances": instances})
    files = {name: output.write(result, starter.card, lambda: cloud) for name, output in OUTPUT_FORMATS.items()}
    assert np.frombuffer(files["label"], "<u2").reshape(-1, 2).tolist() == [[252, 8], [10, 4], [254, 10], [40, 0]]
    for name in ("ply", "pcd", "las", "laz"):
        assert read_cloud(files[name], f"scan.{name}").fields["moving"].tolist() == [1, 0, 1, 0]
    assert np.load(io.BytesIO(files["npy"]))["moving"].tolist() == [True, False, True, False]


def test_evaluation_on_consecutive_scans(starter, unpacked_set):
    loaded_model, options = SEGMENT.load_model(starter, EngineConfig()), SEGMENT.options(temporal=True)
    scores = SEGMENT.evaluate_model(loaded_model, starter, unpacked_set("consecutive"), None, options)
    assert (scores["scans"], scores["restarts"]) == (10, 0) and "moving-car" in scores["classes"]
    assert scores["flicker"] <= RECORDED_FLICKER + FLICKER_TOLERANCE
    assert scores["tracks"]["detected_with_own_id"] >= 85 and scores["tracks"]["parked_called_moving"] <= 3
