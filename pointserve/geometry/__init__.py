"""Geometry on the CPU, in numpy and numba."""
