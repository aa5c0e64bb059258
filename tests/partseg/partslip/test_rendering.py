import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.runtime.compute_pool import ComputePool
from pointserve_partseg.partslip.rendering.renderer import (
    BACKGROUND_VALUE,
    CAMERA_ANGLES_DEG,
    IMAGE_SIZE_PX,
    compute_camera_axes,
    compute_splat_radii,
    render_view,
)
from pointserve_partseg.partslip.rendering.surface import build_surface
from pointserve_partseg.preprocessing.normalization import normalize_shape
from tests.partseg.helpers import make_surface


@pytest.mark.parametrize("count", [1500, 50_000])
def test_sphere_renders_without_holes_and_occludes_its_far_side(count):
    xyz = np.random.default_rng(0).normal(size=(count, 3))
    surface = make_surface(xyz / np.linalg.norm(xyz, axis=1, keepdims=True))
    for angles_deg in CAMERA_ANGLES_DEG[::5]:
        image, pixels, is_visible = render_view(surface, compute_splat_radii(surface), angles_deg)
        nearness = -surface.xyz @ compute_camera_axes(angles_deg)[2]
        assert is_visible[nearness > 0.5].mean() > 0.95 and is_visible[nearness < 0].mean() < 0.03
        middle = image[IMAGE_SIZE_PX // 4 : -IMAGE_SIZE_PX // 4, IMAGE_SIZE_PX // 4 : -IMAGE_SIZE_PX // 4]
        assert middle.max() < BACKGROUND_VALUE and (image[0, 0] == BACKGROUND_VALUE).all()
        assert np.ptp(middle) > 40  # shaded, although it has no colour
        assert pixels.min() >= 0 and 0.9 * IMAGE_SIZE_PX < pixels.max() < IMAGE_SIZE_PX


def test_unused_vertex_does_not_change_mesh_scale():
    mesh = Cloud(np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [900.0, 0, 0]]), faces=np.array([[0, 1, 2]], np.int32))
    surface = build_surface(normalize_shape(mesh), np.eye(3), ComputePool())
    assert len(surface.inverse_indices) == 4 and np.ptp(surface.xyz[:, 0]) > 1.3
