import numpy as np
import pytest

from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve_segmentation.datasets import boxes, open_dataset
from pointserve_segmentation.datasets.box_files import Box, read_boxes
from pointserve_segmentation.evaluation import evaluate_model
from pointserve_segmentation.object_scores import ObjectScorer
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.task import SEGMENT

RECORDED_FOUND_COUNTS, FOUND_COUNT_TOLERANCE = {"Car": 71, "Pedestrian": 9, "Cyclist": 5}, 1  # on boxes/test
RECORDED_PRECISIONS, PRECISION_TOLERANCE = {"Car": 95.2, "Pedestrian": 72.0, "Cyclist": 87.1}, 3  # percent

# The camera is 0.3 m ahead of the LiDAR, with x right, y down and z forward.
KITTI_CALIBRATION = """P2: 700 0 600 0 0 700 180 0 0 0 1 0
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 -0.3
"""
KITTI_LABELS = """Car 0 0 0 0 0 0 0 1.5 1.6 4 -2 1.7 9.7 -1.2
DontCare -1 -1 -10 700 100 800 250 -1 -1 -1 -1000 -1000 -1000 -10
"""


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def encode_scan(xyz):
    return np.column_stack([xyz, np.full(len(xyz), 0.5)]).astype("<f4").tobytes()


def test_box_layout_labels_objects_margins_and_background(tmp_path):
    # In the rotated box, in its margin, on its floor, beside it, in a Misc box, and outside the annotated region.
    xyz = [(10, 1.9, -1), (10, 2.2, -1), (10, 0, -1.72), (11.9, 0, -1), (20, 0, -1), (-5, 0, -1)]
    labels = "10 0 -1 4 2 1.5 1.5708 Van 7\n20 0 -1 1 1 1 0 Misc\n"
    write_files(tmp_path, {"train/points/a.bin": encode_scan(xyz), "train/labels/a.txt": labels})
    (tmp_path / "train/annotated").mkdir()
    np.save(tmp_path / "train/annotated/a.npy", np.arange(6) < 5)
    dataset = open_dataset(tmp_path, None, training=True)
    assert dataset.classes == ["Van", "background"]
    assert dataset.samples[0].read().labels.tolist() == [0, -1, -1, 1, -1, -1]
    labelled = boxes.assign_classes(dataset, ["road", "car"]).samples[0].read()
    assert labelled.labels.tolist() == [1, -1, -1, boxes.BACKGROUND_LABEL, -1, -1]
    assert labelled.instances.tolist() == [0, -1, -1, -1, -1, -1]
    np.save(tmp_path / "train/annotated/a.npy", np.ones(5, bool))
    with pytest.raises(InvalidInput, match=r"a\.npy .* 6 points"):
        dataset.samples[0].read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_label_file_allows_comments_commas_and_windows_encodings(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("# boxes\r\n1,2,3,\t4 5 6 0.5 traffic cone 12\r\n\r\n".encode(encoding))
    assert read_boxes(tmp_path / "a.txt") == [Box(1, 2, 3, 4, 5, 6, 0.5, "traffic cone", 12)]


@pytest.mark.parametrize("line", ["Car 1 2 3 4 5 6 0", "1 2 3 4 5 6 0", "1 2 3 4 0 6 0 Car", "nan 2 3 4 5 6 0 Car"])
def test_invalid_box_is_rejected_with_line_number(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"\n{line}\n")
    with pytest.raises(InvalidInput, match=r"a\.txt, line 2: expected `x y z"):
        read_boxes(tmp_path / "a.txt")


def test_kitti_object_layout_is_converted_to_lidar_frame(tmp_path):
    # In the car, in the image, in the DontCare region, beside the image, and behind the camera.
    xyz = [(10, 2, -1), (20, 0, -1), (20, -4, 0), (5, 20, 0), (-20, 0, 1)]
    for stem in ("000000", "000001"):
        files = {f"velodyne/{stem}.bin": encode_scan(xyz), f"label_2/{stem}.txt": KITTI_LABELS}
        write_files(tmp_path / "training", files | {f"calib/{stem}.txt": KITTI_CALIBRATION})
    dataset = open_dataset(tmp_path, None, training=True)
    (box,) = dataset.samples[1].read_boxes()
    assert box[:7] == pytest.approx((10, 2, -0.95, 4, 1.6, 1.5, 1.2 - np.pi / 2))
    assert dataset.samples[1].read().labels.tolist() == [0, 1, -1, -1, -1]
    write_files(tmp_path, {"ImageSets/train.txt": "000000\n", "ImageSets/val.txt": "000001\n"})
    for training, expected_stem in ((True, "000000"), (False, "000001")):
        assert [sample.path.stem for sample in open_dataset(tmp_path, None, training).samples] == [expected_stem]


def test_object_scores_apply_point_threshold_margin_and_annotated_mask():
    scan_boxes = [Box(x, 0, 0, 1, 1, 2, 0, "Pedestrian") for x in (0, 5, 10)] + [Box(15, 0, 0, 4, 2, 2, 0, "Tractor")]
    # Each row is x, the predicted label and a point count. The third box has too few points.
    rows = np.array([(0, 1, 10), (0, 0, 10), (5, 1, 9), (5, 0, 11), (10, 1, 19), (15, 0, 20)])
    rows = np.vstack([rows, [(0.7, 1, 2), (0.8, 1, 10), (-9, 1, 50)]])  # in a margin, outside it, and not annotated
    x, labels, _ = rows.repeat(rows[:, 2].astype(int), axis=0).T
    scorer = ObjectScorer(["road", "person"])
    scorer.add_scan(np.column_stack([x, 0 * x, 0 * x]), scan_boxes, x >= 0, labels.astype(int))
    assert scorer.summarize_scores() == {
        "Pedestrian": {"objects": 2, "found": 1, "recall": 50, "precision": 80},
        "Tractor": {"objects": 1, "found": 0, "recall": 0, "precision": None},
    }


def test_bundled_model_object_scores_do_not_regress(starter, unpacked_set):
    loaded_model = SEGMENT.load_model(starter, EngineConfig())
    scores = evaluate_model(loaded_model, starter, unpacked_set("boxes"), None, SegmentOptions())["classes"]
    for name, recorded_count in RECORDED_FOUND_COUNTS.items():
        assert scores[name]["found"] >= recorded_count - FOUND_COUNT_TOLERANCE
    for name, recorded_precision in RECORDED_PRECISIONS.items():
        assert scores[name]["precision"] >= recorded_precision - PRECISION_TOLERANCE
