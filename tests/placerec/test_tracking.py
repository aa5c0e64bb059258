"""`locate` with `temporal=true`, on generated drives along x at 10 m/s."""

from dataclasses import replace
from functools import cache
from itertools import groupby

import numpy as np
import pytest

from pointserve import Frame, errors
from pointserve.cloud import Cloud
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.transforms import TO_Z_UP, make_rigid_transform, make_yaw_rotation, transform_points
from pointserve.synthetic.drive import LidarModel, SyntheticDrive
from pointserve_placerec.evaluation.scoring import compute_match_mahalanobis
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.registration.covariance import CHI_SQUARED_95
from pointserve_placerec.schemas import LocateAnswer
from pointserve_placerec.tracking import submaps
from pointserve_placerec.tracking.estimate import MAX_POSITION_STD_M
from tests.support import synthetic_map

pytest_plugins = ["tests.support.map_fixtures"]

LIDAR = LidarModel(max_range_m=35, elevation_range_deg=(-20, 8))
STREET, UNMAPPED_STREET = SyntheticDrive(lidar=LIDAR), SyntheticDrive(lidar=LIDAR, seed=5)
# Past x = 12, a corridor with two plain walls.
CORRIDOR = SyntheticDrive(lidar=LIDAR, seed=1)
CORRIDOR.boxes = np.vstack([CORRIDOR.boxes[CORRIDOR.boxes[:, 0] < 5], *([162, y, 2, 300, 1, 4, 0] for y in (-7, 6))])
CORRIDOR.box_labels = np.ones(len(CORRIDOR.boxes), np.int32)
# UTM-sized, with y down as in KITTI, so that the drive's x, y and z are the map's x, z and -y.
TO_MAP = make_rigid_transform(TO_Z_UP["-y"].T, np.array([620_000.0, -90, 5_735_000]))


@cache
def generate_scan(drive, x):
    return drive.generate_scan(x / drive.speed)


def build_map(model, loaded_model, drive, positions):
    map = InMemoryMap(model, loaded_model)
    for x in positions:
        pose, scans = generate_scan(drive, x).pose, [generate_scan(drive, x + offset) for offset in (-6.5, 0.5, 6.5)]
        xyz = np.concatenate([transform_points(scan.xyz, invert_pose(pose) @ scan.pose) for scan in scans])
        map.add_submap(str(x), TO_MAP @ pose, Cloud(xyz))
    return map


@pytest.fixture(scope="module")
def street_submaps(voloc_model, loaded_model):
    return build_map(voloc_model, loaded_model, STREET, (0, 10, 20, 150)).submaps


@pytest.fixture
def street_map(voloc_model, loaded_model, street_submaps):
    map = InMemoryMap(voloc_model, loaded_model)
    for id, submap in street_submaps.items():
        map.put_encoded_submap(id, *submap)
    return map


@pytest.fixture(scope="module")
def corridor_map(voloc_model, loaded_model):
    return build_map(voloc_model, loaded_model, CORRIDOR, (0, 20, 40, 60))


def run_stream(map, scans, timestamps=None, sender_poses=None, **options):
    """Return the results, after checking that each located pose is correct."""
    timestamps = [scan.timestamp for scan in scans] if timestamps is None else timestamps
    frames = zip([Cloud(scan.xyz) for scan in scans], timestamps, sender_poses or [None] * len(scans), strict=True)
    results = list(map.open_stream(temporal=True, **options).iter_results(frames))
    for scan, result in zip(scans, results, strict=True):
        assert not result.located or compute_error_m(result, TO_MAP @ scan.pose) < 2
    return results


def compute_error_m(result, expected_pose):
    return compute_pose_error(np.array(result.matches[0]["pose"]), expected_pose)[0]


def get_states(results):
    return [result.tracking_state for result in results]


def get_stds(result):
    return np.diag(result.matches[0]["covariance"]) ** 0.5


def test_frames_are_tracked_without_search_or_odometry(street_map, monkeypatch):
    monkeypatch.setattr(submaps, "CACHED_SUBMAP_COUNT", 1)
    scans = [generate_scan(STREET, x) for x in range(0, 20, 2)]
    results = run_stream(street_map, scans)
    assert get_states(results) == ["global", *["tracked"] * 9]
    assert all(result.timings_ms.keys() == {"sample", "track"} for result in results[2:])
    assert [id for id, _ in groupby(result.matches[0]["submap"] for result in results[1:])] == ["0", "10", "20"]
    for scan, result in zip(scans, results, strict=True):
        LocateAnswer(model=result.model, warnings=result.warnings, timings_ms=result.timings_ms, **result.details)
        assert result.located and compute_error_m(result, TO_MAP @ scan.pose) < 0.15


