"""One detector with its cache and threads, shared by a base model and every model tuned from it."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from weakref import WeakValueDictionary

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import Cancelled
from pointserve.models.folder import Model
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_partseg.partslip.cache import SceneCache, hash_cloud
from pointserve_partseg.partslip.detector.owlvit import Detector
from pointserve_partseg.partslip.scene_features import SceneFeatures, extract_scene_features
from pointserve_partseg.partslip.voting.calibration import PresenceCalibration

NICENESS = 10  # gets about a tenth of a contended core, and all of an idle one
POLL_INTERVAL_S = 0.02  # between cancellation checks of a queued request


class SceneFeatureExtractor:
    """Processes one uncached cloud at a time, on every core, which bounds memory. Cached clouds skip the queue."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self.detector, self._cache = Detector(model, config), SceneCache()
        self.calibration = PresenceCalibration.from_detector(self.detector)
        self._executor = ThreadPoolExecutor(1, "partslip", _lower_thread_priority)
        self._compute_pool = ComputePool(config.pool.size)

    def get_features(
        self, cloud: Cloud, up: str | None, aggregate: bool, context: RequestContext
    ) -> tuple[SceneFeatures, bool]:
        """Return the features of `cloud`, and whether they came from the cache."""
        with context.time_stage("prepare"):
            cloud_hash = hash_cloud(cloud)
        if scene := self._cache.get((cloud_hash, up, aggregate)):
            return scene, True

        def extract_if_missing() -> tuple[SceneFeatures, bool]:
            if scene := self._cache.get((cloud_hash, up, aggregate)):
                return scene, True
            scene = extract_scene_features(cloud, up, aggregate, self.detector, self._compute_pool, context)
            for axis in {up, scene.up_estimate.up}:  # a client may resend the estimated axis as `up`
                self._cache.put((cloud_hash, axis, aggregate), scene)
            return scene, False

        future = self._executor.submit(extract_if_missing)
        while not wait([future], POLL_INTERVAL_S).done:
            if context.is_cancelled() and future.cancel():
                raise Cancelled("the client cancelled the request, or its deadline passed")
        return future.result()


_extractors: WeakValueDictionary[object, SceneFeatureExtractor] = WeakValueDictionary()
_extractors_lock = threading.Lock()


def get_shared_extractor(model: Model, config: EngineConfig) -> SceneFeatureExtractor:
    key = model.path.resolve(), model.card.weights_sha256, config.engine, config.device, config.pool.size
    with _extractors_lock:
        extractor = _extractors[key] = _extractors.get(key) or SceneFeatureExtractor(model, config)
        return extractor


def _lower_thread_priority() -> None:
    """Renice this thread and the pool threads that it starts. Linux only: elsewhere niceness is per process."""
    if sys.platform == "linux":
        os.nice(NICENESS)
