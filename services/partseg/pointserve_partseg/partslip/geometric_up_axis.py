"""Up-axis estimation by geometry alone, so that PartSLIP does not inherit the non-commercial network's licence."""

from contextlib import suppress

import numpy as np
from scipy.spatial import ConvexHull, KDTree, QhullError

from pointserve.cloud import Array
from pointserve.geometry.sampling import sample_indices_by_hash
from pointserve.geometry.transforms import TO_Z_UP, transform_points
from pointserve_partseg.preprocessing.up_axis.estimator import UpAxisEstimate

SAMPLE_SIZE = 2000  # points
CONTACT_TOLERANCE = 0.03  # in the unit ball; a point this near the lowest one touches the floor
Y_MARGIN = 0.25  # y's score must exceed z's by this for there to be no warning
Z_MARGIN = 0.3  # z's score must exceed y's by this for z to be selected


def estimate_up_axis_from_geometry(xyz: Array) -> UpAxisEstimate:
    """Select y, the convention of most object files, unless z scores clearly higher."""
    sample = xyz[sample_indices_by_hash(xyz, SAMPLE_SIZE)]
    y_score, z_score = (_score_up_axis(transform_points(sample, TO_Z_UP[axis])) for axis in "yz")
    return (
        UpAxisEstimate("z", ("y",))
        if z_score > y_score + Z_MARGIN
        else UpAxisEstimate("y", () if y_score > z_score + Y_MARGIN else ("z",))
    )


def _score_up_axis(xyz: Array) -> float:
    """Score +z as the up axis of `xyz`: high for a large support polygon, few contact points and z asymmetry."""
    low, high, tree, support_ratio = xyz[:, 2].min(), xyz[:, 2].max(), KDTree(xyz), 0.0
    contact_xy = xyz[xyz[:, 2] < low + CONTACT_TOLERANCE, :2]
    with suppress(QhullError):  # the points are collinear
        support_ratio = ConvexHull(contact_xy).volume / ConvexHull(xyz[:, :2]).volume
    spacing = tree.query(xyz[::4], 2)[0][:, 1].mean() + 1e-6
    asymmetry = tree.query(xyz[::4] * [1, 1, -1] + [0, 0, low + high])[0].mean() / spacing
    return float(support_ratio - 0.5 * len(contact_xy) / len(xyz) + 0.3 * np.log(asymmetry + 0.3))