def test_odometry_carries_the_pose_through_a_gap_in_the_map(street_map):
    scans = [generate_scan(STREET, x) for x in range(20, 151, 5)]
    results = run_stream(street_map, scans)
    carried = [(scan, result) for scan, result in zip(scans, results, strict=True) if 50 <= scan.pose[0, 3] <= 115]
    assert {result.tracking_state for _, result in carried} == {"odometry"}
    assert np.all(np.diff([get_stds(result) for _, result in carried], axis=0) > 0)
    assert all(compute_match_mahalanobis(result, TO_MAP @ scan.pose) < CHI_SQUARED_95 for scan, result in carried)
    assert carried[0][1].located and not carried[-1][1].located and "has not fixed the pose" in carried[-1][1].reason
    assert results[-1].tracking_state == "tracked" and get_stds(results[-1]).max() < 0.1


def test_corridor_corrects_the_senders_odometry_except_along_it(corridor_map):
    scans = [generate_scan(CORRIDOR, x) for x in range(0, 61, 3)]
    drift = np.array([0.02, 0.03, 0.01])
    poses = [make_rigid_transform(scan.pose[:3, :3], scan.pose[:3, 3] + drift * scan.pose[0, 3]) for scan in scans]
    results = run_stream(corridor_map, scans, sender_poses=poses)
    assert not corridor_map.locate(Cloud(scans[-6].xyz)).located
    assert results[-6].located and get_states(results[-6:]) == ["odometry"] * 6
    offset = np.array(results[-1].matches[0]["pose"])[:3, 3] - (TO_MAP @ scans[-1].pose)[:3, 3]
    along_std_m, *other_stds_m = get_stds(results[-1])[:3]
    assert along_std_m > 5 * max(other_stds_m) and abs(offset[0]) < 2 * along_std_m and max(abs(offset[1:])) < 0.15


def test_constant_velocity_carries_the_pose_for_under_a_second(corridor_map):
    positions = [*range(0, 49, 3), 52, 56, 60]
    results = run_stream(corridor_map, [generate_scan(CORRIDOR, x) for x in positions])
    predicted = {
        x: result for x, result in zip(positions, results, strict=True) if result.tracking_state == "predicted"
    }
    located_positions = [x for x, result in predicted.items() if result.located]
    assert located_positions and max(located_positions) - min(predicted) < 10
    assert all(result.located == (get_stds(result)[0] <= MAX_POSITION_STD_M) for result in predicted.values())
    assert not results[-1].located


@pytest.mark.parametrize("has_sender_poses", [False, True])
def test_kidnapped_sensor_is_lost_or_found_by_search(street_map, has_sender_poses):
    scans = [generate_scan(STREET, x) for x in (0, 1, 2, 148, 149, 150)]
    scans += [generate_scan(UNMAPPED_STREET, 10), generate_scan(STREET, 152)]
    poses = [generate_scan(STREET, x).pose for x in range(8)] if has_sender_poses else None
    results = run_stream(street_map, scans, np.arange(8) / 10, poses)
    assert get_states(results) == ["global", "tracked", "tracked", "global", "tracked", "tracked", "lost", "tracked"]
    assert not results[6].located and results[6].reason


def test_frames_are_ordered_by_their_timestamps(street_map):
    # Repeated, dropped, late, after a long gap, and after a reset of the clock.
    positions = [0, 1, 2, 2, 5, 3, 6, 148, 149, 10, 11, 12]
    results = run_stream(street_map, scans := [generate_scan(STREET, x) for x in positions])
    assert [i for i, state in enumerate(get_states(results)) if state != "tracked"] == [0, 7, 9]
    assert all("odometry" not in result.timings_ms for result in results[2:7])
    assert all(compute_error_m(result, TO_MAP @ scan.pose) < 0.15 for scan, result in zip(scans, results, strict=True))


