import json
import shlex
import shutil
import subprocess

import laspy
import numpy as np
import pytest

from pointserve.formats.readers import las_stream
from pointserve_cli.batch.storage import RangeReader
from pointserve_cli.survey import groups
from tests.support.servers import CLI_COMMAND, make_clean_environment, wait_until
from tests.support.surveys import ORIGIN, generate_map, read_tree, write_las

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--mount"]


@pytest.mark.parametrize(("suffix", "point_format"), [("las", 1), ("laz", 7)])
def test_one_tile_equals_in_memory_output(run_command, tmp_path, monkeypatch, suffix, point_format):
    points = generate_map()[:6000]
    withheld = np.arange(len(points)) < 1200  # includes a whole batch
    write_las(
        tmp_path / f"in.{suffix}", points, point_format=point_format, withheld=withheld, classification=withheld * 9
    )
    flags = "--model", "2dpass-starter", "--confidence"
    run_command("segment", f"in.{suffix}", "-o", f"memory.{suffix}", *flags)
    monkeypatch.setattr(groups, "MAX_POINTS", 100)
    monkeypatch.setattr(las_stream, "BATCH_BYTES", 20_000)
    output = run_command("segment", f"in.{suffix}", "-o", f"streamed.{suffix}", *flags, "--json")
    assert (tmp_path / f"streamed.{suffix}").read_bytes() == (tmp_path / f"memory.{suffix}").read_bytes()
    assert json.loads(output.stdout)["counts"]["invalid"] == 1200 and "1,200 points as withheld" in output.stderr


def test_tiles_cross_file_borders(segment_survey, run_command, tmp_path, merged_file, strip_masks, request_sizes):
    segment_survey(merged_file, "-o", "merged-out.laz")
    merged_sizes, merged = request_sizes.copy(), laspy.read(tmp_path / "merged-out.laz")
    assert len(merged_sizes) > 3 and max(merged_sizes) <= 10_000
    assert np.array_equal(merged.gps_time, np.arange(len(merged))) and np.mean(merged.label >= 0) > 0.95

    request_sizes.clear()
    assert "wrote 3 of 3" in segment_survey("strips", "-o", "out").stdout
    assert sorted(request_sizes) == sorted(merged_sizes)  # a tile on a border runs once
    for name, mask in strip_masks.items():
        assert np.array_equal(laspy.read(tmp_path / "out" / name).label, merged.label[mask])
    segment_survey("strips", "-o", "arrays", "--format", "npy", "--shard", "1/3")
    assert np.array_equal(np.load(tmp_path / "arrays/strip1.npy"), merged.label[strip_masks["strip1.laz"]])


def test_remote_shards_equal_one_local_run(segment_survey, tmp_path, strip_masks, server):
    segment_survey("strips", "-o", "expected")
    expected = read_tree(tmp_path / "expected")
    for number in range(2):
        segment_survey("strips", "-o", f"shard{number}", "--shard", f"{number}/2", "--server", server.address)
    first, second = read_tree(tmp_path / "shard0"), read_tree(tmp_path / "shard1")
    assert first and second and first.keys().isdisjoint(second) and first | second == expected


def test_airborne_survey_is_equal_on_a_server_and_close_to_one_request(run_command, tmp_path, data, server):
    tile = laspy.read(data / "aerial/train/fr-0382-6565-sparse_00.laz")
    tile.points = tile.points[(tile.x - tile.header.x_min < 400) & (tile.y - tile.header.y_min < 400)]
    tile.write(tmp_path / "in.las")
    run_command("segment", "in.las", "-o", "whole.las")
    flags = "--tile-points", len(tile.points) * 3 // 4
    assert "by aerial-starter" in run_command("segment", "in.las", "-o", "local.las", *flags).stdout
    run_command("segment", "in.las", "-o", "remote.las", *flags, "--server", server.address)
    assert (tmp_path / "remote.las").read_bytes() == (tmp_path / "local.las").read_bytes()
    whole, tiled = (np.asarray(laspy.read(tmp_path / name).classification) for name in ("whole.las", "local.las"))
    assert np.mean(whole != tiled) < 0.015


def test_shards_of_one_file_equal_one_run(segment_survey, tmp_path, merged_file, request_sizes):
    segment_survey(merged_file, "-o", "expected/out.laz")
    request_count = len(request_sizes)
    for number in (2, 0):
        output = segment_survey(merged_file, "-o", "shared/out.laz", "--shard", f"{number}/3")
        assert "the last one to finish" in output.stdout and not (tmp_path / "shared/out.laz").exists()
    assert "wrote" in segment_survey(merged_file, "-o", "shared/out.laz", "--shard", "1/3").stdout
    assert "nothing left" in segment_survey(merged_file, "-o", "shared/out.laz", "--shard", "0/3").stdout
    assert read_tree(tmp_path / "shared") == read_tree(tmp_path / "expected")
    assert len(request_sizes) == 2 * request_count


