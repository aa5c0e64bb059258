"""Generated georeferenced LAS files, and a real S3 server on loopback."""

import json
from contextlib import contextmanager
from functools import cache

import laspy
import numpy as np
import pyproj

from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import Process, find_free_port, wait_until

ORIGIN = np.array([500_000.0, 5_400_000.0, 100.0])
S3_BUCKET = "surveys"


@cache
def generate_map():
    """Return about 15,000 (N, 4) points along 64 m of a street, in random order."""
    scans = [generate_street_scan(0.05, x) + np.array([x, 0, 0, 0]) for x in (-20, 0, 20)]
    points = np.concatenate(scans)
    points = points[(np.abs(points[:, 0]) < 31.9) & (np.abs(points[:, 1]) < 15.9)]
    return np.random.default_rng(0).permutation(points + np.array([*ORIGIN, 0]))


def write_las(path, points, epsg=25832, point_format=6, **dimensions):
    header = laspy.LasHeader(version="1.4" if point_format >= 6 else "1.2", point_format=point_format)
    header.offsets, header.scales = ORIGIN, np.full(3, 0.001)
    if epsg:
        header.add_crs(pyproj.CRS.from_epsg(epsg))
    las = laspy.LasData(header)
    las.x, las.y, las.z = points[:, :3].T
    las.intensity, las.gps_time = points[:, 3] * 255, np.arange(len(points))
    for name, values in dimensions.items():
        las[name] = values
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return path


def write_strips(directory, points, **options):
    """Write three adjoining files, and return the mask of each one's `points` by file name."""
    strip_indices = np.digitize(points[:, 0] - ORIGIN[0], [-10, 9])
    masks = {f"strip{index}.laz": strip_indices == index for index in range(3)}
    for name, mask in masks.items():
        write_las(directory / name, points[mask], **options)
    return masks


def read_tree(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def start_s3_server(directory):
    """Start SeaweedFS with one empty bucket, and yield the environment variables that select it."""
    import httpx

    keys = {"accessKey": "test", "secretKey": "test-secret"}
    identity = {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("master", "volume", "filer", "s3")
    flags = {f"{service}.{name}": find_free_port() for service in services for name in ("port", "port.grpc")}
    flags |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": directory, "s3": "true", "s3.port.iceberg": 0}
    flags |= {"s3.config": directory / "s3.json", "master.telemetry": "false", "master.peers": "none"}
    flags |= {"master.volumeSizeLimitMB": 64, "volume.max": 32}
    flags |= {f"{service}.localSocket": directory / f"{service}.sock" for service in ("filer", "s3")}
    endpoint = f"http://127.0.0.1:{flags['s3.port']}"

    def create_bucket():
        try:
            httpx.get(endpoint, trust_env=False)
            url = f"http://127.0.0.1:{flags['filer.port']}/buckets/{S3_BUCKET}/"
            return httpx.post(url, trust_env=False).is_success
        except httpx.TransportError:
            return False

    with Process(["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]):
        wait_until(create_bucket)
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": keys["accessKey"],
            "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
            "AWS_REGION": "us-east-1",
        }
