"""Monocular visual odometry, which reconstructs a sparse metric cloud from a camera clip."""
