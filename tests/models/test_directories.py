import json
import shutil

import pytest

from pointserve.errors import InvalidInput, NotFound, PointserveError
from pointserve.models.folder import Model, get_unused_model_path
from pointserve.models.repository import ModelRepository, get_bundled_directory
from tests.support.networks import NESTED_CONFIG, make_random_network, write_test_model


@pytest.fixture
def model_copy(starter, tmp_path):
    return shutil.copytree(starter.path, tmp_path / "a-copy")


def test_added_model_is_default_only_if_selected(starter, model_copy):
    assert ModelRepository([model_copy.parent]).select_model("segment").name == starter.name
    assert ModelRepository([model_copy.parent], defaults={"segment": "a-copy"}).select_model("segment").name == "a-copy"
    assert list(ModelRepository([model_copy], bundled=False).models) == ["a-copy"]
    with pytest.raises(NotFound, match="a-copy"):
        ModelRepository([model_copy.parent], defaults={"segment": "nope"})


def test_modified_weights_are_rejected(model_copy):
    weights = model_copy / "1/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"abcd")
    with pytest.raises(InvalidInput, match="damaged"):
        Model.open(model_copy).load_weights()


@pytest.mark.parametrize(("change", "cause"), [({"format": 2}, "upgrade"), ({"classes": ["one"]}, "same length")])
def test_invalid_card_is_rejected_with_cause(model_copy, change, cause):
    (model_copy / "card.json").write_text(json.dumps(json.loads((model_copy / "card.json").read_text()) | change))
    with pytest.raises(InvalidInput, match=cause):
        Model.open(model_copy)


@pytest.mark.parametrize("name", ["../up", "a/b", "", ".hidden", "a b", "a\n"])
def test_model_name_rejects_paths_and_whitespace(tmp_path, name):
    with pytest.raises(InvalidInput):
        get_unused_model_path(tmp_path, name)


def test_export_that_differs_from_torch_is_not_written(tmp_path):
    network = make_random_network(NESTED_CONFIG)
    network.classify.register_forward_hook(lambda _layer, _inputs, output: output + 1)  # hidden from the trace
    with pytest.raises(PointserveError, match="differs from torch"):
        write_test_model(network, tmp_path / "wrong")
    assert list(tmp_path.iterdir()) == []


def test_bundled_models_are_small_and_state_their_licence():
    assert sum(path.stat().st_size for path in get_bundled_directory().rglob("*")) < 20e6
    for model in ModelRepository().models.values():
        assert ("non-commercial" in model.card.licence) != model.card.commercial_use
        assert model.card.command.startswith("pointserve train")
