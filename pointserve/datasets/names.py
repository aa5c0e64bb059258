"""Matching class names that differ only in case or in separators, such as `shower_curtain` and `Shower Curtain`."""

import re
from collections.abc import Sequence


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_.-]+", "", name.casefold())


def find_name_index(name: str, names: Sequence[str]) -> int | None:
    """Return the index of `name` in `names`, or None. An exact match takes precedence over a normalized one."""
    if name in names:
        return names.index(name)
    key = normalize_name(name)
    return next((index for index, candidate in enumerate(names) if normalize_name(candidate) == key), None)
