"""One stream's cache of the submaps around its sensor, decoded and ready for ICP."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import invert_pose
from pointserve.geometry.transforms import make_rigid_transform
from pointserve.runtime.async_utils import run_in_thread
from pointserve.task import ModelClient
from pointserve_placerec.maps.cache import CachedMap, MapCache
from pointserve_placerec.methods import DECODE_COARSE_SUBMAP, CoarseSubmap, DecodeArguments
from pointserve_placerec.preprocessing.ground import align_to_ground
from pointserve_placerec.registration.icp import IcpTarget
from pointserve_placerec.search.index import DescriptorIndex
from pointserve_placerec.store.base import decode_poses

MAX_SUBMAP_DISTANCE_M = 25.0
NEIGHBOURHOOD_MARGIN_M = 50.0  # the index is scanned again after the sensor has moved this far
NEAREST_SUBMAP_COUNT = 2
CACHED_SUBMAP_COUNT = 4


@dataclass(frozen=True)
class OpenMap:
    """One frame's access to its map."""

    cache: MapCache
    model: ModelClient
    map: CachedMap
    index: DescriptorIndex


class PreparedSubmap(NamedTuple):
    id: str
    pose: Array
    codes: bytes
    frame: Array  # 4×4, from the submap's frame to that of `target`
    target: IcpTarget

    @property
    def to_map(self) -> Array:
        transform: Array = self.pose @ invert_pose(self.frame)
        return transform


class NearbySubmaps:
    """Any change to the map invalidates every entry. One whose codes are unchanged is then not decoded again."""

    def __init__(self) -> None:
        self._map_state: tuple[str, int, DescriptorIndex] | None = None
        self._centre: Array | None = None
        self._ids: list[str] = []
        self._positions = np.zeros((0, 3))
        self._submaps: dict[str, PreparedSubmap] = {}  # least recently used first
        self._validated_ids: set[str] = set()

    async def find_nearest_ids(self, source: OpenMap, position: Array) -> list[str]:
        """Return the ids of the submaps within MAX_SUBMAP_DISTANCE_M that are nearest to `position`."""
        metadata = source.map.metadata
        # The index is another object after a restored backup, whose versions can repeat.
        if (map_state := (metadata.key, metadata.version, source.index)) != self._map_state:
            if self._map_state and self._map_state[0] != metadata.key:
                self._submaps.clear()
            self._map_state, self._centre, self._validated_ids = map_state, None, set()
        if self._centre is None or np.linalg.norm(position - self._centre) > NEIGHBOURHOOD_MARGIN_M:
            search = partial(source.index.find_submaps_within, position, MAX_SUBMAP_DISTANCE_M + NEIGHBOURHOOD_MARGIN_M)
            (self._ids, self._positions), self._centre = await run_in_thread(search), position
        distances_m = np.linalg.norm(self._positions - position, axis=1)
        nearest = np.argsort(distances_m)[:NEAREST_SUBMAP_COUNT]
        return [self._ids[i] for i in nearest if distances_m[i] <= MAX_SUBMAP_DISTANCE_M]

    async def get_submap(self, source: OpenMap, id: str) -> PreparedSubmap | None:
        """Return a submap that `find_nearest_ids` just named, or None if it has been deleted since."""
        submap = self._submaps[id] if id in self._validated_ids else await self._load_submap(source, id)
        if submap:
            self._submaps.pop(id, None)
            self._submaps[id] = submap
            self._validated_ids.add(id)
            if len(self._submaps) > CACHED_SUBMAP_COUNT:
                self._validated_ids.discard(self._submaps.pop(next(iter(self._submaps))).id)
        return submap

    async def _load_submap(self, source: OpenMap, id: str) -> PreparedSubmap | None:
        cache, model, map = source.cache, source.model, source.map
        if not (stored := await cache.run_store_call(cache.store.read_submaps, map.metadata.key, [id])):
            return None
        pose, codes = decode_poses([stored[0].record])[0], stored[0].codes
        if (cached := self._submaps.get(id)) and cached.codes == codes:
            return cached._replace(pose=pose)
        coarse = await model.call_method(DECODE_COARSE_SUBMAP, DecodeArguments(codes, map.compressor))
        return PreparedSubmap(id, pose, codes, *await run_in_thread(partial(prepare_target, coarse)))


def prepare_target(coarse: CoarseSubmap) -> tuple[Array, IcpTarget]:
    """Return the transform from the submap's frame to the target's, and the target."""
    scene = align_to_ground(np.array(coarse.patches).reshape(-1, 3))  # a read-only array would compile new kernels
    target = IcpTarget.from_cloud(scene, coarse.patches.shape[1]).sharpen_patches()
    return scene.frame @ make_rigid_transform(coarse.rotation), target
