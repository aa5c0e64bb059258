"""Converts the released 2DPASS checkpoints to `TwoDPassNetwork` weights."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from pointserve.errors import InvalidInput
from pointserve.nn.checkpoints import BATCH_NORM_KEYS, read_checkpoint
from pointserve_segmentation.twodpass.config import NETWORK_CONFIGS, NetworkConfig
from pointserve_segmentation.twodpass.network import TwoDPassNetwork


def read_network(path: Path) -> tuple[TwoDPassNetwork, NetworkConfig]:
    content = read_checkpoint(path)
    state = content.get("state_dict", content)
    released_state = {
        key.removeprefix("model_3d."): value for key, value in state.items() if str(key).startswith("model_3d.")
    }
    try:
        class_count, width = (
            len(released_state["classifier.2.weight"]),
            len(released_state["voxel_3d_generator.PPmodel.0.weight"]),
        )
        stage_count = len({match[1] for key in released_state if (match := re.match(r"spv_enc\.(\d+)\.", key))})
        if class_count not in (17, 20) or stage_count not in (4, 6):
            raise InvalidInput(
                f"{path} has {class_count} classes and {stage_count} stages; the released models have 20 classes "
                "(SemanticKITTI) or 17 (nuScenes), and 4 or 6 stages"
            )
        config = NETWORK_CONFIGS["kitti-large" if class_count == 20 else "nuscenes-large"]
        config = replace(config, width=width, scales=config.scales[:stage_count])
        network = TwoDPassNetwork(config, class_count)
        network.load_state_dict(dict(_convert_state_dict(released_state, width, stage_count)))
    except KeyError as missing:
        raise InvalidInput(f"{path} is not a 2DPASS checkpoint: it has no tensor model_3d.{missing.args[0]}") from None
    except RuntimeError as error:
        raise InvalidInput(f"{path} has tensor shapes that do not match 2DPASS: {error}") from None
    return network.eval(), config


def _convert_state_dict(
    released_state: dict[str, Tensor], width: int, stage_count: int
) -> Iterator[tuple[str, Tensor]]:
    def convert_linear(target: str, key: str, part: int | None = None) -> Iterator[tuple[str, Tensor]]:
        """`part` selects one input of a layer on a concatenation; the first part keeps the bias."""
        matrix = released_state[f"{key}.weight"].T
        yield f"{target}.weight", (matrix if part is None else matrix[part * width : (part + 1) * width])[None]
        if not part:
            yield f"{target}.bias", released_state[f"{key}.bias"]

    def convert_batch_norm(target: str, key: str) -> Iterator[tuple[str, Tensor]]:
        return ((f"{target}.{name}", released_state[f"{key}.{name}"]) for name in BATCH_NORM_KEYS)

    yield from convert_linear("stem_points", "voxel_3d_generator.PPmodel.0")
    yield from convert_linear("stem_voxels", "voxel_3d_generator.PPmodel.2")
    yield from convert_linear("classify", "classifier.2")
    for i in range(stage_count):
        stage, point_encoder = f"stages.{i}", f"spv_enc.{i}.p_enc"
        for j in range(2):
            for target, layers, index in (
                ("first", "layers", 0),
                ("second", "layers", 3),
                ("shortcut", "layers_in", 0),
            ):
                name, key = f"{stage}.blocks.{j}.{target}", f"spv_enc.{i}.v_enc.{j}.{layers}"
                yield f"{name}.weight", _convert_kernel(released_state[f"{key}.{index}.weight"], width)
                yield from convert_batch_norm(f"{name}.after", f"{key}.{index + 1}")
        for k in range(3):
            yield from convert_linear(f"{stage}.context.{k}", f"{point_encoder}.PPmodel.{3 * k}")
            if k:
                yield from convert_batch_norm(f"{stage}.context.{k}.before", f"{point_encoder}.PPmodel.{3 * k - 1}")
        yield from convert_linear(f"{stage}.own", f"{point_encoder}.layer_in.0")
        yield from convert_linear(f"{stage}.mix_own", f"{point_encoder}.layer_out.0", part=0)
        yield from convert_linear(f"{stage}.mix_context", f"{point_encoder}.layer_out.0", part=1)
        yield from convert_linear(f"{stage}.out", f"{point_encoder}.layer_out.2")
        yield from convert_linear(f"head.{i}", "classifier.0", part=i)


def _convert_kernel(weight: Tensor, width: int) -> Tensor:
    """Return the weight as (kernel volume, in, out), with x as the slowest axis."""
    if weight.numel() == width * width:  # spconv reads a 1³ kernel's memory as (in, out), whatever its shape
        return weight.reshape(1, width, width)
    # GPU builds of spconv store (out, z, y, x, in), and CPU builds of 2.1 store (z, y, x, out, in).
    axes = (3, 2, 1, 4, 0) if weight.shape[0] == width else (2, 1, 0, 4, 3)
    return weight.permute(axes).reshape(-1, width, width)
