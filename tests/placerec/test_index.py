import threading

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve_placerec.preprocessing.ground import align_to_ground
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.search import descriptor
from pointserve_placerec.search.correlative_matching import SearchWindow, match_keypoints
from pointserve_placerec.search.descriptor import DISC_INDICES, GRID_SIZE_M, ZERO_POINT
from pointserve_placerec.search.index import CANDIDATE_LIMITS, CandidateLimits, DescriptorIndex
from pointserve_placerec.synthetic import generate_cloud

OPTIONS = LocateOptions()


@pytest.fixture(scope="module")
def query(synthetic_map):
    transform = make_rigid_transform(make_yaw_rotation(4), np.array([3.0, 1, 0]))
    return synthetic_map.describe_query(Cloud(transform_points(generate_cloud(seed=2).xyz, transform))).arrays


@pytest.fixture(scope="module")
def distractors():
    clouds = [align_to_ground(generate_cloud(seed=seed).xyz[::4]).get_non_ground_points() for seed in range(100, 400)]
    return [descriptor.compute_descriptor(xyz, descriptor.estimate_wall_yaws(xyz)[0]).tobytes() for xyz in clouds]


def test_match_keypoints_equals_brute_force_search():
    rng = np.random.default_rng(0)
    grids, rows = rng.integers(0, 256, (90, len(DISC_INDICES) // 4), np.uint8), rng.permutation(90)[:70]
    grids[rows[0]] = 255  # the largest sum, which must not overflow
    keypoints, yaws = rng.uniform(-19, 19, (192, 2)), np.array([0.3, 2.0])
    cells = np.full((len(rows), GRID_SIZE_M, GRID_SIZE_M), ZERO_POINT)
    cells.reshape(len(rows), -1)[:, DISC_INDICES] = (grids[rows, :, None] >> np.arange(0, 8, 2) & 3).reshape(
        len(rows), -1
    )
    cells, expected = np.pad(cells, ((0, 0), (9, 9), (9, 9)), constant_values=ZERO_POINT), {}
    for yaw in yaws:
        x, y = (keypoints @ make_yaw_rotation(yaw)[:2, :2].T + GRID_SIZE_M / 2).astype(int).T + 9
        expected |= {
            (yaw, a, b): (cells[:, x + a, y + b] - ZERO_POINT).sum(1) for a in range(-6, 7, 2) for b in range(-3, 4)
        }
    scores, poses = match_keypoints(grids, rows, keypoints, yaws, SearchWindow(6, 3, 2))
    assert scores.tolist() == np.max(list(expected.values()), axis=0).tolist()
    assert [expected[tuple(pose)][i] for i, pose in enumerate(poses)] == scores.tolist()


def test_find_candidates_recovers_submap_with_poor_vector_rank(synthetic_map, query, distractors, monkeypatch):
    monkeypatch.setitem(CANDIDATE_LIMITS, "lidar", CandidateLimits(1000, 100, 32, 8))
    index = DescriptorIndex()
    for i, distractor in enumerate(distractors):
        index.put_submap(f"distractor {i}", np.eye(4), distractor)
    pose, _, expected_descriptor = synthetic_map.submaps["2"]
    index.put_submap("expected", pose, expected_descriptor)
    best = index.find_candidates(dict(query, vectors=-query["vectors"]), OPTIONS)[0]
    assert best.id == "expected" and np.array_equal(best.pose, pose) and len(index) == 301


def test_index_replaces_and_deletes_submaps(synthetic_map, query, distractors):
    index, (pose, _, expected_descriptor) = DescriptorIndex(), synthetic_map.submaps["2"]
    for submap_id, content in (("a", expected_descriptor), ("b", distractors[0]), ("b", expected_descriptor)):
        index.put_submap(submap_id, pose, content)
    for submap_id in ("a", "a", "unknown"):
        index.delete_submap(submap_id)
    assert [candidate.id for candidate in index.find_candidates(query, OPTIONS)] == ["b"]
    index.put_submap("c", pose, distractors[1])
    assert [candidate.id for candidate in index.find_candidates(query, OPTIONS)] == ["b", "c"]
    for damaged in (expected_descriptor[:-1], expected_descriptor[:-4] + b"\xff" * 4):
        with pytest.raises(InvalidInput, match="reindex"):
            index.put_submap("d", pose, damaged)
    assert len(index) == 2


def test_find_candidates_is_correct_during_concurrent_writes(synthetic_map, query, distractors):
    index, (pose, _, expected_descriptor) = DescriptorIndex(), synthetic_map.submaps["2"]
    index.put_submap("expected", pose, expected_descriptor)

    def write_submaps():
        for i in range(6000):
            index.put_submap(
                str(i), make_rigid_transform(np.eye(3), np.array([i, 0, 0])), distractors[i % len(distractors)]
            )
            index.delete_submap(str(i - 1000))

    writer = threading.Thread(target=write_submaps)
    writer.start()
    results = [index.find_candidates(query, OPTIONS) for _ in range(8)]
    writer.join()
    for best, *rest in results:
        assert best.id == "expected" and all(candidate.pose[0, 3] == int(candidate.id) for candidate in rest)
