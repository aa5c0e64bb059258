"""Oversegmentation of an object into superpoints."""
