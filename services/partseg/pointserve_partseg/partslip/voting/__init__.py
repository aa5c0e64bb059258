"""From 2D boxes to part labels and instances on superpoints."""
