"""Writes trained or imported networks as a model directory."""

import hashlib
import io
import json
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from safetensors.numpy import save
from torch import Tensor, nn

from pointserve.cloud import Array
from pointserve.engines import EngineConfig
from pointserve.engines.cpu.engine import CpuEngine
from pointserve.engines.onnx.dense import BUCKETS_METADATA_KEY, DenseEngine
from pointserve.engines.onnx.dynamic import DynamicLowering
from pointserve.engines.onnx.engine import OnnxEngine
from pointserve.engines.onnx.graph import IR_VERSION, OPSET, StoredWeights
from pointserve.errors import InvalidInput, PointserveError
from pointserve.models.card import Card
from pointserve.models.folder import PLAN_ADAPTER, WEIGHTS_FILE, Model, get_unused_model_path, write_card
from pointserve.models.triton_files import write_triton_files
from pointserve.nn.trace import trace_network
from pointserve.runtime.compute_pool import ComputePool
from pointserve.sparse.grid_spec import GridSpec

RELATIVE_TOLERANCE = 1e-3  # of the largest absolute value in an output


@dataclass(frozen=True)
class SparseExportSpec:
    """A module built from the operations in `layers`, which maps index tables to a tensor or a tuple of tensors."""

    module: nn.Module
    sample: Mapping[str, Array]
    grid_spec: GridSpec | None = None  # None if the pipeline builds the tables with the sorted builder

    def write_files(self, model: Model, name: str, root_module: nn.Module) -> None:
        """Write the network's plan and ONNX graph, and check both against torch on `sample`."""
        operator_graph = trace_network(self.module, self.grid_spec, root_module, self.sample["features"].shape[1])
        weights = model.load_weights()
        model.get_plan_path(name).write_bytes(
            PLAN_ADAPTER.dump_json(operator_graph, exclude_defaults=True, by_alias=True)
        )
        lowering = DynamicLowering(operator_graph, weights, StoredWeights(model.path / WEIGHTS_FILE))
        model.get_onnx_path(name).write_bytes(lowering.build_model().SerializeToString())
        expected = self.module(_to_tensors(self.sample))
        for engine in (OnnxEngine(model, ComputePool(), name), CpuEngine(model.plan(name), weights, ComputePool())):
            expected_outputs = expected if isinstance(expected, tuple) else [expected]
            for actual, reference in zip(engine.run_network(dict(self.sample)), expected_outputs, strict=True):
                _check_output(engine.name, actual, reference)


@dataclass(frozen=True)
class DenseExportSpec:
    """A module that maps a dictionary of tensors to another."""

    module: nn.Module
    sample: Mapping[str, Array]
    dynamic_axes: Mapping[str, str]  # by input or output name, the name of its first dimension if that is dynamic
    buckets: Sequence[Mapping[str, int]]  # the sizes that GPU engines pad those dimensions to, smallest first

    def to_onnx(self) -> onnx.ModelProto:
        """Export the module, with its weights embedded."""
        inputs, file = _to_tensors(self.sample), io.BytesIO()
        with torch.no_grad(), warnings.catch_warnings():
            # This exporter is deprecated, but the dynamo one is ten times slower and needs another package.
            warnings.simplefilter("ignore")
            outputs = list(self.module.eval()(inputs))
            torch.onnx.export(
                _PositionalAdapter(self.module, list(inputs)).eval(),
                tuple(inputs.values()),
                file,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes={
                    name: {0: self.dynamic_axes[name]} for name in (*inputs, *outputs) if name in self.dynamic_axes
                },
                opset_version=OPSET,
                dynamo=False,
                do_constant_folding=False,  # folding would store a second copy of the weights
            )
        graph = onnx.load_from_string(file.getvalue())
        graph.ir_version = IR_VERSION
        graph.metadata_props.add(key=BUCKETS_METADATA_KEY, value=json.dumps(self.buckets))
        return graph

    def write_files(self, model: Model, name: str, root_module: nn.Module) -> None:
        """Write the ONNX graph, with its weights as external data, and check it against torch on `sample`."""
        graph, stored_weights = self.to_onnx(), StoredWeights(model.path / WEIGHTS_FILE)
        weight_keys = {id(value): key for key, value in root_module.state_dict(keep_vars=True).items()}
        module_state = self.module.state_dict(prefix="module.", keep_vars=True)
        for tensor in graph.graph.initializer:
            if tensor.name in module_state and tensor.data_type == onnx.TensorProto.FLOAT:
                tensor.CopyFrom(
                    stored_weights.make_external_tensor(weight_keys[id(module_state[tensor.name])], tensor.name)
                )
        model.get_onnx_path(name).write_bytes(graph.SerializeToString())
        self.verify_onnx(model.get_onnx_path(name))

    def verify_onnx(self, graph: Path | bytes) -> None:
        outputs = DenseEngine(graph, EngineConfig())(self.sample)
        with torch.no_grad():
            for key, expected in self.module(_to_tensors(self.sample)).items():
                _check_output("ONNX", outputs[key], expected)


class _PositionalAdapter(nn.Module):
    def __init__(self, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.module(dict(zip(self.names, inputs, strict=True))).values())


def write_model(
    root_module: nn.Module, export_specs: Mapping[str, SparseExportSpec | DenseExportSpec], card: Card, path: Path
) -> Model:
    """Write the model directory `path` atomically, after checking every exported network against torch.

    `export_specs` is keyed by network name. `root_module` contains the weights of all the networks.
    """
    weights = {name: value.contiguous().numpy() for name, value in root_module.cpu().eval().state_dict().items()}
    if not all(np.isfinite(value).all() for value in weights.values()):
        raise InvalidInput("the network has weights that are not finite, so no model was written")
    serialized_weights = save(weights)
    card = card.model_copy(update={"weights_sha256": hashlib.sha256(serialized_weights).hexdigest()})
    try:
        _write_directory(root_module, export_specs, card, serialized_weights, path)
    except OSError as error:  # its filename is a deleted temporary file, or None
        raise OSError(error.errno, f"{error.strerror}, so the model was not written", str(path)) from None
    return Model.open(path)


def _write_directory(
    root_module: nn.Module,
    export_specs: Mapping[str, SparseExportSpec | DenseExportSpec],
    card: Card,
    serialized_weights: bytes,
    path: Path,
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as temporary_directory, torch.no_grad():
        staged_model = Model(Path(temporary_directory, path.name), card)
        (staged_model.path / WEIGHTS_FILE).parent.mkdir(parents=True)
        (staged_model.path / WEIGHTS_FILE).write_bytes(serialized_weights)
        write_card(staged_model.path, card)
        write_triton_files(staged_model.path, card)
        for name, spec in export_specs.items():
            spec.write_files(staged_model, name, root_module)
            onnx.checker.check_model(staged_model.get_onnx_path(name))
        staged_model.path.rename(get_unused_model_path(path.parent, path.name))


def _to_tensors(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def _check_output(engine_name: str, actual: Array, expected: Tensor) -> None:
    error = np.abs(actual - expected.numpy()).max()
    if not error <= RELATIVE_TOLERANCE * float(expected.abs().max()):
        raise PointserveError(f"the {engine_name} export differs from torch by {error:.2g}, so no model was written")
