"""The timed cases: each task on real test clouds, resampled to small, typical and 10× typical sizes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.formats import read_file

MAP_NAME = "town"


class Sample(NamedTuple):
    points: Array
    rgb: Array | None

    def to_array(self) -> Array:
        if self.rgb is None:
            return self.points
        return np.rec.fromarrays([*self.points.T, *self.rgb.T], names="x,y,z,red,green,blue")

    def encode_npy(self) -> bytes:
        np.save(file := io.BytesIO(), self.to_array())
        return file.getvalue()


@dataclass(frozen=True)
class Case:
    task: str
    file_pattern: str  # a glob under DATA
    sizes: tuple[int, int, int]
    jitter: float  # the noise added to duplicated points, in the files' units
    has_colour: bool = False
    options: dict[str, str] = field(default_factory=dict)

    def iter_samples(self, data_directory: Path, point_count: int) -> Iterator[Sample]:
        """Yield distinct samples, so that no request is a cache hit."""
        files, rng = sorted(data_directory.glob(self.file_pattern)), np.random.default_rng(point_count)
        for cloud in cycle(map(read_file, files[:: -(-len(files) // 4)])):
            yield self._resample_cloud(cloud, point_count, rng)

    def _resample_cloud(self, cloud: Cloud, point_count: int, rng: np.random.Generator) -> Sample:
        indices = np.sort(np.resize(rng.permutation(len(cloud)), point_count))  # in the sensor's own order
        values = (cloud.xyz if self.has_colour else cloud.to_array()).astype(np.float32).take(indices, axis=0)
        jitter = self.jitter if point_count > 1.1 * len(cloud) else self.jitter / 100
        values[:, :3] += (rng.random((point_count, 3), np.float32) - 0.5) * jitter
        return Sample(values, cloud.rgb.take(indices, axis=0) if self.has_colour else None)


_OBJECT_PATTERN, _DENSE_SIZES = "parts/*/test/*.ply", (10_000, 100_000, 1_000_000)
CASES = {
    "segment": Case("segment", "semantickitti/sequences/08/velodyne/*.bin", (12_000, 120_000, 1_200_000), 0.05),
    "instances": Case("instances", "rooms/test/*.ply", (15_000, 150_000, 1_500_000), 0.02, has_colour=True),
    "classify": Case("classify", _OBJECT_PATTERN, (1024, *_DENSE_SIZES[1:]), 0.005),
    "parts": Case("parts", _OBJECT_PATTERN, (1024, *_DENSE_SIZES[1:]), 0.005),
    "prompt": Case(
        "parts", _OBJECT_PATTERN, _DENSE_SIZES, 0.005, has_colour=True, options={"prompt": "lid,handle,leg"}
    ),
    "locate": Case(
        "locate", "drives/kitti08/velodyne/*.bin", (12_000, 120_000, 1_200_000), 0.2, options={"map": MAP_NAME}
    ),
}
