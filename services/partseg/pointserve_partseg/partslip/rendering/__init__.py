"""Multi-view splat rendering on the CPU."""
