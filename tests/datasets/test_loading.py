import json

import laspy
import numpy as np
import pytest

from pointserve.datasets import open_labelled_dataset
from pointserve.errors import InvalidInput
from pointserve.formats import list_cloud_files
from pointserve.formats.writers import ply
from pointserve_segmentation.datasets import open_dataset

ROWS = np.random.default_rng(0).uniform(1, 9, (4, 5)).astype(np.float32)
XYZ = dict(zip("xyz", ROWS.T, strict=False))


def load_labels(root, classes):
    (root / "classes.txt").write_text(classes)
    dataset = open_labelled_dataset(root, None, True)
    return dataset.classes, [sample.read().labels.tolist() for sample in dataset.samples]


def test_labels_are_found_by_field_name_in_any_format(tmp_path):
    (tmp_path / "a.ply").write_bytes(ply.encode_ply(XYZ | {"scalar_Classification": np.float32([0, 1, np.nan, 1])}))
    (tmp_path / "b.csv").write_text("X;Y;Z;Class\n1;2;3;1\n4;5;6;0\n")
    ROWS.tofile(tmp_path / "c.pcd.bin")
    np.uint8([1, 1, 0, 0]).tofile(tmp_path / "c_lidarseg.bin")
    assert load_labels(tmp_path, "a\nb\n") == (["a", "b"], [[0, 1, -1, 1], [1, 0], [1, 1, 0, 0]])


def test_classes_file_sets_codes_and_label_field(tmp_path):
    las = laspy.create(point_format=1)
    las.x, las.y, las.z, las.classification, las.user_data = *XYZ.values(), [2, 5, 1, 3], [1, 1, 0, 0]
    las.write(tmp_path / "a.las")
    assert load_labels(tmp_path, "ground = 2\ntall plant = 3, 4, 5") == (["ground", "tall plant"], [[0, 1, -1, 1]])
    assert open_labelled_dataset(tmp_path, None, True).label_ids == [2, 3]
    assert load_labels(tmp_path, "field: User Data\na\nb") == (["a", "b"], [[1, 1, 0, 0]])
    for classes, cause in [
        ("a\nb", "ground = 2"),
        ("a = 2\nb", "every class or to none"),
        ("a = 2\nb = 2", "one class"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            load_labels(tmp_path, classes)


def test_sidecar_files_are_not_listed_as_clouds(tmp_path):
    for name in ("poses.txt", "gt_poses.csv", "calib.txt", "scan.txt"):
        np.savetxt(tmp_path / name, ROWS)
    (tmp_path / "notes.txt").write_text("Recorded on 3 May\n")
    (tmp_path / "speeds.csv").write_text("time,left,right\n0.1,2.5,2.5\n")
    assert list_cloud_files(tmp_path) == [tmp_path / "scan.txt"]
    (tmp_path / "bad.csv").write_text("X;Y;Z\n1.234,5;2;3\n")
    ROWS.tofile(tmp_path / "a.bin")
    assert list_cloud_files(tmp_path) == [tmp_path / "a.bin", tmp_path / "bad.csv"]


def test_s3dis_holds_out_area_5(tmp_path):
    for area in ("Area_1", "Area_5"):
        (directory := tmp_path / area / "office_1/Annotations").mkdir(parents=True)
        (directory / "chair_1.txt").write_text("1 2 3 10 20 30\n4 5 6 40\x1050 60\n")
        (directory / "chair_2.txt").write_text("7 8 9 1 2 3\n")
        (directory / "stairs_1.txt").write_text("0 0 0 1 2 3\n")
    training, test = (open_labelled_dataset(tmp_path, None, is_training) for is_training in (True, False))
    assert (training.splits, test.splits) == (["Area_1"], ["Area_5"])
    cloud, labels, instances = test.samples[0].read()
    assert [test.classes[label] for label in labels] == ["chair", "chair", "chair", "clutter"]
    assert instances.tolist() == [0, 0, 1, 2] and cloud.rgb[1].tolist() == [40, 50, 60]


def test_scannet_native_layout_is_loaded(data):
    dataset = open_labelled_dataset(data / "native/scannet", None, True)
    (scene,) = dataset.samples
    cloud, labels, instances = scene.read()
    assert len(cloud) == len(labels) == len(instances) == 81_369 and cloud.rgb.std() > 20
    floor, bed = (cloud.xyz[labels == dataset.classes.index(name), 2] for name in ("floor", "bed"))
    assert np.percentile(floor, 95) < 0.2 < np.median(bed) < 1.2
    assert all(len(np.unique(labels[instances == instance_id])) == 1 for instance_id in np.unique(instances))


def test_nuscenes_native_layout_is_split_by_scene(tmp_path):
    tables = {
        "scene": [{"token": f"s{i}", "name": f"scene-{number:04}"} for i, number in enumerate((3, 1, 2))],
        "sample": [{"token": f"k{i}", "scene_token": f"s{i}"} for i in range(3)],
        "sample_data": [{"token": f"d{i}", "sample_token": f"k{i % 3}", "filename": f"{i}.pcd.bin"} for i in range(4)],
        "lidarseg": [{"sample_data_token": f"d{i}", "filename": f"d{i}_lidarseg.bin"} for i in range(3)],
    }
    (tmp_path / "v1.0-mini").mkdir()
    for name, rows in tables.items():
        (tmp_path / f"v1.0-mini/{name}.json").write_text(json.dumps(rows))
    for i in range(4):
        ROWS.tofile(tmp_path / f"{i}.pcd.bin")
        np.uint8([24, 3, 31, 0]).tofile(tmp_path / f"d{i}_lidarseg.bin")
    splits = [open_dataset(tmp_path, *arguments) for arguments in ((None, True), (None, False), ("scene-0002", False))]
    assert ["".join(scan.path.name[0] for scan in split.samples) for split in splits] == ["12", "0", "2"]
    names = [*splits[0].classes, None]
    assert [names[i] for i in splits[0].samples[0].read().labels] == ["driveable_surface", "pedestrian", None, None]
