"""Semantic segmentation of outdoor LiDAR scans and maps."""
