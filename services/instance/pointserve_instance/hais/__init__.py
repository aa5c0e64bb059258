"""HAIS (Chen et al.): hierarchical aggregation for 3D instance segmentation."""
