"""PartSLIP (Liu et al., 2023): text-prompted part segmentation, by running a 2D detector on rendered views."""
