"""Prompt validation and model selection."""

import pytest

from pointserve.errors import InvalidInput, NotFound
from pointserve.models.card import Card
from pointserve.schemas import parse_options
from pointserve_partseg.partslip.prompt import split_prompt
from pointserve_partseg.task import PARTS
from tests.support.servers import run_pointserve_cli


def test_split_prompt_keeps_order_and_spelling():
    assert split_prompt(" Lid,,door \n handle, LID ,") == ["Lid", "door handle"]
    assert split_prompt("\u76d6\u5b50\uff0c\u0440\u0443\u0447\u043a\u0430") == [
        "盖子",
        "\u0440\u0443\u0447\u043a\u0430",
    ]
    assert len(split_prompt(",".join(f"{n:064}" for n in range(32)))) == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ""}, "names no part"),
        ({"prompt": " , ,"}, "names no part"),
        ({"prompt": "x" * 65}, "the limit is 64"),
        ({"prompt": ",".join(map(str, range(33)))}, "the limit is 32"),
        ({"prompt": "lid," * 2000}, "the limit is 4,096"),
        ({"prompt": "lid\0"}, "control character"),
        ({"prompt": "lid", "category": "mug"}, "one or the other"),
    ],
)
def test_invalid_prompt_is_rejected(options, message):
    with pytest.raises(InvalidInput, match=message):
        parse_options(PARTS.options, options)


def test_default_model_is_selected_by_options():
    def make_card(architecture, base=None):
        return Card(task="parts", architecture=architecture, base=base, training_data="", licence="", network={})

    cards = {"pct": make_card("pct"), "mugs": make_card("partslip", "partslip"), "partslip": make_card("partslip")}

    def select_model(default, available_cards=cards, **options):
        return PARTS.select_default_model(parse_options(PARTS.options, options), available_cards, default)

    assert [select_model("pct"), select_model("pct", category="mug"), select_model("pct", prompt="lid")] == [
        "pct",
        "pct",
        "partslip",
    ]
    assert [select_model("mugs"), select_model("mugs", category="mug"), select_model("mugs", prompt="lid")] == [
        "mugs",
        "pct",
        "mugs",
    ]
    assert select_model("partslip") == "pct"
    with pytest.raises(NotFound, match="pointserve models pull partslip"):
        select_model("pct", {"pct": cards["pct"]}, prompt="lid")


def test_pull_rejects_unknown_name_and_invalid_source(tmp_path):
    assert "available: partslip" in run_pointserve_cli("models", "pull", "glip", "--models", tmp_path, ok=False).stderr
    for name in ("model.safetensors", "vocab.json", "merges.txt"):
        (tmp_path / name).write_text("{}")
    process = run_pointserve_cli(
        "models", "pull", "partslip", "--from", tmp_path, "--models", tmp_path / "models", ok=False
    )
    assert "is not a copy of" in process.stderr and not (tmp_path / "models/partslip").exists()
