"""Up-axis estimation with a small PointNet.

model.onnx was trained on ModelNet40, ShapeNetPart and PartNet-Mobility, so it is non-commercial, as they are.
"""
