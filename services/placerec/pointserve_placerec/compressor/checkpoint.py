"""Importing DEPOCO's released weights: enc_best.pth and dec_best.pth."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pointserve.errors import InvalidInput
from pointserve.nn.checkpoints import BATCH_NORM_KEYS, read_checkpoint
from pointserve_placerec.compressor.config import DEPOCO_CONFIGS, CompressorConfig
from pointserve_placerec.compressor.network import CompressorNetwork

# Layer names within a block: this network's, mapped to the checkpoint's.
_LINEAR_KEYS = {"before": "preactivation.0", "after": "post_layer.2", "shortcut": "shortcut.0"}
_NORM_KEYS = {"before.norm": "preactivation.1", "norm": "post_layer.0", "after.norm": "post_layer.3"}
_NORM_KEYS |= {"shortcut.norm": "shortcut.1"}
_UPSAMPLING_KEYS = {"moves.0": "transl_nn.0", "moves.1": "transl_nn.2", "features.0": "feature_nn.0"}
_UPSAMPLING_KEYS |= {"features.1": "feature_nn.2"}


def read_depoco(path: Path) -> tuple[str, CompressorNetwork]:
    """Return the variant (e0 to e3) and the network. `path` is the checkpoint directory or either of its files."""
    directory = path if path.is_dir() else path.parent
    name = "enc_best.pth" if path.is_dir() else path.name.replace("dec", "enc", 1)
    if "enc" not in name:
        raise InvalidInput(
            f"{path} is not a DEPOCO checkpoint; pass the directory that holds enc_best.pth and dec_best.pth"
        )
    encoder, decoder = (read_checkpoint(directory / file_name) for file_name in (name, name.replace("enc", "dec", 1)))
    try:
        variant = _detect_variant(encoder, decoder, directory.resolve().name)
        network = CompressorNetwork(DEPOCO_CONFIGS[variant])
        network.load_state_dict(_convert_state_dict(encoder, decoder, network))
    except (KeyError, IndexError, RuntimeError, AttributeError) as error:
        raise InvalidInput(f"{directory} does not hold one of DEPOCO's e0 to e3: {str(error)[:200]}") from None
    return variant, network.eval()


def _detect_variant(encoder: dict[str, Any], decoder: dict[str, Any], directory_name: str) -> str:
    def is_compatible(config: CompressorConfig) -> bool:
        radius = float(encoder["blocks.0.2.kp_conv.kernel_points"].abs().max()) * 3**0.5 * config.unit
        child_count = len(decoder["blocks.0.0.transl_nn.2.bias"]) // 3
        return child_count == config.children[0] and abs(radius - config.radii[2]) < 0.01

    variants = [name for name, config in DEPOCO_CONFIGS.items() if is_compatible(config)]
    if len(variants) > 1 and len(variants := [name for name in variants if name in directory_name]) != 1:
        raise InvalidInput("the weights of e2 and e3 have identical shapes; put them in a directory named e2 or e3")
    return variants[0]


def _convert_state_dict(
    encoder: dict[str, Any], decoder: dict[str, Any], network: CompressorNetwork
) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    expected_state = network.state_dict()

    def copy_linear(target_key: str, source: dict[str, Any], source_key: str) -> None:
        if f"{target_key}.weight" in expected_state:
            state[f"{target_key}.weight"] = source[f"{source_key}.weight"].T
            state[f"{target_key}.bias"] = source[f"{source_key}.bias"]

    for i in range(3):
        state[f"encoder.blocks.{i}.kernel"] = torch.flatten(encoder[f"blocks.0.{i}.kp_conv.weights"], 0, 1)
        for target_key, source_key in _LINEAR_KEYS.items():
            copy_linear(f"encoder.blocks.{i}.{target_key}", encoder, f"blocks.0.{i}.{source_key}")
        for target_key, source_key in _NORM_KEYS.items():
            if f"encoder.blocks.{i}.{target_key}.weight" in expected_state:
                state |= {
                    f"encoder.blocks.{i}.{target_key}.{suffix}": encoder[f"blocks.0.{i}.{source_key}.{suffix}"]
                    for suffix in BATCH_NORM_KEYS
                }
    for i in range(4):
        for target_key, source_key in _UPSAMPLING_KEYS.items():
            copy_linear(f"decoder.blocks.{i}.{target_key}", decoder, f"blocks.0.{i}.{source_key}")
    copy_linear("encoder.head", encoder, "blocks.1.blocks.0")
    copy_linear("decoder.correction", decoder, "blocks.1.blocks.0")
    return state
