"""Prints an airborne model's IoU by site, with injected low noise and on thinned or tilted copies, beside PDAL's SMRF.

    python -m benchmarks.aerial DATA [--model DIR] [--pdal PATH] [--variants] [--speed TILE]

DATA has test/ and tiles.json. The model reads each tile whole; SMRF gets it without the provider's noise points.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
from scipy.spatial import KDTree

from pointserve.cloud import Cloud
from pointserve.datasets.aerial import GROUND, STANDARD_CLASSES, list_merged_classes, open_aerial_dataset
from pointserve.engines import EngineConfig
from pointserve.metrics.iou import summarize_confusion
from pointserve.runtime.malloc import configure_malloc
from pointserve.task import RequestContext
from pointserve_cli.loading import find_model
from pointserve_segmentation.aerial.asprs import map_to_dataset_classes
from pointserve_segmentation.aerial.evaluation import compute_confusion
from pointserve_segmentation.aerial.pipeline import load_model
from pointserve_segmentation.schemas import SegmentOptions

NOISE_FRACTION, NOISE_CODES = 0.001, (7, 18, 65, 66)


def select_points(cloud, indices):
    return Cloud(cloud.xyz[indices], fields={name: values[indices] for name, values in cloud.fields.items()})


def add_low_noise(cloud, labels, rng):
    """Add unlabelled points 2 to 20 m below random ground points."""
    sources = rng.choice(np.flatnonzero(labels == GROUND), round(NOISE_FRACTION * len(cloud)))
    noisy = select_points(cloud, np.concatenate([np.arange(len(cloud)), sources]))
    noisy.xyz[len(cloud) :, 2] -= rng.uniform(2, 20, len(sources))
    return noisy, np.append(labels, np.full(len(sources), -1))


def reduce_density(cloud, labels, rng):
    indices = rng.permutation(len(cloud))[: int(0.5 * np.ptp(cloud.xyz[:, :2], axis=0).prod())]
    return select_points(cloud, indices), labels[indices]


def add_slope(cloud, labels, _rng):
    return replace(cloud, xyz=cloud.xyz + np.outer(cloud.xyz[:, 0] - cloud.xyz[0, 0], [0, 0, 0.6])), labels


VARIANTS = {
    "as delivered": lambda cloud, labels, _rng: (cloud, labels),
    "0.1% low noise": add_low_noise,
    "no return numbers": lambda cloud, labels, _rng: (Cloud(cloud.xyz), labels),
    "0.5 points/m2": reduce_density,
    "60% slope": add_slope,
}


def run_smrf(pdal, path):
    """Return `GROUND` or -1 for each point of `path`, from SMRF at its defaults."""
    tile = laspy.read(path)
    is_kept = ~np.isin(tile.classification, NOISE_CODES)
    tile.points = tile.points[is_kept]
    tile.classification[:] = 1
    with tempfile.TemporaryDirectory() as directory:
        tile.write(source := Path(directory, "in.las"))
        subprocess.run([pdal, "translate", source, output := Path(directory, "out.las"), "smrf"], check=True)
        result = laspy.read(output)
    # SMRF may reorder the points, so they are matched by position.
    ground = np.column_stack([result.x, result.y, result.z])[np.asarray(result.classification) == 2]
    distances = KDTree(ground).query(np.column_stack([tile.x, tile.y, tile.z]), distance_upper_bound=0.01)[0]
    labels = np.full(len(is_kept), -1)
    labels[is_kept] = np.where(distances < 0.01, GROUND, -1)
    return labels


def measure_cpu_seconds(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare_speed(model, pdal, path, point_count):
    """Print the CPU time from LAS to LAS, with start-up, on copies of `path` laid out in a square."""
    tile = laspy.read(path)
    side_count = max(round((point_count / len(tile.points)) ** 0.5), 1)
    with tempfile.TemporaryDirectory() as directory:
        with laspy.open(source := Path(directory, "in.las"), "w", header=tile.header) as writer:
            for i, j in np.ndindex(side_count, side_count):
                points = tile.points.copy()
                for name, index in (("X", i), ("Y", j)):  # mirrored, so that the terrain is continuous
                    low, high = tile[name].min(), tile[name].max()
                    points[name] = (low + high - tile[name] if index % 2 else tile[name]) + index * (high - low)
                writer.write_points(points)
        segment = [sys.executable, "-m", "pointserve_cli", "segment", source, "-o", Path(directory, "ours.las")]
        commands = {model.name: [*segment, "--models", model.path, "--model", model.name, "--threads", "1"]}
        if pdal:
            commands["SMRF"] = [pdal, "translate", source, Path(directory, "smrf.las"), "smrf"]
        millions = side_count**2 * len(tile.points) / 1e6
        for name, command in commands.items():
            print(f"{name}: {measure_cpu_seconds(command) / millions:.2f} CPU s per million points, on {millions:.1f}")


def print_scores(confusions):
    for method, by_site in confusions.items():
        print(f"\n{method}: IoU of ground / vegetation / building / other")
        for site, confusion in {**by_site, "pooled": sum(by_site.values())}.items():
            scores = summarize_confusion(confusion, STANDARD_CLASSES)["classes"]
            names = ["ground"] if method == "SMRF" else ["ground", "vegetation", "building", "other"]
            print(f"  {site:22}", " / ".join(str(scores[name]["iou"]) if name in scores else "-" for name in names))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="aerial-starter")
    parser.add_argument("--pdal", help="the pdal executable")
    parser.add_argument("--variants", action="store_true", help="also score without returns, thinned and tilted")
    parser.add_argument("--speed", type=Path, metavar="TILE", help="only time LAS to LAS, on copies of this tile")
    parser.add_argument("--points", type=int, default=8_000_000, help="for --speed")
    arguments = parser.parse_args()
    model = find_model(arguments.model, None)
    if arguments.speed:
        compare_speed(model, arguments.pdal, arguments.speed, arguments.points)
        return
    configure_malloc()
    loaded_model, rng = load_model(model, EngineConfig("cpu")), np.random.default_rng(0)
    loaded_model.warm_up(1.0)
    class_indices = np.append(map_to_dataset_classes(model.card.classes, STANDARD_CLASSES), -1)
    confusions, seconds = defaultdict(lambda: defaultdict(int)), defaultdict(float)
    point_counts = defaultdict(int)
    for sample in open_aerial_dataset(arguments.data, None, training=False).samples:
        cloud, labels, _ = sample.read()
        counting = len(STANDARD_CLASSES), list_merged_classes(labels)
        for name, make_variant in list(VARIANTS.items())[: None if arguments.variants else 2]:
            variant, true_labels = make_variant(cloud, labels, rng)
            start = time.process_time()
            predicted = class_indices[loaded_model.pipeline(variant, SegmentOptions(), RequestContext()).labels]
            seconds[sample.site] += time.process_time() - start
            point_counts[sample.site] += len(variant)
            confusions[name][sample.site] += compute_confusion(true_labels, predicted, *counting)
        if arguments.pdal:
            confusions["SMRF"][sample.site] += compute_confusion(
                labels, run_smrf(arguments.pdal, sample.path), *counting
            )
    print_scores(confusions)
    print("\nCPU seconds per million points, without I/O")
    for site, point_count in point_counts.items():
        print(f"  {site:22} {1e6 * seconds[site] / point_count:.2f}")


if __name__ == "__main__":
    main()
