"""A vehicle's perception loop: stream scans at the sensor rate, and process each result that is not stale.

python vehicle.py KITTI_SCAN_DIRECTORY [HOST:PORT]
"""

import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pointserve import Client, Frame

SCAN_RATE_HZ = 10
OBSTACLE_CLASSES = ("car", "truck", "other-vehicle", "person", "bicyclist", "motorcyclist")


@dataclass
class FrameId:
    """A frame id can be any object, and is returned with the result. Only its repr is sent, for the server's log."""

    name: str
    scan: np.ndarray = field(repr=False)


def read_scans(directory):
    """Yield a frame for each scan. Replace this with your sensor driver."""
    for path in sorted(directory.glob("[!.]*.bin")):
        scan = np.fromfile(path, "<f4").reshape(-1, 4)
        yield Frame(scan, timestamp=time.monotonic(), id=FrameId(path.stem, scan))
        time.sleep(1 / SCAN_RATE_HZ)


def main(directory, address="localhost:50051"):
    with Client(address, os.environ.get("POINTSERVE_API_KEY")) as client:
        # On a slow link, latest_only drops a queued scan when a newer one arrives. The stream reconnects by itself.
        for result in client.stream(read_scans(Path(directory)), latest_only=True):
            name, scan = result.frame_id.name, result.frame_id.scan
            if result.error:
                print(f"{name}: no result ({result.error})")
                continue
            obstacle_labels = [i for i, class_name in enumerate(result.classes) if class_name in OBSTACLE_CLASSES]
            is_obstacle = np.isin(result.labels, obstacle_labels)
            min_distance_m = np.linalg.norm(scan[is_obstacle, :2], axis=1).min(initial=np.inf)
            print(f"{name}: nearest obstacle at {min_distance_m:.1f} m")


if __name__ == "__main__":
    main(*sys.argv[1:])
