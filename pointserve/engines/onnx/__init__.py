"""Lowers operator graphs to standard ONNX operators, and runs ONNX Runtime as an engine."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # must precede the import, or official builds send telemetry
