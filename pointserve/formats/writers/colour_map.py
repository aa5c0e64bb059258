"""The colours of a result: by instance if it has instances, and otherwise by class."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.models.card import Card
from pointserve.models.palette import NO_INSTANCE_COLOUR, UNLABELLED_COLOUR, Colour, make_distinct_colour, make_palette
from pointserve.result import Result


class LegendEntry(NamedTuple):
    """One row of a legend."""

    colour: Colour | None
    name: str
    value: str


def get_class_colours(result: Result, card: Card) -> list[Colour]:
    """Return one colour per class of `result`, whose classes may differ from the card's, as with a text prompt."""
    card_colours = card.colours if card.is_prefix_of(result.classes) else []
    return [*card_colours, *make_palette(len(result.classes))[len(card_colours) :]]


def get_instance_colours(result: Result) -> list[Colour]:
    """Return one colour per instance, by its id, so that a track keeps its colour."""
    return [make_distinct_colour(instance["id"] % 2**32) for instance in result.details.get("instances") or []]


def compute_point_colours(result: Result, card: Card) -> Array:
    colour_indices = result.arrays.get("instance_ids", result.labels)
    rgb: Array = np.array(_build_colour_table(result, card), np.uint8).take(colour_indices, axis=0)
    return rgb


def build_legend(result: Result, card: Card) -> list[LegendEntry]:
    """Return the instances by descending score, or else the classes that have points, by descending point count."""
    colours, colour_indices = _build_colour_table(result, card), result.arrays.get("instance_ids", result.labels)
    unlabelled_count, *counts = np.bincount(colour_indices + 1, minlength=len(colours)).tolist()
    if "instance_ids" in result.arrays:
        entries = [
            LegendEntry(colour, instance["class"], f"{instance['score']:.2f}")
            for colour, instance in zip(colours, result.instances, strict=False)
        ]
        return entries + [LegendEntry(NO_INSTANCE_COLOUR, "no instance", "")] * bool(unlabelled_count)
    order = sorted((i for i, count in enumerate(counts) if count), key=lambda i: -counts[i])
    entries = [LegendEntry(colours[i], result.classes[i], f"{counts[i]:,}") for i in order]
    return entries + [LegendEntry(UNLABELLED_COLOUR, "no label", f"{unlabelled_count:,}")] * bool(unlabelled_count)


def _build_colour_table(result: Result, card: Card) -> list[Colour]:
    """Return one colour per instance or class, and a last one for index -1."""
    if "instance_ids" in result.arrays:
        return [*get_instance_colours(result), NO_INSTANCE_COLOUR]
    return [*get_class_colours(result, card), UNLABELLED_COLOUR]
