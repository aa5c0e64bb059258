"""A Python-based Triton backend that runs ONNX models in place of the native one, which NVIDIA's wheel lacks.

Triton itself then validates each config, runs its warm-up, and checks and batches every call.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

from pointserve.engines.native.tensors import view_as_array, view_as_tensor


class TritonPythonModel:
    def initialize(self, args):
        sys.unraisablehook = lambda _: None  # NumPy reports every DLPack capsule that Triton consumes
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(Path(args["model_repository"], "1/model.onnx"), options)

    def execute(self, requests):
        return [self.run_request(request) for request in requests]

    def run_request(self, request):
        inputs = {tensor.name(): view_as_array(tensor) for tensor in request.inputs()}
        names = [spec.name for spec in self.session.get_outputs()]
        outputs = zip(names, self.session.run(names, inputs), strict=True)
        return triton.InferenceResponse([view_as_tensor(name, np.array(values)) for name, values in outputs])
