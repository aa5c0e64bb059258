"""The requests that are measured, on generated inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from benchmarks.common import load_scans
from benchmarks.interfaces.cases import MAP_NAME, Sample
from pointserve import Client
from pointserve.geometry.transforms import make_yaw_rotation
from pointserve.result import Result
from pointserve_gateway.registry import get_task
from pointserve_segmentation.aerial.synthetic import generate_survey
from pointserve_segmentation.synthetic import generate_street_scan

SAMPLE_COUNT = 4
SUBMAP_POSITIONS_M = (-13, -3, 7, 17)  # along the generated street


@cache
def generate_scans() -> list[Sample]:
    return [Sample(scan, None) for scan in load_scans(None, SAMPLE_COUNT)]


@cache
def generate_clouds(task: str, point_count: int) -> list[Sample]:
    """Random subsets of the task's example, each rotated about z by a different angle."""
    generate, rng = get_task(task).generate_cloud, np.random.default_rng(0)
    cloud = generate(max(1.2 * point_count / len(generate()), 1))
    subsets = (np.sort(rng.choice(len(cloud), point_count, replace=False)) for _ in range(SAMPLE_COUNT))
    return [
        Sample((cloud.xyz[indices] @ make_yaw_rotation(0.4 * index)).astype(np.float32), cloud.rgb[indices])
        for index, indices in enumerate(subsets)
    ]


def generate_indoor_scenes() -> list[Sample]:
    return generate_clouds("instances", 150_000)


@cache
def generate_surveys() -> list[Sample]:
    """Each has nine copies of the example side by side, and 120,000 points."""
    offsets = [[40 * i, 40 * j, 2 * i] for i in range(3) for j in range(3)]
    surveys = (generate_survey(13_334 + index).xyz for index in range(SAMPLE_COUNT))
    return [Sample(np.concatenate([xyz + offset for offset in offsets], dtype=np.float32), None) for xyz in surveys]


def generate_shapes() -> list[Sample]:
    return [Sample(sample.points, None) for sample in generate_clouds("classify", 1024)]


def generate_objects() -> list[Sample]:
    return generate_clouds("parts", 100_000)


@dataclass(frozen=True)
class Case:
    task: str
    model: str
    generate_samples: Callable[[], list[Sample]]
    extra_options: dict[str, str] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, str]:
        return {"model": self.model, **self.extra_options}

    def prepare_server(self, client: Client) -> None:
        if self.task == "locate":
            for x in SUBMAP_POSITIONS_M:
                pose = np.eye(4)
                pose[0, 3] = x
                client.put_submap(MAP_NAME, str(x), generate_street_scan(0.5, x), pose)

    def send_request(self, client: Client, sample: Sample) -> Result:
        return getattr(client, self.task)(scan=sample.points, rgb=sample.rgb, **self.options)

    def extract_labels(self, result: Result) -> np.ndarray:
        """The discrete outputs, one row for each point or, for `classify` and `locate`, one row in all."""
        if self.task == "classify":
            return np.array([[result.top[0]["class"]]])
        if self.task == "locate":
            return np.array([[str(result.located), result.matches[0]["submap"]]])
        if self.task == "instances":  # not the ids themselves: they are ranks by score, and close scores can swap
            return np.column_stack([result.labels, result.instance_ids >= 0])
        return result.labels[:, None]


CASES = {
    "segment": Case("segment", "2dpass-starter", generate_scans),
    "segment-paper": Case("segment", "2dpass-paper", generate_scans),
    "segment-room": Case("segment", "pct-indoor", generate_indoor_scenes),
    "segment-aerial": Case("segment", "aerial-starter", generate_surveys),
    "instances": Case("instances", "hais-starter", generate_indoor_scenes),
    "instances-paper": Case("instances", "hais-paper", generate_indoor_scenes),
    "classify": Case("classify", "pct-classify", generate_shapes),
    "classify-paper": Case("classify", "pct-paper", generate_shapes),
    "parts": Case("parts", "pct-parts", generate_objects),
    "prompt": Case("parts", "partslip", generate_objects, {"prompt": "leg,seat,back"}),
    "locate": Case("locate", "voloc-starter", generate_scans, {"map": MAP_NAME}),
}
