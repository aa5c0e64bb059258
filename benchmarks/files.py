"""Time reading a million points in each format, against other libraries, and writing each output format.

A library that is not installed is skipped: pip install pandas pypcd4 open3d-cpu
"""

import gc
import os
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command line does

import laspy
import lzf
import numpy as np

from benchmarks.common import create_parser, load_scans, measure_median_ms, print_report
from pointserve.cloud import Array, Cloud
from pointserve.formats import read_file
from pointserve.formats.writers import OUTPUT_FORMATS, pcd, ply
from pointserve.models.repository import ModelRepository
from pointserve.result import Result
from pointserve.runtime.malloc import configure_malloc

Reader = Callable[[Any, Path], object]


# Each reader returns the coordinates, intensity and colour as arrays, as `read_file` does.
def _read_with_trimesh(library: Any, path: Path) -> object:
    cloud = library.load(path, process=False)
    return cloud.vertices, cloud.colors, cloud.metadata["_ply_raw"]["vertex"]["data"]["intensity"]


def _read_with_open3d(library: Any, path: Path) -> object:
    point = library.t.io.read_point_cloud(str(path)).point
    return point.positions.numpy(), point.intensity.numpy(), point.colors.numpy()


def _read_with_pypcd4(library: Any, path: Path) -> object:
    cloud = library.PointCloud.from_path(path)
    return cloud.numpy(("x", "y", "z")), cloud.pc_data["intensity"], cloud.decode_rgb(cloud.pc_data["rgb"].copy())


def _read_with_laspy(library: Any, path: Path) -> object:
    las = library.read(path)
    rgb = np.column_stack([(las[name] >> 8).astype(np.uint8) for name in ("red", "green", "blue")])
    return las.xyz, las.intensity.astype(np.float32), rgb


_PLY_READERS, _PCD_READERS, _LAS_READERS = (
    {"trimesh": _read_with_trimesh, "open3d": _read_with_open3d},
    {"pypcd4": _read_with_pypcd4, "open3d": _read_with_open3d},
    {"laspy": _read_with_laspy},
)
BASELINE_READERS: dict[str, dict[str, Reader]] = {
    "binary.ply": _PLY_READERS,
    "binary.pcd": _PCD_READERS,
    "plain.las": _LAS_READERS,
    "compressed.pcd": _PCD_READERS,
    "compressed.laz": _LAS_READERS,
    "ascii.ply": _PLY_READERS,
    "ascii.pcd": _PCD_READERS,
    "text.xyz": {
        "numpy": lambda library, path: library.loadtxt(path),
        "pandas": lambda library, path: library.read_csv(path, sep=" ", header=None).to_numpy(),
    },
    "text.csv": {"pandas": lambda library, path: library.read_csv(path).to_numpy()},
}


def write_samples(rows: Array, directory: Path) -> None:
    """Write x, y, z, intensity and colour in each format. Text has four decimal places."""
    rgb = np.random.default_rng(0).integers(256, size=(len(rows), 3), dtype=np.uint8)
    columns = dict(zip(("x", "y", "z", "intensity"), rows.T, strict=True))
    ply_bytes = ply.encode_ply(columns | dict(zip(("red", "green", "blue"), rgb.T, strict=True)))
    pcd_bytes, packed_rgb = pcd.encode_pcd(columns | {"rgb": pcd.pack_rgb(rgb)}), pcd.pack_rgb(rgb).view(np.uint32)
    pcd_header, fields = pcd_bytes.partition(b"DATA")[0], rows.T.tobytes() + packed_rgb.tobytes()
    compressed = lzf.compress(fields, 2 * len(fields))
    points = ["{:.4f} {:.4f} {:.4f} {:.4f} ".format(*row) for row in rows.tolist()]
    text = "".join(f"{point}{r} {g} {b}\n" for point, (r, g, b) in zip(points, rgb.tolist(), strict=True)).encode()
    packed_text = "".join(
        f"{point}{packed}\n" for point, packed in zip(points, packed_rgb.tolist(), strict=True)
    ).encode()
    sizes = np.uint32([len(compressed), len(fields)]).tobytes()
    files = {
        "binary.ply": ply_bytes,
        "binary.pcd": pcd_bytes,
        "compressed.pcd": pcd_header + b"DATA binary_compressed\n" + sizes + compressed,
        "ascii.ply": ply_bytes.partition(b"end_header")[0].replace(b"binary_little_endian", b"ascii")
        + b"end_header\n"
        + text,
        "ascii.pcd": pcd_header.replace(b"F F F F F", b"F F F F U") + b"DATA ascii\n" + packed_text,
        "text.xyz": text,
        "text.csv": b"x,y,z,intensity,r,g,b\n" + text.replace(b" ", b","),
    }
    for name, content in files.items():
        (directory / name).write_bytes(content)
    las = laspy.create(point_format=3)
    las.header.scales, las.header.offsets = [0.001] * 3, [0] * 3
    las.x, las.y, las.z, las.intensity = *rows.T[:3], rows[:, 3].clip(0, 1) * 65535
    las.red, las.green, las.blue = rgb.T.astype(np.uint16) * 257
    las.write(directory / "plain.las")
    las.write(directory / "compressed.laz")


def get_decoded_size(cloud: Cloud) -> int:
    """Return the size in bytes of the coordinates, intensity and colour."""
    return sum(values.nbytes for values in (cloud.xyz, cloud.intensity, cloud.rgb) if values is not None)


def measure_reading(path: Path) -> dict[str, float]:
    metrics = {"pointserve, ms": measure_median_ms(read_file, [path], 5)}
    gc.collect()
    tracemalloc.start()
    cloud = read_file(path)
    metrics["peak over decoded size"] = round(tracemalloc.get_traced_memory()[1] / get_decoded_size(cloud), 2)
    tracemalloc.stop()
    for name, read in BASELINE_READERS[path.name].items():
        if find_spec(name):
            metrics[f"{name}, ms"] = measure_median_ms(partial(read, import_module(name)), [path], 3)
    return metrics


def measure_writing(cloud: Cloud) -> dict[str, dict[str, float]]:
    card, rng = ModelRepository().select_model("segment").card, np.random.default_rng(0)
    labels = {"labels": rng.integers(len(card.classes), size=len(cloud), dtype=np.int16)}
    array_sets = {
        "labels, ms": labels,
        "with confidence, ms": labels | {"confidence": rng.random(len(cloud), np.float32)},
    }
    results = {title: Result("model", arrays, {"classes": card.classes}) for title, arrays in array_sets.items()}

    def write_output(name: str, result: Result) -> bytes:
        return OUTPUT_FORMATS[name].write(result, card, lambda: cloud)

    return {
        name: {title: measure_median_ms(partial(write_output, name), [results[title]]) for title in results}
        for name in OUTPUT_FORMATS
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--points", type=int, default=1_000_000)
    args = parser.parse_args()
    configure_malloc()  # as the server and the command line do; it helps the other libraries as well
    with tempfile.TemporaryDirectory() as directory:
        write_samples(np.resize(np.concatenate(load_scans(args.scans)), (args.points, 4)), Path(directory))
        read_metrics = {filename: measure_reading(Path(directory, filename)) for filename in BASELINE_READERS}
        print_report(
            {"reading": read_metrics, "writing": measure_writing(read_file(Path(directory, "binary.ply")))}, args.json
        )


if __name__ == "__main__":
    main()