def test_prior_applies_until_the_first_fix(street_map):
    near = tuple((TO_MAP @ generate_scan(STREET, 0).pose)[:3, 3])
    scans = [generate_scan(STREET, x) for x in (150, 0, 150)]
    results = run_stream(street_map, scans, [0, 10, 20], near=near, radius=10)
    assert get_states(results) == ["lost", "global", "global"]


def test_track_follows_changes_to_the_map(street_map, street_submaps):
    scans = [generate_scan(STREET, x) for x in range(7)]
    frames = ((Cloud(scan.xyz), scan.timestamp, None) for scan in scans)
    results = street_map.open_stream(temporal=True).iter_results(frames)
    assert get_states([next(results), next(results)]) == ["global", "tracked"]

    street_map.delete_submap("150")
    assert next(results).tracking_state == "tracked"

    shift = make_rigid_transform(np.eye(3), np.array([0, 0, 500.0]))
    for id in ("0", "10", "20"):
        street_map.put_encoded_submap(id, shift @ street_submaps[id][0], *street_submaps[id][1:])
    for index, state in ((3, "global"), (4, "tracked")):
        result = next(results)
        assert result.tracking_state == state and compute_error_m(result, shift @ TO_MAP @ scans[index].pose) < 0.15

    street_map.put_encoded_submap("0", shift @ street_submaps["0"][0], *street_submaps["150"][1:])
    assert next(results).matches[0]["submap"] == "10"

    for id in ("0", "10", "20"):
        street_map.delete_submap(id)
    assert (result := next(results)).tracking_state == "lost" and not result.located


def test_skewed_scans_in_other_units_and_axes_are_tracked(street_map):
    drive = SyntheticDrive(speed=15, lidar=replace(LIDAR, is_skewed=True))
    scans, mount = list(drive.generate_scans(6)), make_rigid_transform(make_yaw_rotation(1) @ TO_Z_UP["y"])
    frames = [
        (Cloud(1000 * transform_points(scan.xyz, mount.T), fields={"time": scan.point_times}), scan.timestamp, None)
        for scan in scans
    ]
    first, *results = street_map.open_stream(temporal=True).iter_results(frames)
    assert first.located and compute_error_m(first, TO_MAP @ scans[0].pose @ mount) < 2 * get_stds(first)[0]
    assert get_states(results) == ["tracked"] * 5 and results[-1].settings["units"] == "mm"
    assert compute_error_m(results[-1], TO_MAP @ scans[-1].pose @ mount) < 0.15


def test_unusable_frames_do_not_end_the_track(street_map):
    scans = [generate_scan(STREET, x) for x in range(5)]
    scans[2] = replace(scans[2], xyz=scans[2].xyz[:50])
    scans[3] = replace(scans[3], xyz=np.vstack([scans[3].xyz, [[np.nan, 0, 0], [np.inf, 1, 1], [1e300, 0, 0]]]))
    assert get_states(run_stream(street_map, scans)) == ["global", "tracked", "lost", "tracked", "tracked"]


@pytest.mark.parametrize("options", [{"source": "visual"}, {"intrinsics": "400,400,320,120"}, {"camera_height": 1.6}])
def test_camera_options_are_rejected(street_map, options):
    with pytest.raises(errors.InvalidInput, match="tracks LiDAR scans"):
        street_map.open_stream(temporal=True, **options)


def test_stream_tracks_on_each_backend(map_client, map_name):
    synthetic_map.populate_map(map_client, map_name, [1])
    query = synthetic_map.generate_query(1)

    scans = [query, query, query[:0], query]
    frames = [Frame(xyz, timestamp=50 + i / 10, pose=np.eye(4)) for i, xyz in enumerate(scans)]
    first, second, empty, last = map_client.stream(frames, task="locate", map=map_name, temporal=True)
    assert get_states([first, second, last]) == ["global", "tracked", "tracked"]
    assert isinstance(empty.error, errors.InvalidInput)
    synthetic_map.assert_located(last, 1)
    assert np.linalg.eigvalsh(last.matches[0]["covariance"]).min() > 0

    with pytest.raises(errors.InvalidInput, match="sequence of frames"):
        map_client.locate(map_name, query, temporal=True)
    map_client.delete_map(map_name)
    (result,) = map_client.stream([query], task="locate", map=map_name, temporal=True)
    assert isinstance(result.error, errors.NotFound)
