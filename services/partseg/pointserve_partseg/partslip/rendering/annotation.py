"""The rendered views for `views=true`, annotated with the boxes that voted."""

from base64 import b64encode
from typing import Any

import cv2
import numpy as np

from pointserve.cloud import Array
from pointserve.models.palette import make_distinct_colour
from pointserve_partseg.partslip.rendering.renderer import CAMERA_ANGLES_DEG
from pointserve_partseg.partslip.scene_features import SceneFeatures

MIN_DRAWN_WEIGHT = 0.1  # relative to the name's highest box weight; weaker boxes would clutter the image


def draw_annotated_views(scene: SceneFeatures, box_weights: list[Array], names: list[str]) -> list[dict[str, Any]]:
    """Return the response's `views`. `box_weights` holds one (boxes, names) array per view."""
    views = []
    for (elevation, azimuth), view, weights in zip(CAMERA_ANGLES_DEG, scene.views, box_weights, strict=True):
        image, boxes = cv2.imdecode(view.jpeg, cv2.IMREAD_COLOR), []
        assert image is not None
        for box_index, name_index in sorted(
            np.argwhere(weights >= MIN_DRAWN_WEIGHT).tolist(), key=lambda pair: weights[pair[0], pair[1]]
        ):
            corners, score = (
                np.rint(view.boxes[box_index]).astype(int).tolist(),
                round(float(weights[box_index, name_index]), 3),
            )
            cv2.rectangle(image, corners[:2], corners[2:], make_distinct_colour(name_index)[::-1], 1 + (score > 0.5))
            boxes.append({"class": names[name_index], "score": score, "box": corners})
        jpeg = b64encode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()).decode()
        views.append({"elevation": elevation, "azimuth": azimuth, "image": jpeg, "boxes": boxes[::-1]})
    return views
