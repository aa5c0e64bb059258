"""An LRU cache of scene features, keyed by cloud content."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

from pointserve.cloud import Cloud
from pointserve_partseg.partslip.scene_features import SceneFeatures

MAX_CACHE_BYTES = 256 << 20  # about 40 objects


def hash_cloud(cloud: Cloud) -> bytes:
    """Return the SHA-256 of every array from which scene features are computed."""
    digest = hashlib.sha256()
    for values in (cloud.xyz, cloud.rgb, cloud.faces):
        digest.update(repr(None if values is None else (values.dtype.str, values.shape)).encode())
        if values is not None and values.size:
            digest.update(np.ascontiguousarray(values).data)
    return digest.digest()


class SceneCache:
    """Thread-safe, and bounded in bytes. A scene stored under several keys counts once."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._max_bytes, self._lock = max_bytes, threading.Lock()
        self._scenes: OrderedDict[Hashable, tuple[SceneFeatures, int]] = OrderedDict()

    def get(self, key: Hashable) -> SceneFeatures | None:
        with self._lock:
            if key not in self._scenes:
                return None
            self._scenes.move_to_end(key)
            return self._scenes[key][0]

    def put(self, key: Hashable, scene: SceneFeatures) -> None:
        with self._lock:
            self._scenes[key] = scene, scene.nbytes
            while sum({id(entry): size for entry, size in self._scenes.values()}.values()) > self._max_bytes:
                self._scenes.popitem(last=False)
