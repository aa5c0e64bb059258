"""Runs KISS-ICP with its defaults, on one thread, in an interpreter that has no pointserve.

Reads a JSON list of KITTI scan paths from standard input, and prints their poses and CPU seconds as JSON.
"""

import json
import sys
import time

import numpy as np
from kiss_icp.config import load_config
from kiss_icp.kiss_icp import KissICP

MAX_CPU_SECONDS = 6.0  # once it has diverged, one scan takes seconds


def main() -> None:
    config = load_config(None)
    config.data.deskew, config.registration.max_num_threads = False, 1  # KITTI's scans are deskewed already
    odometry, poses, durations = KissICP(config), [], []
    for path in json.load(sys.stdin):
        xyz = np.fromfile(path, np.float32).reshape(-1, 4)[:, :3].astype(np.float64)
        start = time.process_time()
        odometry.register_frame(xyz, np.array([]))
        durations.append(time.process_time() - start)
        poses.append(odometry.last_pose.tolist())
        if sum(durations) > MAX_CPU_SECONDS:
            break
    print(json.dumps({"poses": poses, "durations": durations}))


if __name__ == "__main__":
    main()
