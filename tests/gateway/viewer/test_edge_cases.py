"""Edge-case inputs that commonly cause wrong results or crashes in point-cloud software.

Each is generated, and sent to a real server with the bundled models.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pointserve.errors import InvalidInput
from pointserve.formats import read_cloud
from pointserve.synthetic.room import generate_cloud as generate_room
from pointserve_partseg.synthetic import generate_cloud as generate_chair
from tests.gateway.viewer.conftest import encode_npy
from tests.support.servers import wait_until

UTM_OFFSET_M = np.array([500_000, 5_000_000, 0])


@pytest.fixture(scope="module")
def room():
    return generate_room(0.5)


@pytest.fixture(scope="module")
def chair():
    return generate_chair(0.2).xyz


@pytest.fixture(scope="module")
def post_instances(all_tasks_server):
    def post_cloud(xyz, rgb=None, **options):
        body = encode_npy(xyz if rgb is None else np.column_stack([xyz, rgb]))
        return all_tasks_server.http.post("/v1/instances", content=body, params=options).json()

    return post_cloud


def compute_agreement(first, second):
    return np.mean(np.equal(first, second))


def test_segment_handles_rescaled_or_missing_intensity(client, scan):
    baseline = client.segment(scan).labels
    for scale in (255, 65535):
        result = client.segment(scan * np.float32([1, 1, 1, scale]))
        assert result.settings["intensity_scale"] == scale and compute_agreement(result.labels, baseline) > 0.999
    assert "intensity is missing" in client.segment(scan[:, :3]).warnings[0]


def test_segment_leaves_non_finite_points_unlabelled(client, scan):
    result = client.segment(np.vstack([np.float32([[np.nan] * 4, [1, np.inf, 1, 1]]), scan]))
    assert result.labels.tolist() == [-1, -1, *client.segment(scan).labels] and result.counts["invalid"] == 2


def test_origin_points_are_invalid_only_in_scans(client, scan, chair):
    result = client.segment(np.vstack([scan, np.zeros_like(scan)]))
    assert result.labels.tolist() == [*client.segment(scan).labels, *[-1] * len(scan)]
    assert client.parts(chair - chair[0], category="chair").labels[0] >= 0


def test_segment_estimates_sensor_height(client, scan):
    shifted_scan, baseline = scan + np.float32([0, 0, 1.73, 0]), client.segment(scan).labels
    result = client.segment(shifted_scan)
    assert "sensor height" in result.warnings[0] and compute_agreement(result.labels, baseline) > 0.88
    assert compute_agreement(client.segment(shifted_scan, sensor_height=0).labels, baseline) > 0.999


def test_instances_detects_y_up(post_instances, room):
    baseline, y_up_xyz = post_instances(room.xyz, room.rgb), room.xyz[:, [0, 2, 1]] * (1, 1, -1)
    result = post_instances(y_up_xyz, room.rgb)
    assert "up axis was estimated as y" in result["warnings"][0]
    assert compute_agreement(result["labels"], baseline["labels"]) > 0.99
    assert post_instances(y_up_xyz, room.rgb, up="y")["instance_ids"] == result["instance_ids"]


def test_non_metre_units_are_detected_or_rejected(client, post_instances, room, scan):
    result = post_instances(room.xyz * 1000.0, room.rgb)
    assert result["settings"]["units"] == "mm"
    assert compute_agreement(result["labels"], post_instances(room.xyz, room.rgb)["labels"]) > 0.99
    assert "pass `units`" in post_instances(room.xyz * 0.001)["detail"]
    with pytest.raises(InvalidInput, match="millimetres"):
        client.segment(scan[:, :3] * 1000)


def test_utm_offset_preserves_labels_and_coordinates(all_tasks_server, client, post_instances, room, scan):
    assert (
        compute_agreement(
            post_instances(room.xyz + UTM_OFFSET_M, room.rgb)["labels"], post_instances(room.xyz, room.rgb)["labels"]
        )
        > 0.99
    )
    points = scan + np.append(UTM_OFFSET_M, 0)
    output_cloud = read_cloud(all_tasks_server.http.post("/v1/segment?output=ply", content=encode_npy(points)).content)
    assert np.array_equal(output_cloud.xyz, points[:, :3])
    assert compute_agreement(output_cloud.fields["label"], client.segment(scan).labels) > 0.99


def test_segment_rejects_or_counts_out_of_range_points(client, scan):
    far_points = scan[:100] + np.float32([500, 0, 0, 0])
    with pytest.raises(InvalidInput, match=r"the model's bounds are x -64 to 64.* spans x 4"):
        client.segment(far_points)
    result = client.segment(np.vstack([far_points[:10], scan]))
    assert (result.labels[:10] == -1).all()
    assert result.counts["out_of_range"] == client.segment(scan).counts["out_of_range"] + 10


def test_tasks_reject_empty_cloud(client, scan):
    for task in (client.segment, client.instances, client.classify, client.parts):
        with pytest.raises(InvalidInput, match="empty"):
            task(scan[:0])
    assert [result.error is None for result in client.stream([scan, scan[:0], scan])] == [True, False, True]


@pytest.mark.parametrize("indices", [[0], range(5), range(31), [7] * 1000])
def test_tasks_handle_fewer_points_than_neighbours(client, scan, chair, indices):
    assert len(client.segment(scan[list(indices)]).labels) == len(indices)
    assert len(client.instances(chair[list(indices)], units="m", up="z").labels) == len(indices)
    with pytest.raises(InvalidInput, match="the minimum is"):
        client.parts(chair[list(indices)])


def test_instances_returns_none_for_empty_floor(post_instances):
    floor = np.random.default_rng(0).uniform(0, (3, 3, 0.005), (10_000, 3))
    response = post_instances(floor)
    assert response["instances"] == [] and len(response["labels"]) == len(floor) and min(response["labels"]) >= 0


def test_labels_are_deterministic_and_order_invariant(client, scan, room, chair):
    for task, points in ((client.segment, scan), (client.instances, room.xyz), (client.parts, chair)):
        labels, permutation = task(points).labels, np.random.default_rng(0).permutation(len(points))
        assert np.array_equal(task(points).labels, labels)
        assert compute_agreement(task(points[permutation]).labels, labels[permutation]) > 0.999


def test_grpc_carries_messages_over_four_mebibytes(all_tasks_server, client, scan):
    points = np.tile(scan, (30, 1))
    result = client.segment(points, confidence=True)
    assert min(points.nbytes, result.labels.nbytes + result.confidence.nbytes) > 4 << 20
    assert all_tasks_server.post(points).json()["labels"] == result.labels.tolist()


def test_batched_results_match_unbatched(client, chair):
    clouds = [chair[np.random.default_rng(0).permutation(len(chair))[:count]] for count in (1000, 1001)]
    expected_entries = [client.classify(cloud, up="z").top[0] for cloud in clouds]

    def classify_concurrently():
        results = list(pool.map(lambda cloud: client.classify(cloud, up="z"), clouds * 8))
        return max(result.batch for result in results) > 1 and results

    with ThreadPoolExecutor(16) as pool:
        batched_results = wait_until(classify_concurrently)
    for result, expected in zip(batched_results, expected_entries * 8, strict=True):
        assert result.top[0] == pytest.approx(expected, abs=1e-3)


def test_segment_detects_headerless_column_count(all_tasks_server, client, scan):
    rows = np.column_stack([scan[:8000], np.arange(8000) % 32]).astype(np.float32)  # the byte count also fits 4 columns
    expected = client.segment(scan[:8000]).labels.tolist()
    for query in ({"filename": "a.pcd.bin"}, {"columns": 5}, {"filename": "a.bin"}):
        response = all_tasks_server.http.post("/v1/segment", content=rows.tobytes(), params=query).json()
        assert response["labels"] == expected
    assert "5" in response["warnings"][0]


def test_distant_outlier_does_not_change_labels(client, scan, room):
    for task, points in ((client.segment, scan[:, :3]), (client.instances, room.xyz)):
        assert task(np.vstack([np.float32([1e6, 0, 0]), points])).labels.tolist() == [-1, *task(points).labels]


def test_parts_labels_large_object(client):
    labels = client.parts(generate_chair(4.0).xyz, category="chair").labels
    assert len(labels) > 60_000 and labels.min() >= 0


def test_instances_handles_rescaled_or_missing_colour(post_instances, room):
    baseline = post_instances(room.xyz, room.rgb)["labels"]
    for rgb in (room.rgb / 255, room.rgb * 257.0):
        assert post_instances(room.xyz, rgb)["labels"] == baseline
    colourless = post_instances(room.xyz)
    assert len(set(colourless["labels"])) > 2 and compute_agreement(colourless["labels"], baseline) > 0.6


def test_parts_labels_partial_object(client, chair):
    visible_mask = chair[:, 0] < np.median(chair[:, 0])
    full_result, half_result = (
        client.parts(xyz, category="chair", up="z", confidence=True) for xyz in (chair, chair[visible_mask])
    )
    agreement_mask = half_result.labels == full_result.labels[visible_mask]
    assert agreement_mask.mean() > 0.5 and 0 < half_result.confidence.min() <= half_result.confidence.max() <= 1


def test_segment_needs_no_options(all_tasks_server, scan):
    response = all_tasks_server.http.post("/v1/segment", content=scan.tobytes()).json()
    assert {"road", "car", "building", "vegetation"} <= {response["classes"][label] for label in response["labels"]}


def test_segment_warns_of_single_class_output(client):
    blob = np.random.default_rng(0).normal((6, 0, 1), 0.6, (5000, 3))
    assert "nearly every point" in client.segment(blob, model="2dpass-starter").warnings[-1]
