"""The countable classes of street models, and their typical footprints."""

from collections.abc import Iterable

from pointserve.datasets.names import normalize_name
from pointserve.errors import InvalidInput
from pointserve.models.card import Card

ObjectSizes = dict[str, tuple[float, float]]  # length and width in metres, by class name

# The sizes of SemanticKITTI's classes are those of ALPINE (Sautier et al.).
_CLASS_NAMES_BY_SIZE = {
    (4.4, 1.8): ("car",),
    (5.5, 2.0): ("van",),
    (10.0, 3.0): ("truck", "other-vehicle", "bus", "trailer", "construction_vehicle"),
    (0.94, 0.94): ("person", "pedestrian"),
    (1.75, 0.61): ("bicycle", "bicyclist", "cyclist"),
    (2.2, 0.95): ("motorcycle", "motorcyclist"),
    (2.5, 0.5): ("barrier",),
    (0.4, 0.4): ("traffic_cone",),
}
_DEFAULT_SIZES = {normalize_name(name): size for size, names in _CLASS_NAMES_BY_SIZE.items() for name in names}


def get_default_object_sizes(classes: Iterable[str]) -> ObjectSizes:
    """Return the sizes of those `classes` whose names are known to be countable."""
    return {name: size for name in classes if (size := _DEFAULT_SIZES.get(normalize_name(name)))}


def get_object_sizes(card: Card) -> ObjectSizes:
    """Return the card's `object_sizes` or, if it has none, the defaults for its classes."""
    return card.object_sizes or get_default_object_sizes(card.classes)


def check_has_countable_class(model_name: str, card: Card) -> None:
    if get_object_sizes(card).keys().isdisjoint(card.classes):
        raise InvalidInput(
            f"`instances` needs a countable class, and {model_name} has none; "
            "give each one's length and width in metres under `object_sizes` in its card.json"
        )
