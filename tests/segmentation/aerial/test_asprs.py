"""Height above ground, vegetation bands and noise classes, on terrain with a known surface."""

import numpy as np
import pytest

from pointserve_segmentation.aerial.asprs import classify_points, get_card_fields, map_to_dataset_classes
from pointserve_segmentation.aerial.ground_surface import compute_height_above_ground

NETWORK_CLASSES = ["ground", "vegetation", "building", "other"]


def compute_slope(x, y):
    return 1500 + 0.6 * x - 0.3 * y


def compute_hills(x, y):
    return 0.2 * x + 4 * np.sin(x / 25) * np.cos(y / 30)


def generate_scene(compute_surface, density, size=(200, 200), roof_width=0):
    """Return points, their ground mask and their true heights. The roof hides the ground at the scene's centre."""
    rng = np.random.default_rng(0)
    xy = rng.uniform(-0.5, 0.5, (int(density * np.prod(size)), 2)) * size
    is_ground = (rng.random(len(xy)) < 0.5) & (np.abs(xy).max(axis=1) > roof_width / 2)
    heights = np.where(is_ground, 0, rng.uniform(0, 20, len(xy)))
    return np.column_stack([xy, compute_surface(*xy.T) + heights]), is_ground, heights


@pytest.mark.parametrize("size", [(200, 200), (3000, 150)])
def test_uniform_slope_is_exact_under_a_wide_roof(size):
    xyz, is_ground, expected = generate_scene(compute_slope, 0.5, size, roof_width=120)
    assert np.abs(compute_height_above_ground(xyz, is_ground) - expected).max() < 0.005


@pytest.mark.parametrize(("density", "roof_width", "tolerance"), [(0.5, 0, 0.05), (10, 0, 0.01), (10, 30, 0.3)])
def test_heights_follow_hills(density, roof_width, tolerance):
    xyz, is_ground, expected = generate_scene(compute_hills, density, roof_width=roof_width)
    assert np.percentile(np.abs(compute_height_above_ground(xyz, is_ground) - expected), 99.5) < tolerance


def test_heights_do_not_depend_on_the_tile_or_on_distant_points():
    xyz, is_ground, _ = generate_scene(compute_hills, 2, roof_width=20)
    expected = compute_height_above_ground(xyz, is_ground)
    distances = np.abs(xyz[:, :2] - (3.3, -7.7)).max(axis=1)
    in_tile = distances < 70
    differences = compute_height_above_ground(xyz[in_tile], is_ground[in_tile]) - expected[in_tile]
    assert np.abs(differences[distances[in_tile] < 40]).max() < 0.01
    heights = compute_height_above_ground(np.vstack([xyz, [[4e6, -1e30, 0]]]), np.append(is_ground, False))
    assert np.isnan(heights[-1]) and np.abs(heights[:-1] - expected).max() < 1e-3


def test_vegetation_is_banded_and_noise_is_split():
    xyz, _, _ = generate_scene(compute_slope, 1, (30, 30))
    heights, labels = np.zeros(len(xyz)), np.zeros(len(xyz), int)
    heights[:9], labels[:9] = [0.4, 0.6, 1.4, 1.6, 0.3, 6, -5, 80, 0], [1, 1, 1, 1, 3, 2, 0, 0, 0]
    xyz[:, 2] = compute_slope(*xyz.T[:2]) + heights
    codes = get_card_fields(NETWORK_CLASSES)["asprs_codes"]
    output_labels, output_heights = classify_points(xyz, labels, np.isin(np.arange(len(xyz)), [6, 7]), codes, 4)
    assert np.take(codes, output_labels[:9]).tolist() == [3, 4, 4, 5, 1, 6, 7, 18, 2]
    assert np.allclose(output_heights, heights, atol=0.005)


def test_cloud_without_ground_has_no_heights():
    xyz, codes = (
        np.array([[0, 0, 5], [1, 0, 5], [0, 1, 5], [1, 1, -9]]),
        get_card_fields(NETWORK_CLASSES)["asprs_codes"],
    )
    labels, heights = classify_points(xyz, np.ones(4, int), xyz[:, 2] < 0, codes, 4)
    assert np.take(codes, labels).tolist() == [5, 5, 5, 7] and np.isnan(heights).all()


@pytest.mark.parametrize(
    ("class_values", "expected_codes"),
    [
        ({"ground": [2], "vegetation": [3, 4, 5]}, [2, 5, 3, 4, 7, 18]),
        ({"ground": [2], "vegetation": [4]}, [2, 4, 7, 18]),
        ({"soil": [2], "high_vegetation": [5], "noise": [18, 7], "mast": [64]}, [2, 5, 7, 64, 18]),
        ({"ground": [2], "low_noise": [65]}, [2, 65, 7, 18]),
    ],
)
def test_own_classes_keep_their_codes(class_values, expected_codes):
    fields = get_card_fields(list(class_values), list(class_values.values()))
    assert fields["asprs_codes"] == expected_codes and len(set(fields["classes"])) == len(expected_codes)


def test_bands_are_scored_as_the_dataset_defines_vegetation():
    classes = get_card_fields(NETWORK_CLASSES)["classes"]
    assert map_to_dataset_classes(classes, NETWORK_CLASSES).tolist() == [0, 1, 2, 3, 1, 1, -1, -1]
    assert map_to_dataset_classes(classes, ["low_vegetation", "noise"]).tolist() == [-1, -1, -1, -1, 0, -1, 1, 1]
