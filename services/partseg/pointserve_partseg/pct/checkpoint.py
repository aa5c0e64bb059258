"""Conversion of the released ModelNet40 classifier's checkpoint."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from pointserve.errors import InvalidInput
from pointserve.nn.checkpoints import BATCH_NORM_KEYS, read_checkpoint
from pointserve_partseg.pct.config import PAPER_CONFIG
from pointserve_partseg.pct.network import ATTENTION_LAYER_COUNT, PctNetwork

MODELNET40_CLASSES = """
airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser flower_pot
glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant radio range_hood sink sofa stairs
stool table tent toilet tv_stand vase wardrobe xbox
""".split()  # noqa: SIM905


def read_network(path: Path) -> PctNetwork:
    state_dict = {str(key).removeprefix("module."): value for key, value in read_checkpoint(path).items()}
    network = PctNetwork(replace(PAPER_CONFIG, as_given=True), "classify", len(MODELNET40_CLASSES))
    try:
        network.load_state_dict(dict(_convert_state_dict(state_dict)))
    except KeyError as error:
        raise InvalidInput(f"{path} is not the released PCT classifier: it has no tensor {error.args[0]}") from None
    except RuntimeError as error:
        raise InvalidInput(f"{path} does not have the tensor shapes of the released PCT classifier: {error}") from None
    return network.eval()


def _convert_state_dict(state_dict: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    def get_matrix(source_key: str) -> Tensor:
        return state_dict[f"{source_key}.weight"].flatten(1).T

    def convert_norm(target_key: str, source_key: str) -> Iterator[tuple[str, Tensor]]:
        return ((f"{target_key}.norm.{name}", state_dict[f"{source_key}.{name}"]) for name in BATCH_NORM_KEYS)

    def convert_dense(target_key: str, source_key: str, norm_key: str | None = None) -> Iterator[tuple[str, Tensor]]:
        yield f"{target_key}.weight", get_matrix(source_key)
        if f"{source_key}.bias" in state_dict:
            yield f"{target_key}.bias", state_dict[f"{source_key}.bias"]
        yield from convert_norm(target_key, norm_key) if norm_key else ()

    for i in range(2):
        group = f"gather_local_{i}"
        yield from convert_dense(f"stem.{i}", f"conv{i + 1}", f"bn{i + 1}")
        yield from convert_dense(f"lead.{i}", f"pt_last.conv{i + 1}", f"pt_last.bn{i + 1}")
        yield from zip(
            (f"groups.{i}.difference", f"groups.{i}.centre"), get_matrix(f"{group}.conv1").chunk(2), strict=True
        )
        yield from convert_norm(f"groups.{i}", f"{group}.bn1")
        yield from convert_dense(f"groups.{i}.second", f"{group}.conv2", f"{group}.bn2")
    for i in range(ATTENTION_LAYER_COUNT):
        layer = f"pt_last.sa{i + 1}"
        if not torch.equal(get_matrix(f"{layer}.q_conv"), get_matrix(f"{layer}.k_conv")):
            raise RuntimeError("its queries and keys do not share their weights")
        yield f"attention.{i}.query", get_matrix(f"{layer}.q_conv")
        yield from convert_dense(f"attention.{i}.value", f"{layer}.v_conv")
        yield from convert_dense(f"attention.{i}.out", f"{layer}.trans_conv", f"{layer}.after_norm")
    yield from convert_dense("fuse", "conv_fuse.0", "conv_fuse.1")
    yield from convert_dense("first", "linear1", "bn6")
    yield from convert_dense("second", "linear2", "bn7")
    yield from convert_dense("classify", "linear3")
