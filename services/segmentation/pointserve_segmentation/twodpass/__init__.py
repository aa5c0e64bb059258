"""2DPASS (Yan et al., 2022). Only `network`, `checkpoint` and `training` import torch."""
