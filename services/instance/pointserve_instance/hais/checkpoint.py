"""Importing the released ScanNet checkpoint, or SoftGroup's conversion of it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from pointserve.errors import InvalidInput
from pointserve.nn.checkpoints import BATCH_NORM_KEYS, read_checkpoint
from pointserve_instance.hais.config import PAPER_NETWORK_CONFIG, ClassStatistics, ModelConfig
from pointserve_instance.hais.network import HaisNetwork

StateEntries = Iterator[tuple[str, Tensor]]

# The released code's statistics, for ScanNet's classes after wall and floor.
_MEAN_POINT_COUNTS = (
    *(3917, 12056, 2303, 8331, 3948, 3166, 5629, 11719, 1003),
    *(3317, 4912, 10221, 3889, 4136, 2120, 945, 3967, 2589),
)
_MEAN_RADII_M = (
    *(0.7047688, 1.1732690, 0.3964404, 1.0115166, 0.7260155, 0.8674974, 0.8374931, 1.0454154, 0.3287946),
    *(1.1954566, 0.8628818, 1.0416288, 0.6602698, 0.8541364, 0.3805529, 0.3011879, 0.7420872, 0.4474269),
)
RELEASED_CONFIG = ModelConfig(
    size=replace(PAPER_NETWORK_CONFIG, as_released=True),
    usual=[None, None, *map(ClassStatistics, _MEAN_POINT_COUNTS, _MEAN_RADII_M)],
)
_SOFTGROUP_MODULE_NAMES = {
    "tiny_unet": "intra_ins_unet",
    "tiny_unet_outputlayer": "intra_ins_outputlayer",
    "iou_score_linear": "score_linear",
}


def read_network(path: Path) -> HaisNetwork:
    content = read_checkpoint(path)
    content = content["net"] if isinstance(content.get("net"), dict) else content
    source_state = {
        str(key).removeprefix("module."): value for key, value in content.items() if isinstance(value, Tensor)
    }
    if "iou_score_linear.weight" in source_state:
        source_state = dict(_convert_softgroup_state(source_state))
    network = HaisNetwork(RELEASED_CONFIG.size, len(RELEASED_CONFIG.usual))
    try:
        network.load_state_dict(dict(_StateDictConverter(source_state).convert_network()))
    except KeyError as error:
        raise InvalidInput(f"{path} is not the released HAIS model: it has no tensor {error.args[0]}") from None
    except (RuntimeError, IndexError) as error:
        cause = str(error).strip().splitlines()[-1].strip()
        raise InvalidInput(f"{path} does not match the released HAIS model's tensor shapes: {cause}") from None
    return network.eval()


def _convert_softgroup_state(softgroup_state: dict[str, Tensor]) -> StateEntries:
    """Convert to the released layout. SoftGroup renames three modules, and puts each kernel's output axis first."""
    for key, value in softgroup_state.items():
        module, _, rest = key.partition(".")
        released_module = _SOFTGROUP_MODULE_NAMES.get(module, module)
        yield f"{released_module}.{rest}", value.movedim(0, -1) if value.ndim == 5 else value


class _StateDictConverter:
    """Yields `HaisNetwork` state entries under `prefix`, from the released checkpoint's entries under `key`."""

    def __init__(self, source_state: dict[str, Tensor]) -> None:
        self.source_state = source_state

    def convert_network(self) -> StateEntries:
        yield "backbone.stem.weight", self.convert_kernel("input_conv.0")
        yield from self.convert_level("backbone.unet", "unet", len(PAPER_NETWORK_CONFIG.widths))
        yield from self.convert_batch_norm("backbone.end", "output_layer.0")
        for head in ("semantic", "offset"):
            yield from self.convert_linear(f"backbone.{head}.0", f"{head}_linear.0")
            yield from self.convert_batch_norm(f"backbone.{head}.0.after", f"{head}_linear.1")
            yield from self.convert_linear(f"backbone.{head}.1", f"{head}_linear.3")
        yield from self.convert_level("refiner.unet", "intra_ins_unet", 2)
        yield from self.convert_batch_norm("refiner.end", "intra_ins_outputlayer.0")
        yield from self.convert_linear("refiner.mask.0", "mask_linear.0")
        yield from self.convert_linear("refiner.mask.1", "mask_linear.2")
        yield from ((f"score.{name}", self.source_state[f"score_linear.{name}"]) for name in ("weight", "bias"))

    def convert_level(self, prefix: str, key: str, level_count: int) -> StateEntries:
        for i in range(2):
            yield from self.convert_block(f"{prefix}.head.{i}", f"{key}.blocks.block{i}.conv_branch")
        if level_count == 1:
            return
        for norm, conv, name in (("leave", "down", "conv"), ("back", "up", "deconv")):
            yield from self.convert_batch_norm(f"{prefix}.{norm}", f"{key}.{name}.0")
            yield f"{prefix}.{conv}.weight", self.convert_kernel(f"{key}.{name}.2")
        yield from self.convert_level(f"{prefix}.inner", f"{key}.u", level_count - 1)
        yield from self.convert_skip_block(f"{prefix}.join", f"{key}.blocks_tail.block0")
        yield from self.convert_block(f"{prefix}.tail.0", f"{key}.blocks_tail.block1.conv_branch")

    def convert_block(self, prefix: str, key: str) -> StateEntries:
        yield from self.convert_batch_norm(f"{prefix}.start", f"{key}.0")
        yield f"{prefix}.first.weight", self.convert_kernel(f"{key}.2")
        yield from self.convert_batch_norm(f"{prefix}.first.after", f"{key}.3")
        yield f"{prefix}.second.weight", self.convert_kernel(f"{key}.5")

    def convert_skip_block(self, prefix: str, key: str) -> StateEntries:
        for half in range(2):
            for name, value in self.convert_batch_norm(f"{prefix}.start.{half}", f"{key}.conv_branch.0"):
                yield name, value.chunk(2)[half] if value.ndim else value
            yield f"{prefix}.first.{half}.weight", self.convert_kernel(f"{key}.conv_branch.2").chunk(2, 1)[half]
            yield f"{prefix}.direct.{half}.weight", self.convert_kernel(f"{key}.i_branch.0").chunk(2, 1)[half]
        yield from self.convert_batch_norm(f"{prefix}.middle", f"{key}.conv_branch.3")
        yield f"{prefix}.second.weight", self.convert_kernel(f"{key}.conv_branch.5")

    def convert_kernel(self, key: str) -> Tensor:
        return self.source_state[f"{key}.weight"].flatten(0, 2)

    def convert_linear(self, prefix: str, key: str) -> StateEntries:
        yield f"{prefix}.weight", self.source_state[f"{key}.weight"].T[None]
        yield f"{prefix}.bias", self.source_state[f"{key}.bias"]

    def convert_batch_norm(self, prefix: str, key: str) -> StateEntries:
        return ((f"{prefix}.{name}", self.source_state[f"{key}.{name}"]) for name in BATCH_NORM_KEYS)
