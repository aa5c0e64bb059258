import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput, Unavailable
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.transforms import TO_Z_UP, make_rigid_transform, make_yaw_rotation, transform_points
from pointserve.schemas import parse_options
from pointserve.task import RequestContext
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.methods import DESCRIBE_QUERY, QueryArguments
from pointserve_placerec.schemas import LocateAnswer, LocateOptions
from pointserve_placerec.synthetic import SENSOR_HEIGHT_M, generate_cloud
from pointserve_placerec.visual_odometry import synthetic as camera

SENSOR_POSE = make_rigid_transform(make_yaw_rotation(2.2), np.array([4.0, -2, 0.1]))


@pytest.fixture
def empty_map(voloc_model, loaded_model):
    return InMemoryMap(voloc_model, loaded_model)


def generate_scan(sensor_pose, seed=3):
    return transform_points(generate_cloud(seed=seed).xyz, invert_pose(sensor_pose))


def assert_located(result, expected_pose, tolerance_m=0.15):
    assert result.located, result.reason
    error = compute_pose_error(np.array(result.matches[0]["pose"]), expected_pose)
    assert error[0] < tolerance_m and error[1] < 1


@pytest.mark.parametrize(
    "euler_deg",
    [
        (0, 0, 0),
        (0, 0, 77),
        (1, -2, 181),
        (15, 0, 300),
        (180, 0, 0),
        (172, 5, 40),
        (0, 60, 10),
        (45, 35, 200),
        (130, -20, 90),
    ],
)
def test_locate_succeeds_at_any_yaw_and_tilt(synthetic_map, euler_deg):
    sensor_pose = make_rigid_transform(
        Rotation.from_euler("xyz", euler_deg, degrees=True).as_matrix(), np.array([5.0, 3, 0.3])
    )
    result = synthetic_map.locate(Cloud(generate_scan(sensor_pose)))
    assert_located(result, synthetic_map.submaps["3"][0] @ sensor_pose)
    LocateAnswer(model=result.model, warnings=result.warnings, timings_ms=result.timings_ms, **result.details)
    scores = [match["score"] for match in result.matches]
    assert result.matches[0]["submap"] == "3" and len(scores) == 5 and scores == sorted(scores, reverse=True)


def test_locate_succeeds_in_inverted_submap(empty_map):
    sensor_pose = make_rigid_transform(TO_Z_UP["-z"])
    empty_map.add_submap("inverted", sensor_pose, Cloud(generate_scan(sensor_pose)))
    assert_located(empty_map.locate(Cloud(generate_scan(SENSOR_POSE))), SENSOR_POSE)


def test_locate_rejects_unmapped_location(synthetic_map):
    for cloud in (generate_cloud(seed=17), Cloud(generate_cloud(seed=3).xyz * np.float32([1, -1, 1]))):
        result = synthetic_map.locate(cloud)
        assert not result.located and "low overlap" in result.reason


def test_locate_rejects_ambiguous_match_without_prior(synthetic_map, empty_map):
    (_, codes, descriptor) = synthetic_map.submaps["3"]
    for x in (0.0, 500.0):
        empty_map.put_encoded_submap(str(x), make_rigid_transform(np.eye(3), np.array([x, 0, 0])), codes, descriptor)
    cloud = Cloud(generate_scan(SENSOR_POSE))
    assert "ambiguous match" in empty_map.locate(cloud).reason
    assert_located(
        empty_map.locate(cloud, parse_options(LocateOptions, {"near": "480,10"})),
        empty_map.submaps["500.0"][0] @ SENSOR_POSE,
    )
    for near in ("250,0", "530,0"):
        assert not empty_map.locate(cloud, parse_options(LocateOptions, {"near": near, "radius": 5})).located


@pytest.mark.parametrize("has_posts", [False, True])
def test_locate_rejects_corridor(empty_map, has_posts):
    rng = np.random.default_rng(0)
    parts = [rng.uniform((-60, y, -1.7), (60, y, 0.5), (8000, 3)) for y in (-6, 7)]
    parts += [rng.uniform((-60, -6, -1.7), (60, 7, -1.7), (20_000, 3))]
    parts += [
        rng.uniform((x, y, -1.7), (x, y + 5, 1), (600, 3)) for x in range(-60, 60, 6) for y in (-6, 2) if has_posts
    ]
    xyz = np.concatenate(parts)
    empty_map.add_submap("corridor", np.eye(4), Cloud(xyz))
    result = empty_map.locate(Cloud(xyz - (3, 0, 0)))
    assert not result.located and ("ambiguous match" if has_posts else "degenerate geometry") in result.reason


def test_locate_rejects_rotationally_symmetric_scene(empty_map):
    half = generate_cloud().xyz[generate_cloud().xyz[:, 1] > 0]
    xyz = np.concatenate([half, half * np.float32([-1, -1, 1])])
    empty_map.add_submap("symmetric", np.eye(4), Cloud(xyz))
    assert "ambiguous match" in empty_map.locate(Cloud(transform_points(xyz, SENSOR_POSE))).reason


