"""Airborne LiDAR classification."""
