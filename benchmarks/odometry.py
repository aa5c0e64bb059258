"""LiDAR odometry's end-point drift and CPU time on one thread, beside KISS-ICP's and small_gicp's VGICP alone.

    uv venv --python 3.11 kiss && uv pip install --python kiss kiss-icp==1.3.0
    OPENBLAS_NUM_THREADS=1 python -m benchmarks.odometry DATA/drives --kiss-python kiss/bin/python

Each drive has KITTI's layout. It is scored in stretches of at least five scans, split at gaps of more than a second.
A restart counts as a step with no motion. If KISS-ICP exceeds its CPU limit, it is scored on the scans up to there.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import small_gicp

from benchmarks.common import print_report
from pointserve.cloud import Array
from pointserve.formats import read_file
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.odometry import LidarOdometry, warm_up_odometry
from pointserve.odometry.motion import convert_transform_to_twist, convert_twist_to_transform
from pointserve.runtime.malloc import configure_malloc
from pointserve_placerec.mapping.parsers import read_calibration

FRAME_RATE_HZ = 10
MIN_SCAN_COUNT = 5
MAX_STEP_ERROR_M = 0.5


class Stretch(NamedTuple):
    name: str
    paths: list[Path]
    timestamps: Array
    poses: Array  # of the LiDAR, in the first scan's frame


type Estimate = tuple[list[Array], list[float]]  # each scan's pose and CPU seconds


def iter_stretches(root: Path) -> Iterator[Stretch]:
    for drive in sorted(path.parent for path in root.rglob("poses.txt")):
        paths, rows = sorted(drive.glob("velodyne/*.bin")), np.loadtxt(drive / "poses.txt").reshape(-1, 3, 4)
        numbers = np.array([int(path.stem) for path in paths])
        lidar_to_camera = read_calibration(drive / "calib.txt").lidar_to_camera
        for indices in np.split(np.arange(len(paths)), np.flatnonzero(np.diff(numbers) > FRAME_RATE_HZ) + 1):
            if len(indices) >= MIN_SCAN_COUNT:
                poses = np.array([np.vstack([row, [0, 0, 0, 1]]) for row in rows[numbers[indices]]]) @ lidar_to_camera
                yield Stretch(
                    f"{drive.name} {numbers[indices[0]]}-{numbers[indices[-1]]}",
                    [paths[index] for index in indices],
                    numbers[indices] / FRAME_RATE_HZ,
                    invert_pose(poses[0]) @ poses,
                )


def run_pointserve(stretch: Stretch) -> Estimate:
    odometry, origin, poses, durations = LidarOdometry(), np.eye(4), [], []
    for path, timestamp in zip(stretch.paths, stretch.timestamps, strict=True):
        xyz, start = read_file(path).xyz, time.process_time()
        step = odometry.register_scan(xyz, timestamp)
        durations.append(time.process_time() - start)
        origin = poses[-1] if step.restarted else origin
        poses.append(origin @ step.pose)
    return poses, durations


def run_vgicp(stretch: Stretch) -> Estimate:
    """Align 0.5 m voxels to a 3 m and then a 1 m Gaussian voxel map, from a time-scaled prediction."""
    voxel_maps, velocity, poses, durations = [small_gicp.GaussianVoxelMap(size) for size in (3, 1)], np.zeros(6), [], []
    for path, time_step in zip(stretch.paths, np.diff(stretch.timestamps, prepend=0), strict=True):
        xyz, start, pose = read_file(path).xyz, time.process_time(), np.eye(4)
        xyz = xyz[:: max(round(len(xyz) / 30_000), 1)].astype(np.float64)
        ranges = np.linalg.norm(xyz, axis=1)
        cloud, _ = small_gicp.preprocess_points(xyz[(ranges > 3) & (ranges < 80)], 0.5, num_neighbors=10)
        if poses:
            pose = poses[-1] @ convert_twist_to_transform(velocity * time_step)
            for voxel_map in voxel_maps:
                pose = np.array(small_gicp.align(voxel_map, cloud, pose, 3.0).T_target_source)
            velocity = convert_transform_to_twist(invert_pose(poses[-1]) @ pose) / time_step
        for voxel_map in voxel_maps:
            voxel_map.insert(cloud, pose)
        durations.append(time.process_time() - start)
        poses.append(pose)
    return poses, durations


def run_kiss_icp(python: Path, stretch: Stretch) -> Estimate:
    command = [python, "-I", Path(__file__).with_name("kiss_icp_runner.py")]
    paths = json.dumps([str(path) for path in stretch.paths])
    output = json.loads(subprocess.run(command, input=paths, stdout=subprocess.PIPE, text=True, check=True).stdout)
    return list(np.array(output["poses"])), output["durations"]


def score_estimates(stretches: list[Stretch], estimates: list[Estimate]) -> dict[str, Any]:
    drifts, wrong_step_count = {}, 0
    for stretch, (poses, _) in zip(stretches, estimates, strict=True):
        expected = stretch.poses[: len(poses)]
        length_m = np.linalg.norm(np.diff(expected[:, :3, 3], axis=0), axis=1).sum()
        drifts[stretch.name] = round(float(100 * compute_pose_error(poses[-1], expected[-1])[0] / length_m), 2)
        steps, expected_steps = (np.linalg.inv(rows[:-1]) @ rows[1:] for rows in (np.array(poses), expected))
        wrong_step_count += int(np.sum(np.linalg.norm((steps - expected_steps)[:, :3, 3], axis=1) > MAX_STEP_ERROR_M))
    durations_ms = 1000 * np.concatenate([durations[1:] for _, durations in estimates])
    return {
        "median drift, %": round(float(np.median([*drifts.values()])), 2),
        f"steps over {MAX_STEP_ERROR_M} m wrong": wrong_step_count,
        "scans": sum(len(poses) for poses, _ in estimates),
        "median ms": round(float(np.median(durations_ms)), 1),
        "mean ms": round(float(np.mean(durations_ms)), 1),
        "drift, %": drifts,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drives", type=Path, help="a directory of drives")
    parser.add_argument("--kiss-python", type=Path, help="an interpreter that has kiss-icp")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_args()
    configure_malloc()
    warm_up_odometry()
    methods: dict[str, Callable[[Stretch], Estimate]] = {"pointserve": run_pointserve, "VGICP": run_vgicp}
    if arguments.kiss_python:
        methods["KISS-ICP"] = partial(run_kiss_icp, arguments.kiss_python)
    stretches = list(iter_stretches(arguments.drives))
    # The methods alternate, so that a change in the machine's load affects them alike.
    estimates = [{name: run_method(stretch) for name, run_method in methods.items()} for stretch in stretches]
    print_report(
        {name: score_estimates(stretches, [row[name] for row in estimates]) for name in methods}, arguments.json
    )


if __name__ == "__main__":
    main()
