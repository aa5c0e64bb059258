"""Polygon lists for the mesh readers, and their conversion to triangles and vertex colours."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, check_byte_count
from pointserve.errors import InvalidInput


class Polygons(NamedTuple):
    vertex_indices: Array  # of all polygons, concatenated
    sizes: Array  # vertex count of each polygon

    def has_valid_indices(self, vertex_count: int) -> bool:
        return not len(self.vertex_indices) or bool(
            self.vertex_indices.min() >= 0 and self.vertex_indices.max() < vertex_count
        )

    def triangulate_fans(self, vertex_count: int, format_name: str) -> Array | None:
        """Return (F, 3) vertex indices, with each polygon split into a triangle fan; or None if there are none."""
        if not self.has_valid_indices(vertex_count):
            raise InvalidInput(
                f"a face of the {format_name} file has a vertex index out of range for {vertex_count:,} vertices"
            )
        indices, counts = self.vertex_indices.astype(np.int32), np.maximum(self.sizes - 2, 0)
        if not counts.any():
            return None
        check_byte_count(12 * int(counts.sum()))
        if (self.sizes == 3).all():
            return indices.reshape(-1, 3)
        starts = self.sizes.cumsum() - self.sizes
        second_offsets = expand_ranges(starts + 1, counts)
        return np.column_stack([indices[starts.repeat(counts)], indices[second_offsets], indices[second_offsets + 1]])

    def compute_vertex_colours(self, rgb: Array, vertex_count: int) -> Array:
        """Give each vertex the `rgb` of one polygon that contains it, or grey if none does."""
        vertex_rgb = np.full((vertex_count, 3), 128, np.uint8)
        vertex_rgb[self.vertex_indices.astype(np.int32)] = rgb.repeat(self.sizes, axis=0)
        return vertex_rgb


def expand_ranges(starts: Array, lengths: Array, step: int = 1) -> Array:
    """Concatenate the index ranges that begin at `starts` and have `lengths` items, `step` apart."""
    indices: Array = (starts - (lengths.cumsum() - lengths) * step).repeat(lengths) + np.arange(lengths.sum()) * step
    return indices


def parse_counted_polygons(values: Array, count_offsets: Array, ends: Array, format_name: str) -> Polygons:
    """Parse text rows in which a vertex count, at `count_offsets`, precedes the vertex indices."""
    sizes = values.take(count_offsets, mode="clip")
    if not ((sizes >= 0) & (count_offsets + sizes < ends)).all():
        raise InvalidInput(f"the {format_name} file is truncated, or a face has fewer vertex indices than its count")
    sizes = sizes.astype(np.int64)
    return Polygons(values[expand_ranges(count_offsets + 1, sizes)], sizes)
