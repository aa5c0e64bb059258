"""Train the up-axis network on shapes whose up axis is known, and overwrite model.onnx:

python -m pointserve_partseg.preprocessing.up_axis.training \\
    --z modelnet40/train/* --y shapenetpart/train/* parts/*/train
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pointserve.cloud import Array
from pointserve.datasets.base import read_dataset_file, require_cloud_files
from pointserve.geometry.transforms import TO_Z_UP, transform_points
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve.nn.export import DenseExportSpec
from pointserve.runtime.malloc import configure_malloc
from pointserve.training.config import TrainingConfig
from pointserve.training.loop import OptimizerConfig, run_training_loop
from pointserve_partseg.preprocessing.batching import stack_inputs
from pointserve_partseg.preprocessing.normalization import normalize_shape
from pointserve_partseg.preprocessing.up_axis.estimator import ONNX_PATH
from pointserve_partseg.preprocessing.up_axis.inputs import DIRECTIONS, VOXEL_SIZE, build_inputs
from pointserve_partseg.preprocessing.up_axis.network import UpAxisNetwork
from pointserve_partseg.preprocessing.up_axis.training.batch_sampler import BatchSampler

STEP_COUNT = 9000
HOLD_OUT_INTERVAL = 10  # every tenth shape of a directory is held out
UP_INDEX = DIRECTIONS.index("z")


class UpAxisLoss(nn.Module):
    def __init__(self, network: UpAxisNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"up": -functional.log_softmax(self.network(batch)["logits"].float(), 1)[:, UP_INDEX].mean()}


def train_network(up_by_directory: dict[Path, str]) -> None:
    """Train on one directory per category. Small categories are oversampled."""
    shapes, sampling_weights, held_out = [], [], []
    for directory, up in up_by_directory.items():
        category_shapes = [_read_z_up_shape(path, up) for path in require_cloud_files(directory)]
        held_out += category_shapes[HOLD_OUT_INTERVAL - 1 :: HOLD_OUT_INTERVAL]
        del category_shapes[HOLD_OUT_INTERVAL - 1 :: HOLD_OUT_INTERVAL]
        shapes += category_shapes
        sampling_weights += [len(category_shapes) ** -0.7 for _ in category_shapes]
    sampler = BatchSampler(shapes, np.divide(sampling_weights, sum(sampling_weights)))

    torch.manual_seed(0)
    network = UpAxisNetwork()
    with tempfile.TemporaryDirectory() as temporary_directory:
        config = TrainingConfig(
            Path(temporary_directory), Path(temporary_directory, "up-axis"), minutes=600, steps=STEP_COUNT
        )
        run_training_loop(UpAxisLoss(network), sampler, config, OptimizerConfig(optimiser="muon", rate=0.006))
    inputs = [build_inputs(voxel_downsample(xyz, VOXEL_SIZE)) for xyz in held_out]
    export_spec = DenseExportSpec(network.cpu(), stack_inputs(inputs[:1]), {}, [{}])
    export_spec.verify_onnx(content := export_spec.to_onnx().SerializeToString())
    ONNX_PATH.write_bytes(content)
    logits = network({name: torch.from_numpy(values) for name, values in stack_inputs(inputs).items()})["logits"]
    print(f"held-out accuracy over six directions: {(logits.argmax(1) == UP_INDEX).float().mean():.1%}")


def _read_z_up_shape(path: Path, up: str) -> Array:
    return transform_points(normalize_shape(read_dataset_file(path)).surface_xyz, TO_Z_UP[up])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for axis in "yz":
        parser.add_argument(f"--{axis}", type=Path, nargs="+", default=[], help=f"directories of shapes with {axis} up")
    configure_malloc()
    train_network({path: axis for axis, paths in vars(parser.parse_args()).items() for path in paths})
