"""Synthetic clouds, for demos, warm-up and tests."""
