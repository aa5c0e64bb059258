"""The `commercial_use` and `asprs_codes` that training writes."""

from dataclasses import replace

import laspy
import numpy as np
import pytest

from pointserve.datasets import open_labelled_dataset
from pointserve.datasets.base import UNDECLARED_LICENCE
from pointserve.errors import InvalidInput
from pointserve.formats import read_cloud
from pointserve.formats.writers.las import encode_las
from pointserve.models.folder import Model
from pointserve.training.config import TrainingConfig
from tests.formats.results import CARD
from tests.formats.samples import serialize_las
from tests.formats.writers.test_las_deliverable import POINT_COUNT, make_card, make_card_result


def build_tile():
    las = laspy.create(point_format=6)
    las.x, las.y, las.z = np.random.default_rng(0).uniform(0, 50, (3, POINT_COUNT))
    las.classification = np.resize([2, 5, 64], POINT_COUNT)
    return las


@pytest.mark.parametrize(
    ("is_base_commercial", "flag", "licence", "expected"),
    [
        (None, None, UNDECLARED_LICENCE, False),
        (None, True, "CC0", True),
        (True, None, UNDECLARED_LICENCE, True),
        (True, None, "ScanNet's terms of use", False),
        (True, False, UNDECLARED_LICENCE, False),
        (False, True, "CC0", False),
    ],
)
def test_commercial_use_follows_the_base_model_and_the_data(tmp_path, is_base_commercial, flag, licence, expected):
    config = TrainingConfig(tmp_path, tmp_path / "model", minutes=1, commercial_use=flag)
    if is_base_commercial is not None:
        base_card = CARD.model_copy(update={"commercial_use": is_base_commercial})
        config = replace(config, start_from=Model(tmp_path / "base", base_card))
    assert config.get_card_metadata(1, "", licence)["commercial_use"] is expected


def test_card_gets_the_codes_of_classes_txt(tmp_path):
    (tmp_path / "classes.txt").write_text("road = 2\nbuilding = 5, 6\ncar = 64, 65\n")
    build_tile().write(tmp_path / "a.las")
    dataset, config = open_labelled_dataset(tmp_path, None, True), TrainingConfig(tmp_path, tmp_path / "model", 1)
    for directory in (config.output_directory, config.checkpoint_directory):
        directory.mkdir()
    config.finalize_model(Model(config.output_directory, CARD), dataset)
    assert Model.open(config.output_directory).card.asprs_codes == [2, 6, 64]


def test_airborne_output_is_ground_truth_only_once_edited(tmp_path):
    (tmp_path / "classes.txt").write_text("ground = 2\nbuilding = 6\n")
    card = make_card([2, 6])
    content = encode_las(make_card_result(card), read_cloud(serialize_las(build_tile())), False, card)
    (path := tmp_path / "a.las").write_bytes(content)
    (sample,) = open_labelled_dataset(tmp_path, None, True).samples
    with pytest.raises(InvalidInput, match="unedited output"):
        sample.read()
    las = laspy.read(content)
    las.classification[0] = 6
    las.write(path)
    assert sample.read().labels[:3].tolist() == [1, 1, 0]
