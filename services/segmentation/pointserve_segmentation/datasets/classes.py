"""The classes of SemanticKITTI and nuScenes."""

from typing import NamedTuple

from pointserve.models.palette import Colour, make_distinct_colour


class SemanticClass(NamedTuple):
    name: str
    label_ids: tuple[int, ...]  # in the dataset's label files; output files use the first
    colour: Colour


KITTI_CLASSES = (
    SemanticClass("car", (10, 252), (66, 135, 245)),
    SemanticClass("bicycle", (11,), (90, 225, 240)),
    SemanticClass("motorcycle", (15,), (40, 70, 170)),
    SemanticClass("truck", (18, 258), (110, 60, 200)),
    SemanticClass("other-vehicle", (20, 13, 16, 256, 257, 259), (140, 150, 255)),
    SemanticClass("person", (30, 254), (255, 40, 40)),
    SemanticClass("bicyclist", (31, 253), (255, 70, 190)),
    SemanticClass("motorcyclist", (32, 255), (160, 35, 95)),
    SemanticClass("road", (40, 60), (150, 110, 175)),
    SemanticClass("parking", (44,), (245, 170, 220)),
    SemanticClass("sidewalk", (48,), (200, 200, 210)),
    SemanticClass("other-ground", (49,), (170, 75, 95)),
    SemanticClass("building", (50,), (245, 190, 60)),
    SemanticClass("fence", (51,), (245, 125, 55)),
    SemanticClass("vegetation", (70,), (45, 160, 70)),
    SemanticClass("trunk", (71,), (140, 85, 35)),
    SemanticClass("terrain", (72,), (165, 220, 110)),
    SemanticClass("pole", (80,), (255, 245, 160)),
    SemanticClass("traffic-sign", (81,), (255, 90, 90)),
)
KITTI_UNLABELLED_CLASS = SemanticClass("unlabeled", (0,), (60, 60, 60))
# Frequent in every sequence, so a few scans are enough to score them.
COMMON_CLASS_NAMES = ("car", "road", "sidewalk", "building", "vegetation", "trunk", "terrain", "pole")

NUSCENES_CLASSES = (
    SemanticClass("noise", (0,), (60, 60, 60)),
    SemanticClass("barrier", (9,), (245, 125, 55)),
    SemanticClass("bicycle", (14,), (90, 225, 240)),
    SemanticClass("bus", (16, 15), (140, 150, 255)),
    SemanticClass("car", (17,), (66, 135, 245)),
    SemanticClass("construction_vehicle", (18,), (0, 190, 190)),
    SemanticClass("motorcycle", (21,), (40, 70, 170)),
    SemanticClass("pedestrian", (2, 3, 4, 6), (255, 40, 40)),
    SemanticClass("traffic_cone", (12,), (255, 245, 160)),
    SemanticClass("trailer", (22,), (140, 85, 35)),
    SemanticClass("truck", (23,), (110, 60, 200)),
    SemanticClass("driveable_surface", (24,), (150, 110, 175)),
    SemanticClass("other_flat", (25,), (170, 75, 95)),
    SemanticClass("sidewalk", (26,), (200, 200, 210)),
    SemanticClass("terrain", (27,), (165, 220, 110)),
    SemanticClass("manmade", (28,), (245, 190, 60)),
    SemanticClass("vegetation", (30,), (45, 160, 70)),
)


def get_class_colours(names: list[str]) -> list[Colour]:
    """Return each known class's colour, and a generated distinct colour for any other."""
    known_colours = {entry.name: entry.colour for entry in (KITTI_UNLABELLED_CLASS, *NUSCENES_CLASSES, *KITTI_CLASSES)}
    return [known_colours.get(name) or make_distinct_colour(i) for i, name in enumerate(names)]
