"""A synthetic result for any cloud, as input to the writers."""

import numpy as np

from pointserve.formats.writers import OUTPUT_FORMATS
from pointserve.models.card import Card
from pointserve.result import Result

CLASSES, COLOURS = ["road", "building", "car"], [(200, 0, 0), (0, 200, 0), (0, 0, 200)]
CARD = Card(task="segment", architecture="", classes=CLASSES, colours=COLOURS, training_data="", licence="", network={})


def make_result(cloud, classes=CLASSES, instances=0):
    result = Result("a", {"labels": (np.arange(len(cloud)) % 4 - 1).astype(np.int16)}, {"classes": classes})
    if instances:
        result.arrays["instance_ids"] = (np.arange(len(cloud)) % (instances + 1) - 1).astype(np.int32)
        box = {"centre": [0, 0, 0], "size": [1, 1, 1], "axes": np.eye(3).tolist()}
        result.details["instances"] = [
            {"id": i, "class": classes[0], "score": 0.5, "box": box} for i in range(instances)
        ]
    return result


def encode_output(output_format, cloud, result=None):
    return OUTPUT_FORMATS[output_format].write(result or make_result(cloud), CARD, lambda: cloud)
