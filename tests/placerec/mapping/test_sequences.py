import numpy as np
import pytest
from scipy.spatial import cKDTree

from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.geometry.poses import invert_pose, parse_pose
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve.training.config import TrainingConfig
from pointserve_placerec.mapping.sequences import open_sequence
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.synthetic import generate_cloud
from pointserve_placerec.task import LOCATE, get_descriptor_digest

ORIGIN = make_rigid_transform(np.eye(3), np.array([620_000.0, 5_735_000, 90]))

# Recorded in docs/performance.md. The KITTI tolerances are wide because the test uses a subset of those queries.
RECORDED_LOCATED_RATES, LOCATED_RATE_TOLERANCE = {"scans": 45 / 45, "clips": 26 / 33}, 0.18
RECORDED_RECALLS, RECALL_TOLERANCE = {"spectrum": 41 / 45, "learnt": 29 / 45, "both": 39 / 45}, 0.24
RECORDED_OXFORD_RECALLED_COUNT, OXFORD_TOLERANCE = 31, 3


@pytest.fixture
def sequence_directory(tmp_path):
    """Twelve scans of one synthetic scene, 2 m apart."""
    directory = tmp_path / "drive"
    poses = [make_rigid_transform(make_yaw_rotation(0.1 * i), np.array([2.0 * i - 11, 0, 0])) for i in range(12)]
    directory.mkdir()
    for i, pose in enumerate(poses):
        np.save(directory / f"{i}.npy", transform_points(generate_cloud(0.3).xyz[i % 2 :: 2], invert_pose(pose)))
    np.savetxt(directory / "poses.txt", [(ORIGIN @ pose)[:3].ravel() for pose in poses])
    return directory


def test_submap_points_are_in_submap_frame(sequence_directory):
    specs = list(open_sequence(sequence_directory).iter_submaps())
    assert [(spec.id, len(spec.scans)) for spec in specs] == [("drive-0", 5), ("drive-5", 9), ("drive-10", 6)]
    for spec in specs:
        xyz = transform_points(spec.read_points(), invert_pose(ORIGIN) @ spec.pose)
        assert cKDTree(generate_cloud(0.3).xyz).query(xyz)[0].max() < 0.1


@pytest.mark.parametrize(
    "text", ["1 0 0 0 0 1 0 0 0 0 1 0\n" * 3, "1 2 3\n" * 12, "a b\n", "2 0 0 0 0 2 0 0 0 0 2 0\n" * 12]
)
def test_open_sequence_rejects_invalid_poses(sequence_directory, text):
    (sequence_directory / "poses.txt").write_text(text)
    with pytest.raises(InvalidInput, match="poses"):
        open_sequence(sequence_directory)


def test_parse_pose_reads_tum_format():
    assert np.allclose(
        parse_pose([9.5, 1, 2, 3, 0, 0, np.sin(0.4), np.cos(0.4)]),
        make_rigid_transform(make_yaw_rotation(0.8), np.arange(1, 4)),
    )


def test_train_writes_servable_model(sequence_directory, voloc_model, tmp_path):
    from pointserve_placerec.training import train_model

    model = train_model(
        TrainingConfig(
            sequence_directory,
            tmp_path / "trained",
            5,
            steps=10,
            start_from=voloc_model,
            settings={"places": "3", "rate": "1e-5"},
        )
    )
    changed = {
        name.split(".")[0]
        for name, values in model.load_weights().items()
        if (values != voloc_model.load_weights()[name]).any()
    }
    assert changed == {"compressor", "aggregator"}
    assert get_descriptor_digest(model.card) != get_descriptor_digest(voloc_model.card)
    in_memory_map = InMemoryMap(model, LOCATE.load_model(model, EngineConfig()))
    in_memory_map.add_submap("here", np.eye(4), generate_cloud())
    assert in_memory_map.locate(generate_cloud(), LocateOptions(descriptor="both")).located
    with pytest.raises(InvalidInput, match="--from"):
        train_model(TrainingConfig(sequence_directory, tmp_path / "untrained", 1, settings={"compressor": "0"}))


def test_locate_accuracy_on_kitti_scans_and_clips(loaded_model, voloc_model, unpacked_set, monkeypatch):
    monkeypatch.setattr("pointserve_placerec.evaluation.split.CLIP_STRIDE", 30)
    scores = LOCATE.evaluate_model(
        loaded_model, voloc_model, unpacked_set("drives"), "kitti00,kitti04", LocateOptions()
    )
    for query_type, recorded_rate in RECORDED_LOCATED_RATES.items():
        counts = scores[query_type]
        assert counts["located"] >= (recorded_rate - LOCATED_RATE_TOLERANCE) * counts["queries"]
        assert counts["within_2_m"] == counts["queries"] > 5
        assert counts["located_in_95_ellipsoid"] >= 0.85 * counts["located"]
        assert counts["located_wrongly"] == counts["false_acceptances"] == 0 < counts["absent_queries"]
    for descriptor, recorded_recall in RECORDED_RECALLS.items():  # chance is about 0.2
        recall = scores["scans"][f"{descriptor}_recall_at_1"] / scores["scans"]["queries"]
        assert recall > recorded_recall - RECALL_TOLERANCE


def test_locate_accuracy_across_oxford_seasons(loaded_model, voloc_model, unpacked_set):
    counts = LOCATE.evaluate_model(loaded_model, voloc_model, unpacked_set("oxford"), None, LocateOptions())["scans"]
    assert counts["recall_at_1"] >= RECORDED_OXFORD_RECALLED_COUNT - OXFORD_TOLERANCE and counts["queries"] == 38
    assert counts["located_wrongly"] == counts["false_acceptances"] == 0
