import numpy as np

from pointserve_partseg.partslip.voting.box_coverage import compute_box_coverage


def test_box_coverage_is_fraction_of_superpoint_pixels():
    pixels = np.array([[1, 1], [5, 1], [1, 5], [5, 5], [9, 9]], np.int16)
    coverage = compute_box_coverage(np.float32([[0, 0, 3, 7], [4, 4, 12, 12]]), pixels, np.array([0, 4, 4, 5]))
    assert coverage.tolist() == [[0.5, 0.25], [0, 0], [0, 1]]