def test_killed_run_resumes_from_its_tiles(segment_survey, tmp_path, merged_file, request_sizes, server, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    arguments = [merged_file, "--tile-points", "3000", "--model", "2dpass-starter", "-o", "out/a.laz"]
    command = [*CLI_COMMAND, "segment", *arguments, "--server", server.address, "--concurrency", "1"]
    with subprocess.Popen(command, env=make_clean_environment()) as process:
        wait_until(lambda: [*cache.glob("pointserve/tiles/*/[!.]*")])
        process.kill()
    checkpoint_count = len([*cache.glob("pointserve/tiles/*/[!.]*")])
    assert not [*tmp_path.glob("out/*")]

    segment_survey(*arguments)
    resumed_count = len(request_sizes)
    assert not [*cache.glob("pointserve/tiles/*"), *cache.glob("pointserve/scratch/*/")]
    segment_survey(*arguments, "-o", "expected.laz")
    assert len(request_sizes) - resumed_count == resumed_count + checkpoint_count
    assert (tmp_path / "out/a.laz").read_bytes() == (tmp_path / "expected.laz").read_bytes()


def test_changes_invalidate_outputs_and_checkpoints(segment_survey, tmp_path, strip_masks, request_sizes):
    def get_statuses(*flags):
        report = json.loads(segment_survey("strips", "-o", "out", "--json", "--shard", "0/3", *flags).stdout)
        return [file["status"] for file in report["files"]]

    assert [get_statuses(), get_statuses()] == [["done"], ["skipped"]]
    write_las(tmp_path / "strips/strip1.laz", generate_map()[strip_masks["strip1.laz"]][:-1])  # a neighbour
    assert [get_statuses(), get_statuses("--intensity-scale", 0)] == [["done"], ["done"]]

    # Shards that read different inputs do not complete each other's output.
    for number in range(2):
        write_las(tmp_path / "a.laz", generate_map()[:4000] + np.array([0, 0, number, 0]))
        segment_survey("a.laz", "-o", "b.laz", "--tile-points", 3000, "--shard", f"{number}/2")
    assert not (tmp_path / "b.laz").exists()


def test_dense_tile_is_split_and_downsampled(segment_survey, tmp_path, request_sizes):
    rng, points = np.random.default_rng(0), generate_map()[:3000]
    copies = np.repeat(points[np.abs(points[:, 0] - ORIGIN[0] - 25) < 3], 60, axis=0)
    copies[:, :3] += rng.uniform(-0.003, 0.003, (len(copies), 3))
    outlier = [[*ORIGIN[:2] + 900, 0, 0]]
    write_las(tmp_path / "dense.las", np.concatenate([points, copies, outlier]))
    segment_survey("dense.las", "-o", "out.las", "--tile-points", 3000)
    labels = laspy.read(tmp_path / "out.las").label
    assert len(copies) > 3000 >= max(request_sizes) and labels[-1] == -1
    copy_labels = np.reshape(labels[3000:-1], (-1, 60))
    assert np.mean(copy_labels >= 0) > 0.95 and np.mean(copy_labels == copy_labels[:, :1]) > 0.9


def test_damaged_file_fails_alone(segment_survey, tmp_path, strip_masks):
    path = tmp_path / "strips/strip1.laz"
    path.write_bytes(path.read_bytes()[:-2000])
    output = segment_survey("strips", "-o", "out", ok=False)
    assert "strip1.laz: the LAS file is truncated" in output.stderr and "1 of 3 files failed" in output.stderr
    assert sorted(read_tree(tmp_path / "out")) == ["strip0.laz", "strip2.laz"]


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (("-o", "a.ply"), "choose las or laz"),
        (("-o", "a.laz", "--instances"), "only in tiles, but `instances`"),
        (("-o", "a.laz", "--shard", "2/2"), "from 0 to N - 1"),
        (("-o", "."), "is an input"),
        (("-o", "gs://bucket/a.laz"), "only s3://"),
    ],
)
def test_unsupported_request_names_cause(segment_survey, merged_file, monkeypatch, flags, expected_error):
    monkeypatch.setattr(groups, "MAX_POINTS", 100)
    assert expected_error in segment_survey(merged_file, *flags, ok=False).stderr


def test_full_disk_names_remedy_and_leaves_no_output(tmp_path, server):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("needs permission to create a mount namespace")
    write_las(tmp_path / "in.laz", generate_map()[:4000])
    flags = "--server", server.address, "--model", "2dpass-starter", "--tile-points", "3000"
    command = shlex.join([*CLI_COMMAND, "segment", "in.laz", *flags])
    script = f"""
        mkdir disk && mount -t tmpfs -o size=16k small disk || exit
        {command} -o disk/out.laz 2> output.log; ls -A disk
        XDG_CACHE_HOME=$PWD/disk {command} -o out.laz 2> scratch.log
    """
    process = subprocess.run(
        [*UNSHARE_COMMAND, "sh", "-c", script], cwd=tmp_path, env=make_clean_environment(), capture_output=True
    )
    assert (process.stdout, process.returncode) == (b"", 1) and not (tmp_path / "out.laz").exists()
    assert "disk/out.laz: No space left on device; free some space, and" in (tmp_path / "output.log").read_text()
    assert "No space left on device; free some space or set XDG_CACHE_HOME" in (tmp_path / "scratch.log").read_text()


def test_copc_batches_equal_whole_file(data, monkeypatch):
    monkeypatch.setattr(las_stream, "BATCH_BYTES", 5000)
    path = data / "formats/laz14.copc.laz"
    batches = list(las_stream.LasStream(RangeReader(path)).iter_records())
    assert len(batches) > 1 and np.concatenate(batches).tobytes() == laspy.read(path).points.array.tobytes()
