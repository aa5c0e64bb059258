import laspy
import numpy as np
import pyproj
import pytest
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve_placerec.mapping.sequences import open_sequence
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.synthetic import generate_cloud
from tests.placerec.mapping.sequence_variants import (
    compute_max_error,
    format_matrices,
    format_tum,
    list_readable_variants,
    list_unusable_variants,
    scale_positions,
    transform_to_map,
    write_sequence,
)

SCENE = generate_cloud(0.6).xyz
# The speed and the turn rate both vary, so that each pairing gives different relative poses.
POSES = np.array(
    [
        make_rigid_transform(
            make_yaw_rotation(0.3 + 0.015 * i**2), np.array([0.8 * i + 0.1 * i**2 - 5, 0.04 * i**2, 0])
        )
        for i in range(8)
    ]
)
UTM_ORIGIN = make_rigid_transform(np.eye(3), np.array([620_000.0, 5_735_000, 90]))


def generate_scans(poses, scene=SCENE, point_count=6000):
    rng = np.random.default_rng(0)
    return [transform_points(rng.choice(scene, point_count, replace=False), invert_pose(pose)) for pose in poses]


SCANS = generate_scans(POSES)
READABLE, UNUSABLE = list_readable_variants(SCANS, POSES), list_unusable_variants(SCANS, POSES)


def assert_submaps_lie_on_scene(sequence, origin=None):
    for spec in sequence.iter_submaps():
        pose = spec.pose if origin is None else invert_pose(origin) @ spec.pose
        assert cKDTree(SCENE).query(transform_points(spec.read_points(), pose))[0].max() < 0.1


@pytest.mark.parametrize("variant", READABLE)
def test_convention_is_recovered(tmp_path, variant):
    expected_poses = write_sequence(tmp_path, **READABLE[variant])
    sequence = open_sequence(tmp_path)
    assert len(sequence.scans) == len(expected_poses) - (variant == "poses_one_line_late")
    assert compute_max_error(sequence, expected_poses) < 1e-3
    assert_submaps_lie_on_scene(sequence)


@pytest.mark.parametrize("variant", UNUSABLE)
def test_misaligned_sequence_is_rejected_with_cause(tmp_path, variant):
    write_sequence(tmp_path, **UNUSABLE[variant])
    causes = {"missing_tr": "camera.*no Tr", "rotated_mount": "rotated -90°", "arbitrary_scale": "0.55 times as far"}
    with pytest.raises(InvalidInput, match=causes.get(variant, "do not align")):
        open_sequence(tmp_path)


def test_unrelated_scans_at_nearby_poses_are_rejected(tmp_path):
    write_sequence(tmp_path, [generate_cloud(seed=seed).xyz for seed in range(4)], POSES[:4])
    with pytest.raises(InvalidInput, match="do not overlap"):
        open_sequence(tmp_path)


def test_ambiguity_at_constant_velocity_is_rejected(tmp_path):
    poses = np.array([make_rigid_transform(np.eye(3), np.array([1.5 * index, 0, 0])) for index in range(6)])
    variants = list_readable_variants(generate_scans(poses), poses)
    for variant, cause in (("from_one_with_last_missing", "numbered from 1"), ("reversed", "equally well")):
        write_sequence(tmp_path / variant, **variants[variant])
        with pytest.raises(InvalidInput, match=cause):
            open_sequence(tmp_path / variant)
    expected_poses = write_sequence(tmp_path / "w_first", **variants["w_first"])
    assert compute_max_error(open_sequence(tmp_path / "w_first"), expected_poses) < 1e-3