def test_locate_estimates_units_and_up_axis(synthetic_map):
    sensor_pose = SENSOR_POSE @ make_rigid_transform(TO_Z_UP["-y"])
    result = synthetic_map.locate(Cloud(generate_scan(sensor_pose) * 1000))
    assert_located(result, synthetic_map.submaps["3"][0] @ sensor_pose)
    assert (result.settings["units"], result.settings["up"], len(result.warnings)) == ("mm", "-y", 2)


def test_submap_decodes_in_its_own_axes(empty_map):
    sensor_pose = make_rigid_transform(TO_Z_UP["y"])
    empty_map.add_submap("tipped", sensor_pose, Cloud(generate_scan(sensor_pose)), LocateOptions(up="y"))
    assert_located(empty_map.locate(Cloud(generate_scan(SENSOR_POSE))), SENSOR_POSE)
    assert np.ptp(empty_map.decode_submap("tipped")[:, 1]) < 5


@pytest.mark.parametrize(("scale", "options"), [(1, {}), (0.07, {"camera_height": SENSOR_HEIGHT_M + 0.1})])
def test_locate_succeeds_with_sparse_visual_cloud(synthetic_map, scale, options):
    xyz = generate_scan(SENSOR_POSE)[::5]
    xyz = xyz[xyz[:, 0] > -8] + np.random.default_rng(0).normal(0, 0.03, (1, 3))
    result = synthetic_map.locate(Cloud(xyz * scale), LocateOptions(**options))
    assert result.settings["source"] == "visual"
    assert_located(result, synthetic_map.submaps["3"][0] @ SENSOR_POSE, 0.4)


def test_locate_returns_pose_of_last_clip_frame(empty_map):
    clip = camera.generate_clip(12)
    for seed in (0, 1):
        pose = make_rigid_transform(np.eye(3), np.array([15.0, 0, 1.7]))
        empty_map.add_submap(
            str(seed),
            make_rigid_transform(np.eye(3), np.array([0, 900.0 * seed, 0])) @ pose,
            Cloud(camera.generate_scene(seed) - pose[:3, 3]),
        )
    options = LocateOptions(intrinsics=clip.intrinsics, camera_height=clip.camera_height)
    assert_located(empty_map.locate(Cloud.from_images(clip.images), options), clip.poses[-1], 0.5)
    with pytest.raises(InvalidInput, match="intrinsics"):
        empty_map.locate(Cloud.from_images(clip.images))


@pytest.mark.parametrize("source", ["lidar", "visual"])
def test_degenerate_clouds_are_never_located(synthetic_map, empty_map, voloc_model, loaded_model, source):
    rng, options = np.random.default_rng(0), LocateOptions(source=source, descriptor="both")
    flat, line = rng.uniform(-20, 20, (5000, 3)) * (1, 1, 0) - (0, 0, 2), np.linspace((1, 1, 0), (1, 1, 30), 500)
    for xyz in (flat, line, np.ones((100, 3)), rng.uniform(-20, 20, (9000, 3)), generate_cloud(seed=3).xyz[:25]):
        assert not synthetic_map.locate(Cloud(xyz), options).located
        degenerate_map = InMemoryMap(voloc_model, loaded_model)
        degenerate_map.add_submap("odd", np.eye(4), Cloud(xyz))
        assert not degenerate_map.locate(generate_cloud(), options).located
    assert empty_map.locate(generate_cloud(), options).matches == []


def test_locate_drops_outliers(synthetic_map):
    xyz = np.concatenate(
        [generate_scan(SENSOR_POSE), [[np.nan, 0, 0], [0, np.inf, 0], [0, 0, 0], [1e300, 0, 0], [0, 0, 9e3]]]
    )
    result = synthetic_map.locate(Cloud(xyz))
    assert_located(result, synthetic_map.submaps["3"][0] @ SENSOR_POSE)
    assert "2 points more than 500 m" in result.warnings[0]


@pytest.mark.parametrize(
    ("xyz", "message"),
    [
        (np.zeros((0, 3)), "empty"),
        (np.zeros((50, 3)), "0 usable points"),
        (generate_cloud(0.1).xyz + np.array([620_000.0, 5_735_000, 0]), "sensor's own frame"),
    ],
)
def test_locate_rejects_unusable_cloud(synthetic_map, xyz, message):
    with pytest.raises(InvalidInput, match=message):
        synthetic_map.locate(Cloud(xyz))


@pytest.mark.parametrize("option", [{"near": "1"}, {"near": "nan,0"}, {"intrinsics": "0,1,2,3"}, {"poses": "1,2,3"}])
def test_invalid_option_error_names_the_option(option):
    with pytest.raises(InvalidInput, match=next(iter(option))):
        parse_options(LocateOptions, option)


def test_infer_is_rejected_without_a_map(loaded_model):
    with pytest.raises(InvalidInput, match="needs a map"):
        loaded_model.pipeline(generate_cloud(0.1), LocateOptions(), RequestContext())


def test_model_rejects_other_descriptor_digest(loaded_model):
    arguments = QueryArguments(generate_cloud(0.1), LocateOptions(), "other")
    with pytest.raises(Unavailable, match="being replaced"):
        loaded_model.call_method(DESCRIBE_QUERY, arguments, RequestContext())
