"""Writer for SemanticKITTI's .label: a uint32 per point, whose low half is the class and high half the instance."""

import numpy as np

from pointserve.errors import InvalidInput
from pointserve.models.card import Card
from pointserve.result import Result

MAX_INSTANCE_COUNT = 2**16 - 1
# The ids of the multi-scan benchmark's moving classes, by each static class's name and id.
MOVING_LABEL_IDS = {
    ("car", 10): 252,
    ("bicyclist", 31): 253,
    ("person", 30): 254,
    ("motorcyclist", 32): 255,
    ("on-rails", 16): 256,
    ("bus", 13): 257,
    ("truck", 18): 258,
    ("other-vehicle", 20): 259,
}


def encode_labels(result: Result, card: Card, _: object) -> bytes:
    ids = list(card.label_ids or []) if card.is_prefix_of(result.classes) else []
    for name in result.classes[len(ids) :]:
        is_nyu40_ceiling = name == "ceiling" and ids[:2] == [1, 2] and 39 in ids and 22 not in ids
        ids.append(22 if is_nyu40_ceiling else max(ids, default=0) + 1)
    words = np.array([*ids, 0], "<u4")[result.labels]
    if "moving" in result.arrays:
        moving_ids = [MOVING_LABEL_IDS.get(key, key[1]) for key in zip(result.classes, ids, strict=False)]
        words[result.moving] = np.array([*moving_ids, 0])[result.labels[result.moving]]
    if "instance_ids" in result.arrays:
        if len(result.instances) > MAX_INSTANCE_COUNT:
            raise InvalidInput(
                f"a .label file holds at most 65,535 instances, got {len(result.instances):,}; use the npy output"
            )
        numbers = [instance["id"] % MAX_INSTANCE_COUNT + 1 for instance in result.instances]
        words |= np.array([*numbers, 0], "<u4")[result.instance_ids] << 16
    return bytes(words.tobytes())
