"""Synthetic submaps, identified by their seeds, and their poses in a map with UTM-sized coordinates."""

import json
import shutil
from hashlib import sha256

import numpy as np

from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve.models.folder import WEIGHTS_FILE, write_card
from pointserve.models.repository import ModelRepository
from pointserve_placerec.synthetic import generate_cloud

LOCATE_ONLY = ("--tasks", "locate")
# A query's sensor pose, in its submap's frame.
QUERY_OFFSET = make_rigid_transform(make_yaw_rotation(2.0), np.array([1.5, -1.0, 0.0]))


def generate_submap(seed):
    return generate_cloud(seed=seed).xyz


def get_submap_pose(seed):
    return make_rigid_transform(
        make_yaw_rotation(0.7 * seed), np.array([620_000.25 + 300 * seed, 5_735_000.125, 110.0])
    )


def generate_query(seed):
    return transform_points(generate_submap(seed)[::2], invert_pose(QUERY_OFFSET)).astype(np.float32)


def format_pose(pose):
    return ",".join(map(str, pose[:3].ravel().tolist()))


def populate_map(client, name, seeds):
    for seed in seeds:
        client.put_submap(name, f"s{seed}", generate_submap(seed), get_submap_pose(seed))


def assert_located(result, seed, submap_pose=None):
    result = getattr(result, "details", result)
    assert result["located"], result
    expected_pose = (get_submap_pose(seed) if submap_pose is None else submap_pose) @ QUERY_OFFSET
    error_m, error_deg = compute_pose_error(np.array(result["matches"][0]["pose"]), expected_pose)
    assert error_m < 0.3 and error_deg < 1


def write_sequence(directory, scan_count):
    """Write scans that are far apart, so that each becomes a submap."""
    (directory / "velodyne").mkdir(parents=True)
    for seed in range(scan_count):
        np.save(directory / f"velodyne/{seed:06}.npy", generate_submap(seed))
    (directory / "poses.txt").write_text(
        "".join(format_pose(get_submap_pose(seed)).replace(",", " ") + "\n" for seed in range(scan_count))
    )
    return directory


def write_perturbed_model(directory):
    """Copy the bundled model into `directory`, under the same name, with every weight changed."""
    model = ModelRepository().select_model("locate")
    copy_path = shutil.copytree(model.path, directory / model.name)
    content = bytearray((copy_path / WEIGHTS_FILE).read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    for tensor in json.loads(content[8:start]).values():
        if dtype := {"F32": "<f4", "F16": "<f2"}.get(tensor.get("dtype")):
            np.frombuffer(memoryview(content)[start:][slice(*tensor["data_offsets"])], dtype)[:] *= 0.9
    (copy_path / WEIGHTS_FILE).write_bytes(content)
    write_card(copy_path, model.card.model_copy(update={"weights_sha256": sha256(content).hexdigest()}))
    return directory
