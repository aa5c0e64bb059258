"""The open-vocabulary 2D detector, on ONNX Runtime."""
