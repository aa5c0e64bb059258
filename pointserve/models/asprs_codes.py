"""The ASPRS classification code that LAS outputs give each class."""

from collections.abc import Sequence

UNCLASSIFIED, GROUND, LOW_VEGETATION, MEDIUM_VEGETATION, HIGH_VEGETATION, LOW_NOISE, HIGH_NOISE = 1, 2, 3, 4, 5, 7, 18
BUILDING = 6
MAX_CODE = 255
_CLASS_NAMES_BY_CODE = {
    GROUND: ("ground", "terrain", "sidewalk", "parking", "other-ground", "other_flat", "floor"),
    LOW_VEGETATION: ("low_vegetation",),
    MEDIUM_VEGETATION: ("medium_vegetation",),
    HIGH_VEGETATION: ("high_vegetation", "vegetation", "trunk", "tree"),
    6: ("building", "manmade", "wall", "ceiling", "roof"),
    LOW_NOISE: ("low_noise", "noise"),
    9: ("water",),
    10: ("rail",),
    11: ("road", "driveable_surface"),
    14: ("wire",),
    17: ("bridge",),
    HIGH_NOISE: ("high_noise",),
}
_CODES_BY_CLASS_NAME = {name: code for code, names in _CLASS_NAMES_BY_CODE.items() for name in names}


def get_standard_code(class_name: str) -> int:
    return _CODES_BY_CLASS_NAME.get(class_name.lower(), UNCLASSIFIED)


def select_asprs_codes(classes: Sequence[str], class_values: Sequence[Sequence[int]]) -> list[int] | None:
    """Return one of each class's values in classes.txt: its name's standard code if listed, or else the first.

    Return None if there are no `class_values`, or if they do not fit in a LAS classification.
    """
    codes = [
        get_standard_code(name) if get_standard_code(name) in values else values[0]
        for name, values in zip(classes, class_values, strict=False)
    ]
    return codes if codes and 0 <= min(codes) <= max(codes) <= MAX_CODE else None
