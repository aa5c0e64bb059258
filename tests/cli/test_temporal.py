"""`--temporal` and animations, on directories and bags."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pointserve.geometry.transforms import make_rigid_transform
from pointserve_cli.batch.stream_runner import StreamRunner
from pointserve_segmentation.synthetic import generate_street_scan
from tests.formats.recordings import write_bag
from tests.formats.test_sequences import make_cloud, make_tf

pytest_plugins = ["tests.support.map_fixtures"]

POSITIONS_M, TIMES_S = (0, 0.5, 1.5), (0, 0.05, 0.15)
STEMS = ("scan_9", "scan_10", "scan_11")
ORIGIN_M = 100  # of the declared poses, along x


@pytest.fixture(scope="module")
def scans():
    return [scan[: len(scan) // 2 * 2] for scan in (generate_street_scan(0.2, x) for x in POSITIONS_M)]


@pytest.fixture
def drive(tmp_path, scans):
    (tmp_path / "drive").mkdir()
    for stem, scan in zip(STEMS, scans, strict=True):
        scan.tofile(tmp_path / f"drive/{stem}.bin")
    (tmp_path / "drive/times.txt").write_text("\n".join(map(str, TIMES_S)))
    return Path("drive")


@pytest.fixture
def bag(tmp_path, scans):
    poses = [make_rigid_transform(np.eye(3), np.array([ORIGIN_M + x, 0, 0])) for x in POSITIONS_M]
    topics = {
        "/points": [make_cloud(time_s, scan) for time_s, scan in zip(TIMES_S, scans, strict=True)],
        "/tf": [make_tf(time_s, "odom", "lidar", pose) for time_s, pose in zip(TIMES_S, poses, strict=True)],
    }
    return write_bag(tmp_path / "mcap", topics, lambda store, build: build(store))


@pytest.fixture
def segment_temporally(run_command):
    def run_segment(source, *flags, output="out", ok=True):
        arguments = source, "--temporal", "-o", output, "--format", "npy", "--json", *flags
        return json.loads(run_command("segment", *arguments, ok=ok).stdout)

    return run_segment


def get_positions(report):
    return [file["pose"][0][3] for file in report["files"]]


def test_bag_gives_same_result_in_process_and_on_server(segment_temporally, bag, server):
    for report in (
        segment_temporally(bag, "--instances"),
        segment_temporally(bag, "--instances", "--server", server.address, output="remote"),
    ):
        assert get_positions(report) == pytest.approx([ORIGIN_M + x for x in POSITIONS_M], abs=1e-3)
        first_ids, *_, last_ids = ({instance["id"] for instance in file["instances"]} for file in report["files"])
        assert len(first_ids & last_ids) > len(last_ids) / 2
    local, remote = np.load("out/000002.npy"), np.load("remote/000002.npy")
    assert np.array_equal(local["labels"], remote["labels"]) and np.array_equal(local["moving"], remote["moving"])


def test_directory_uses_declared_poses_unless_ignored(segment_temporally, drive):
    (drive / "poses.txt").write_text("".join(f"1 0 0 {ORIGIN_M + x} 0 1 0 0 0 0 1 0\n" for x in POSITIONS_M))
    declared, estimated = segment_temporally(drive), segment_temporally(drive, "--ignore-poses")
    assert [file["output"] for file in declared["files"]] == [f"out/{stem}.npy" for stem in STEMS]
    assert get_positions(declared) == pytest.approx([ORIGIN_M + x for x in POSITIONS_M], abs=1e-3)
    assert get_positions(estimated) == pytest.approx(POSITIONS_M, abs=0.1)


def test_recording_is_skipped_only_if_one_run_wrote_every_output(segment_temporally, run_command, drive, monkeypatch):
    assert segment_temporally(drive)["done"] == 3 == segment_temporally(drive)["skipped"]
    (drive / "times.txt").write_text("0\n0.1\n0.3")
    assert segment_temporally(drive)["done"] == 3

    def write_first_frame_only(self, outputs, index, *arguments):
        if index:
            raise SystemExit(130)
        return write_frame(self, outputs, index, *arguments)

    Path("out/scan_9.npy").unlink()
    with monkeypatch.context() as patch:
        write_frame = StreamRunner._write_frame
        patch.setattr(StreamRunner, "_write_frame", write_first_frame_only)
        assert segment_temporally(drive, ok=False)["done"] == 1
    assert segment_temporally(drive)["done"] == 3


@pytest.mark.parametrize("is_remote", [False, True], ids=["in process", "server"])
def test_invalid_frame_fails_alone(segment_temporally, drive, server, is_remote):
    (drive / "scan_10.bin").write_bytes(b"")
    report = segment_temporally(drive, *["--server", server.address] * is_remote, ok=False)
    assert [file["status"] for file in report["files"]] == ["done", "failed", "done"]
    assert "empty" in report["files"][1]["error"]


def test_temporal_needs_a_sequence(run_command, drive):
    for arguments in (["segment", drive / "scan_9.bin"], ["locate", "town", drive / "scan_9.bin", "--data", "data"]):
        assert "--temporal needs" in run_command(*arguments, "--temporal", ok=False).stderr


def test_animation_has_a_frame_per_scan_at_recorded_times(run_command, drive):
    run_command("instances", drive, "--temporal", "-o", "drive.gif")
    with Image.open("drive.gif") as animation:
        frames = [(animation.seek(i), animation.info["duration"], animation.convert("RGB")) for i in range(3)]
        assert animation.n_frames == 3
    assert [duration_ms for _, duration_ms, _ in frames] == [50, 100, 100]
    assert len({image.tobytes() for *_, image in frames}) == 3 and len(frames[0][2].getcolors()) > 10


def test_replay_sends_temporal_streams(run_command, bag, server):
    flags = "--server", server.address, "--temporal", "--instances", "--every-frame", "--seconds", 0.1, "--rate", 50
    assert "5 answered" in run_command("replay", bag, *flags).stdout


@pytest.mark.parametrize("is_remote", [False, True], ids=["in process", "server"])
def test_locate_tracks_pose_through_recording(run_command, drive, bag, embedded_map_server, is_remote):
    target = ("--server", embedded_map_server.address, "--api-key", "writer") if is_remote else ("--data", "data")
    (drive / "poses.txt").write_text("".join(f"1 0 0 {x} 0 1 0 0 0 0 1 0\n" for x in POSITIONS_M))
    run_command("map", "build", "tracked", drive, *target)
    lines = run_command("locate", "tracked", bag, "--temporal", "--json", *target).stdout.splitlines()
    run_command("map", "delete", "tracked", *target)
    results = list(map(json.loads, lines))
    assert [(result["cloud"], result["tracking_state"]) for result in results] == [
        (0, "global"),
        (1, "tracked"),
        (2, "tracked"),
    ]
    assert [result["matches"][0]["pose"][0][3] for result in results] == pytest.approx(POSITIONS_M, abs=0.15)
