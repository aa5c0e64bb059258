"""Colours for classes and instances."""

import colorsys

Colour = tuple[int, int, int]
UNLABELLED_COLOUR: Colour = (60, 60, 60)
NO_INSTANCE_COLOUR: Colour = (150, 150, 150)


def make_distinct_colour(index: int) -> Colour:
    """Return colour `index` of a sequence whose hues are a golden angle apart, so that consecutive colours differ."""
    red, green, blue = (
        round(255 * value) for value in colorsys.hsv_to_rgb(0.382 * index % 1, 0.7, 0.95 - 0.2 * (index % 2))
    )
    return red, green, blue


def make_palette(colour_count: int) -> list[Colour]:
    return [make_distinct_colour(index) for index in range(colour_count)]
