"""Point Cloud Transformer (Guo et al., 2021)."""
