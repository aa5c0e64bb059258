"""Score the bundled LiDAR model on nuScenes, and on KITTI's test scans after common transformations."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
from collections.abc import Callable, Iterable

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig
from pointserve.formats import read_file
from pointserve.geometry.transforms import transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve.models.repository import ModelRepository
from pointserve.result import Result
from pointserve.schemas import parse_options
from pointserve.task import RequestContext
from pointserve_placerec.mapping.sequences import open_sequence
from pointserve_segmentation.datasets import open_dataset
from pointserve_segmentation.datasets.classes import COMMON_CLASS_NAMES
from pointserve_segmentation.task import SEGMENT

CLASS_GROUPS = {"road": ["road"], "building": ["building", "fence"], "vegetation": ["vegetation", "trunk", "terrain"]}
Segment = Callable[..., Result]


def compute_merged_recalls(segment_cloud: Segment, nuscenes: Path, **options: object) -> dict[str, float]:
    """Return the recall of each nuScenes class, which merges several model classes. An unlabelled point is a miss."""
    names, predictions, ground_truth = (nuscenes / "classes.txt").read_text().split(), [], []
    for cloud in map(read_file, sorted(nuscenes.glob("test/*.ply"))):
        result = segment_cloud(cloud, **options)
        predictions.append(np.array([*result.classes, ""])[result.labels])
        ground_truth.append(cloud.fields["label"])
    predicted, true_labels = np.concatenate(predictions), np.concatenate(ground_truth)
    recalls = {
        name: np.isin(predicted[true_labels == names.index(name)], model_classes).mean()
        for name, model_classes in CLASS_GROUPS.items()
    }
    return {
        name: round(100 * float(recall), 1)
        for name, recall in (recalls | {"mean": np.mean([*recalls.values()])}).items()
    }


def compute_mean_iou(segment_cloud: Segment, clouds: Iterable[tuple[Array, Array]], **options: object) -> float:
    results, ground_truth = zip(
        *((segment_cloud(Cloud.from_array(points), **options), true_labels) for points, true_labels in clouds),
        strict=True,
    )
    predicted, true_labels = np.concatenate([result.labels for result in results]), np.concatenate(ground_truth)
    masks = [
        (predicted[true_labels >= 0] == i, true_labels[true_labels >= 0] == i)
        for i in map(results[0].classes.index, COMMON_CLASS_NAMES)
    ]
    return round(100 * float(np.mean([(a & b).sum() / (a | b).sum() for a, b in masks])), 1)


def subsample_beams(points: Array, true_labels: Array, n: int) -> tuple[Array, Array]:
    """Keep every `n`th beam. KITTI stores each beam's full revolution consecutively."""
    mask = np.floor(np.abs(np.unwrap(np.arctan2(points[:, 1], points[:, 0])) / (2 * np.pi))) % n == 0
    return points[mask], true_labels[mask]


def downsample_labelled_scan(points: Array, true_labels: Array, size: float) -> tuple[Array, Array]:
    voxel_grid = voxelize(points[:, :3], size)
    return voxel_grid.compute_means(points), true_labels[np.unique(voxel_grid.inverse_indices, return_index=True)[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds nuscenes and semantickitti")
    data_directory = parser.parse_args().data
    pipeline = SEGMENT.load_model(ModelRepository(tasks=["segment"]).select_model("segment"), EngineConfig()).pipeline

    def segment_cloud(cloud: Cloud, **options: object) -> Result:
        return pipeline(cloud, parse_options(SEGMENT.options, options), RequestContext())

    for options in ({}, {"intensity_scale": "none"}):
        print("nuScenes recall", options, compute_merged_recalls(segment_cloud, data_directory / "nuscenes", **options))

    samples = (sample.read() for sample in open_dataset(data_directory / "semantickitti", "08", training=False).samples)
    scans = [(cloud.to_array(), true_labels) for cloud, true_labels, _ in samples]
    poses = [scan.pose for scan in open_sequence(data_directory / "semantickitti/sequences/08").scans[:5]]
    registered_scans = [
        np.column_stack([transform_points(points[:, :3], np.linalg.inv(poses[0]) @ pose), points[:, 3]])
        for (points, _), pose in zip(scans, poses, strict=False)
    ]
    merged = [(np.concatenate(registered_scans), np.concatenate([true_labels for _, true_labels in scans[:5]]))]
    utm_offset = np.array([456_789.3, 5_432_101.7, 113.3, 0])
    for name, clouds, options in (
        ("as recorded", scans, {}),
        ("in UTM", [(points + utm_offset, true_labels) for points, true_labels in scans], {}),
        ("without intensity", scans, {"intensity_scale": "none"}),
        *((f"{64 // n} beams", [subsample_beams(*scan, n) for scan in scans], {}) for n in (2, 4)),
        *((f"{size} m voxels", [downsample_labelled_scan(*scan, size) for scan in scans], {}) for size in (0.1, 0.2)),
        ("the first five, separately", scans[:5], {}),
        ("the first five, merged", merged, {}),
        ("the first five, merged and in 0.2 m voxels", [downsample_labelled_scan(*merged[0], 0.2)], {}),
    ):
        print(f"KITTI mean IoU of 8 classes, {name}:", compute_mean_iou(segment_cloud, clouds, **options))


if __name__ == "__main__":
    main()
