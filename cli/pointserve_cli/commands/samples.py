"""`pointserve samples`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

if TYPE_CHECKING:
    from pointserve.cloud import Array

Files = Iterator[tuple[str, bytes]]  # relative paths and their contents
SCAN_POSITIONS_M = (-13, -3, 7, 17)  # along each street of the sample sequence
SECOND_STREET_OFFSET_M = 300  # along y


def write_samples(
    output_directory: Annotated[Path, Argument(metavar="DIR", file_okay=False, help="Created if needed.")] = Path(
        "samples"
    ),
) -> None:
    """Write generated example inputs for the other commands."""
    from pointserve.runtime.atomic_write import write_atomically

    for name, (description, generate_files) in SAMPLES.items():
        if (output_directory / name).exists():
            description = "already exists, so it was left alone"
        else:
            for path, content in list(generate_files(name)):
                write_atomically(output_directory / path, content)
        print(f"{output_directory / name!s:<20} {description}")


def _generate_scan(name: str) -> Files:
    from pointserve_segmentation.synthetic import generate_street_scan

    yield name, generate_street_scan().tobytes()


def _generate_task_cloud(task_name: str, name: str) -> Files:
    from pointserve.formats.writers.ply import encode_ply
    from pointserve_gateway.registry import get_task

    cloud = get_task(task_name).generate_cloud()
    assert cloud.rgb is not None
    columns = dict(zip(("x", "y", "z", "red", "green", "blue"), [*cloud.xyz.T, *cloud.rgb.T], strict=True))
    yield name, encode_ply(columns)


def _generate_sequence(name: str) -> Files:
    """Yield posed scans along the street of scan.bin, then along the street of the clip."""
    import numpy as np

    from pointserve_placerec.visual_odometry.synthetic import CAMERA_HEIGHT_M, generate_scene
    from pointserve_segmentation.synthetic import generate_street_scan

    scans: list[tuple[Array, int, int]] = [(generate_street_scan(0.5, x), x, 0) for x in SCAN_POSITIONS_M]
    for x in SCAN_POSITIONS_M:
        xyz = generate_scene() - (x, 0, CAMERA_HEIGHT_M)
        scans += [(np.column_stack([xyz, np.zeros(len(xyz))]), x, SECOND_STREET_OFFSET_M)]
    yield from ((f"{name}/{i:06}.bin", points.astype("<f4").tobytes()) for i, (points, _, _) in enumerate(scans))
    yield f"{name}/poses.txt", "".join(f"1 0 0 {x} 0 1 0 {y} 0 0 1 0\n" for _, x, y in scans).encode()


def _generate_clip(name: str) -> Files:
    from pointserve_placerec.visual_odometry.synthetic import generate_clip

    yield from ((f"{name}/{i:06}.jpg", image) for i, image in enumerate(generate_clip(12).images))


SAMPLES: dict[str, tuple[str, Callable[[str], Files]]] = {
    "scan.bin": ("a LiDAR scan of a street, for segment and locate", _generate_scan),
    "room.ply": ("for instances", partial(_generate_task_cloud, "instances")),
    "chair.ply": ("for classify and parts", partial(_generate_task_cloud, "parts")),
    "drive": ("scans with their poses, for map build and replay", _generate_sequence),
    "clip": ("a camera's frames, for locate --intrinsics 400,400,319.5,127.5 --camera-height 1.6", _generate_clip),
}
