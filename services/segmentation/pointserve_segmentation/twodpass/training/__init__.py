"""2DPASS training and checkpoint import. This package needs torch."""

from pointserve_segmentation.twodpass.training.export import import_checkpoint, save_model
from pointserve_segmentation.twodpass.training.trainer import train_model

__all__ = ["import_checkpoint", "save_model", "train_model"]
