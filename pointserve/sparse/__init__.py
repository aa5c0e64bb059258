"""Sparse-network structure that needs no torch: grid specs, kernel-map builders and the operator graph."""
