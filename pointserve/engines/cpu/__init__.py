"""The CPU engine: numba kernels that read neighbour rows in place, without gathering a copy."""
