"""Preprocessing for matching: units, up axis, ground alignment, BEV images and query features."""
