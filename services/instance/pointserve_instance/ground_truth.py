"""Ground-truth instances, for training and evaluation."""

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.datasets import Sample
from pointserve.errors import InvalidInput


def read_instance_sample(sample: Sample) -> tuple[Cloud, Array, Array]:
    """Return the sample's cloud, labels and instance ids. Raises `InvalidInput` if it has no instance ids."""
    cloud, labels, instances = sample.read()
    if instances is None:
        raise InvalidInput(f"{sample.path} has no `instance` field, which must hold each point's instance id")
    return cloud, labels, instances


def renumber_instances(labels: Array, instances: Array, is_thing: Array) -> Array:
    """Return consecutive instance ids from 0, or -1 outside the `is_thing` classes. Input ids may repeat by class."""
    mask = (instances >= 0) & (labels >= 0) & is_thing[labels]
    instance_ids = np.full(len(labels), -1, np.int32)
    instance_ids[mask] = np.unique(instances[mask] * len(is_thing) + labels[mask], return_inverse=True)[1]
    return instance_ids
