import laspy
import numpy as np

from pointserve.engines import EngineConfig
from pointserve.training.config import TrainingConfig
from pointserve_segmentation.datasets import open_dataset
from pointserve_segmentation.evaluation import evaluate_model
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.synthetic import generate_street_scan
from pointserve_segmentation.task import SEGMENT
from pointserve_segmentation.twodpass.training import train_model
from pointserve_segmentation.twodpass.training.scan_loader import ScanLoader
from pointserve_segmentation.twodpass.training.training_scan import LABEL, Z

UTM_ORIGIN = (456_789.0, 5_432_101.0, 310.0)


def write_dataset(root, scan_count):
    (root / "classes.txt").write_text("ground = 2\nstructure = 6\n")
    for name, size_fraction in (("train", 0.1), ("test", 0.09)):
        scan = generate_street_scan(size_fraction)
        points = np.concatenate([scan + np.array([70 * i, 0, 0, 0]) for i in range(scan_count)])
        las = laspy.create(point_format=6)
        las.header.offsets, las.header.scales = UTM_ORIGIN, [0.001] * 3
        las.x, las.y, las.z = (points[:, :3] + UTM_ORIGIN).T
        las.classification = np.where(points[:, 2] > -1.2, 6, 2)
        (root / name).mkdir()
        las.write(root / name / "street.laz")


def test_single_georeferenced_scan_is_recentred_with_its_labels(tmp_path):
    write_dataset(tmp_path, scan_count=1)
    loader = ScanLoader(open_dataset(tmp_path, None, training=True), 1.73, tmp_path / "tiles")
    scan = loader.sample_scan(0, 10**6, np.random.default_rng(0))
    assert len(scan) > 10_000
    assert np.mean((scan[:, Z] > -1.2) == scan[:, LABEL]) > 0.97


def test_model_trains_on_tiles_of_georeferenced_laz(tmp_path):
    write_dataset(tmp_path, scan_count=3)
    settings = {"width": "8", "scales": "2,4", "points": "1500", "rate": "0.02", "other_sensors": "0"}
    model = train_model(TrainingConfig(tmp_path, tmp_path / "models/a", minutes=5, steps=60, settings=settings))
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["a"]
    assert (
        evaluate_model(SEGMENT.load_model(model, EngineConfig()), model, tmp_path, None, SegmentOptions())["mean_iou"]
        > 75
    )
