"""A cloud reaches only a model that was trained on its scene type, unless the caller names the model."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.formats import read_file
from pointserve.geometry.transforms import TO_Z_UP
from pointserve.models.repository import ModelRepository
from pointserve.models.scene_type import estimate_scene_type
from pointserve.models.selection import select_model_for_cloud
from pointserve.synthetic.room import generate_cloud as generate_room
from pointserve_partseg.synthetic import generate_cloud as generate_chair
from pointserve_segmentation.synthetic import generate_cloud as generate_street
from tests.support.servers import run_pointserve_cli


def select_model(task, cloud):
    repository = ModelRepository(tasks=[task])
    cards = {name: model.card for name, model in repository.models.items()}
    return select_model_for_cloud(cloud, None, cards, repository.defaults[task])


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("semantickitti", "sequences/08/velodyne/*", "street"),
        ("nuscenes", "test/*.ply", "street"),
        ("rooms", "test/*.ply", "indoor"),
    ],
)
def test_real_scenes_have_expected_type(unpacked_set, name, pattern, expected):
    assert {estimate_scene_type(read_file(path)) for path in unpacked_set(name).glob(pattern)} == {expected}


def test_real_rooms_are_not_classified_as_objects(unpacked_set):
    for path in unpacked_set("rooms").glob("*/*.ply"):
        assert estimate_scene_type(read_file(path), expected=["object"]) == "indoor"


def test_airborne_tiles_are_airborne_with_or_without_their_metadata(data):
    for cloud in map(read_file, data.glob("aerial/test/**/*.laz")):
        assert estimate_scene_type(cloud) == estimate_scene_type(Cloud(cloud.xyz)) == "airborne"
        assert select_model("segment", cloud) == "aerial-starter"
    with pytest.raises(InvalidInput, match=r"airborne.*use the task segment.*model=hais-starter"):
        select_model("instances", cloud)


def test_corridor_with_multiple_returns_is_airborne(data):
    cloud = read_file(data / "aerial/train/fr-0689-6735_00.laz")
    x, y = (cloud.xyz[:, :2] - cloud.xyz[:, :2].min(axis=0)).T
    is_inside = np.abs(x - y) < 4
    corridor = Cloud(cloud.xyz[is_inside], fields={"number_of_returns": cloud.fields["number_of_returns"][is_inside]})
    assert select_model("segment", corridor) == "aerial-starter"
    street = generate_street(0.3)
    dual_return = Cloud(street.xyz + np.array([5e5, 5e6, 0]), fields={"number_of_returns": np.full(len(street), 2)})
    assert select_model("segment", dual_return) == "2dpass-starter"


@pytest.mark.parametrize("up", ["z", "y"])
@pytest.mark.parametrize("scale", [1, 1000])
def test_scene_type_ignores_up_axis_millimetres_and_order(up, scale):
    for cloud, expected in ((generate_street(0.3), "street"), (generate_room(0.3), "indoor")):
        xyz = np.random.default_rng(0).permutation(cloud.xyz) @ TO_Z_UP[up] * scale
        assert estimate_scene_type(replace(cloud, xyz=xyz, _rows=None)) == expected


@pytest.mark.parametrize(
    ("task", "generate_cloud", "scene_type"),
    [
        ("instances", generate_street, "street"),
        ("classify", generate_street, "street"),
        ("parts", generate_room, "indoor"),
        ("segment", generate_chair, "object"),
    ],
)
def test_task_rejects_another_scene_type(task, generate_cloud, scene_type):
    with pytest.raises(InvalidInput, match=f"scene type is {scene_type}"):
        select_model(task, generate_cloud(0.3))


def test_server_selects_the_indoor_model_unless_one_is_named(server):
    xyz = generate_room(0.2).xyz
    with server.create_client() as client:
        assert client.inspect(xyz).scene_type == "indoor"
        assert client.segment(xyz).model == "pct-indoor"
        assert client.segment(xyz, model="2dpass-starter").model == "2dpass-starter"


def test_cli_selects_the_indoor_model_in_process_and_on_a_server(server, tmp_path):
    np.save(tmp_path / "room.npy", generate_room(0.2).xyz)
    for flags in ([], ["--server", server.address]):
        stdout = run_pointserve_cli(
            "segment", tmp_path / "room.npy", "-o", tmp_path / "room.ply", "--json", *flags
        ).stdout
        assert json.loads(stdout)["model"] == "pct-indoor"