@pytest.mark.parametrize("case", ["sparse", "stationary", "featureless", "single", "noisy", "distant"])
def test_correct_poses_are_unchanged(tmp_path, case, caplog):
    rng, poses, scans = np.random.default_rng(1), POSES, SCANS
    if case == "sparse":
        scans = generate_scans(poses, point_count=300)
    elif case == "stationary":
        scans = generate_scans(poses := POSES[[2] * 4])
    elif case == "featureless":  # a road between guard rails, and a truck that moves with the sensor
        poses = np.array([make_rigid_transform(np.eye(3), np.array([2.0 * index, 0, 0])) for index in range(6)])
        boxes = [((-40, y, -1.7), (40, y, -0.5)) for y in (-6, 7)] + [((4, 2, -1.7), (16, 4, 2))]
        boxes += [((-40, -6, -1.7), (40, 7, -1.7))] * 2
        scans = [np.concatenate([rng.uniform(*box, (3000, 3)) for box in boxes]) for _ in poses]
    elif case == "single":
        poses, scans = POSES[3:4], SCANS[3:4]
    elif case == "noisy":
        poses = np.array(
            [
                pose @ make_rigid_transform(make_yaw_rotation(rng.normal(0, 0.02)), rng.normal(0, 0.3, 3))
                for pose in POSES
            ]
        )
    else:
        poses, scans = scale_positions(POSES[:3], 200), [generate_cloud(0.3, seed).xyz for seed in range(3)]
    expected_poses = write_sequence(tmp_path, scans, poses, format_tum(poses))
    sequence = open_sequence(tmp_path)
    assert len(sequence.scans) == len(poses) and compute_max_error(sequence, expected_poses) < 1e-3
    assert not caplog.records


@pytest.mark.parametrize(("epsg", "unit_m"), [(32630, 1.0), (2263, 0.3048), (3857, None)])
def test_map_frame_scans_need_crs_with_fixed_scale(tmp_path, epsg, unit_m):
    origin = make_rigid_transform(np.eye(3), np.array([300_000.0, 60_000, 20])) if epsg == 2263 else UTM_ORIGIN
    poses = origin @ POSES
    for index, xyz in enumerate(transform_to_map(SCANS, poses)):
        header = laspy.LasHeader(point_format=6)
        header.add_crs(pyproj.CRS(epsg))
        header.scales, header.offsets = np.full(3, 0.001), xyz[0] / (unit_m or 1)
        las = laspy.LasData(header)
        las.x, las.y, las.z = xyz.T / (unit_m or 1)
        las.write(tmp_path / f"{index}.las")
    np.savetxt(tmp_path / "poses.txt", format_matrices(scale_positions(poses, 1 / (unit_m or 1))))
    if unit_m is None:
        with pytest.raises(InvalidInput, match="reproject"):
            open_sequence(tmp_path)
    else:
        sequence = open_sequence(tmp_path)
        assert compute_max_error(sequence, {f"{index}.las": pose for index, pose in enumerate(poses)}) < 1e-3
        assert_submaps_lie_on_scene(sequence, origin)


def test_scans_far_from_origin_and_poses_are_rejected(tmp_path):
    write_sequence(tmp_path, transform_to_map(SCANS, UTM_ORIGIN @ POSES), POSES)
    with pytest.raises(InvalidInput, match="neither the sensor's frame nor the map's"):
        open_sequence(tmp_path)


@pytest.mark.parametrize("angles", [(0, 50, 0), (180, 0, 0)])
def test_locate_works_on_map_from_tilted_sensor(tmp_path, voloc_model, loaded_model, angles):
    poses = POSES @ make_rigid_transform(Rotation.from_euler("xyz", angles, degrees=True).as_matrix())
    write_sequence(tmp_path, generate_scans(poses), poses)
    spec, in_memory_map = next(open_sequence(tmp_path).iter_submaps()), InMemoryMap(voloc_model, loaded_model)
    assert spec.pose[2, 2] > 0.999
    in_memory_map.add_submap(spec.id, spec.pose, Cloud(spec.read_points()))
    result = in_memory_map.locate(Cloud(transform_points(SCENE, invert_pose(poses[3]))))
    assert result.located and max(compute_pose_error(np.array(result.matches[0]["pose"]), poses[3])) < 0.3


@pytest.mark.parametrize("variant", ["from_one_with_last_missing", "lidar_poses_with_tr"])
def test_convention_of_real_sequence_is_recovered(tmp_path, unpacked_set, variant):
    scans = open_sequence(unpacked_set("drives") / "kitti01").scans[:7]
    poses = invert_pose(scans[0].pose) @ np.array([scan.pose for scan in scans])
    expected_poses = write_sequence(
        tmp_path, **list_readable_variants([scan.read_points() for scan in scans], poses)[variant]
    )
    sequence = open_sequence(tmp_path)
    assert compute_max_error(sequence, expected_poses) < 0.1
    assert {scan.is_in_map_frame for scan in sequence.scans} == {False}
