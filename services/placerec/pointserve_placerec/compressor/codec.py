"""Running a serialized compressor's ONNX graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as onnx_errors

from pointserve.cloud import Array
from pointserve.engines import EngineConfig
from pointserve.engines.onnx.dense import create_dense_engine
from pointserve.errors import InvalidInput
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve.models.folder import Model
from pointserve.runtime.compute_pool import ComputePool
from pointserve_placerec.compressor.codes import Codes
from pointserve_placerec.compressor.config import INPUT_VOXEL_M
from pointserve_placerec.compressor.inputs import build_encoder_inputs, iter_input_chunks
from pointserve_placerec.compressor.serialization import DECODER_BATCH_SIZE, GRAPH_NAMES, deserialize_compressor

_GRAPH_ERRORS = (onnx_errors.Fail, onnx_errors.InvalidArgument, onnx_errors.RuntimeException, KeyError, ValueError)


class Codec:
    """The encoder and decoder of one compressor. Thread-safe."""

    def __init__(self, serialized: bytes, engine_config: EngineConfig, model: Model | None = None) -> None:
        """`model` is the one that `serialized` is from, if it is served. Triton's engines call its networks."""
        self.config, embedded_graphs = deserialize_compressor(serialized)
        graphs = {
            name: model.get_onnx_path(GRAPH_NAMES[name]) if model else embedded_graphs[name] for name in GRAPH_NAMES
        }
        with _wrap_graph_errors():
            self.encoder = create_dense_engine(graphs["encoder"], engine_config)
            # Decoders are single-threaded, since several submaps are decoded in parallel.
            single_threaded = replace(engine_config, pool=ComputePool())
            self._coarse_decoder, self._full_decoder = (
                create_dense_engine(graphs[name], single_threaded) for name in ("sketch", "detail")
            )

    def encode(self, xyz: Array, up: str = "z") -> Codes:
        positions, inputs = build_encoder_inputs(voxel_downsample(xyz, INPUT_VOXEL_M), self.config)
        # Chunks keep the activations within the CPU cache. A GPU engine would pad each chunk to a full submap.
        chunks = iter_input_chunks(inputs) if self.encoder.name == "onnx-cpu" else [inputs]
        with _wrap_graph_errors():
            features = np.concatenate([self.encoder(chunk)["features"] for chunk in chunks])
            features = features.reshape(len(positions), self.config.features)
        levels = self.config.levels
        return Codes(positions, np.rint(features * levels) / levels if levels else features, up)

    def decode_coarse(self, codes: Codes) -> Array:
        """Return the coarse reconstruction: (code count, coarse_points_per_code, 3), with z up."""
        return self._run_decoder(codes, self.config.coarse_points_per_code, "sketch")

    def decode(self, codes: Codes) -> Array:
        """Return the full reconstruction: (N, 3), with z up."""
        return self._run_decoder(codes, self.config.points_per_code, "offsets").reshape(-1, 3)

    def _run_decoder(self, codes: Codes, points_per_code: int, output_name: str) -> Array:
        xyz = np.empty((len(codes.xyz), points_per_code, 3), np.float32)
        with _wrap_graph_errors():
            for start in range(0, len(xyz), DECODER_BATCH_SIZE):
                outputs = self._coarse_decoder({"features": codes.features[start : start + DECODER_BATCH_SIZE]})
                if output_name not in outputs:
                    outputs = self._full_decoder(outputs)
                xyz[start : start + DECODER_BATCH_SIZE] = outputs[output_name]
            xyz *= self.config.unit
            xyz += codes.xyz.repeat(points_per_code, axis=0).reshape(xyz.shape)
            if not np.abs(xyz).max(initial=0) < 1e4:
                raise ValueError
        return xyz


@contextmanager
def _wrap_graph_errors() -> Iterator[None]:
    try:
        yield
    except _GRAPH_ERRORS as error:
        raise InvalidInput("the map's compressor is damaged: its graphs do not match its configuration") from error
