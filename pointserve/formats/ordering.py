"""Parsing the numbers and timestamps in file names, and sorting files by them."""

import re
from collections.abc import Sequence
from pathlib import Path

_SECONDS_AND_FRACTION = re.compile(r"(?<![\d.])(\d+\.|\d{9,10}[_-])(\d+)(?![\d]|\.\d)")
NANOSECOND_DIGITS = 9
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def list_images(directory: Path) -> list[Path]:
    return sort_naturally([path for path in directory.glob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES])


def sort_naturally(paths: Sequence[Path]) -> list[Path]:
    """Sort by the numeric values in the paths: scan_2 precedes scan_10, and timestamps are in time order."""

    def compute_key(stem: str, path: Path) -> tuple[list[str | int], Path]:
        parts = re.split(r"(\d+)", (path.parent / stem).as_posix().casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], path

    return [path for _, path in sorted(map(compute_key, _pad_fractions(paths), paths))]


def parse_file_numbers(paths: Sequence[Path]) -> list[int] | None:
    """Return the one integer that varies among the names, or None if there is no such integer."""
    rows = [[int(digits) for digits in re.findall(r"\d+", path.stem)] for path in paths]
    if len({len(row) for row in rows}) != 1 or not rows[0]:
        return None
    columns = list(zip(*rows, strict=True))
    varying = [column for column in columns if len(set(column)) > 1] or columns[-1:]
    return list(varying[0]) if len(varying) == 1 and len(set(varying[0])) == len(paths) else None


def parse_timestamps(paths: Sequence[Path]) -> list[list[float]]:
    """Return each possible reading of the names as timestamps, likeliest first. The unit is unknown."""
    matches = [_SECONDS_AND_FRACTION.search(stem) for stem in _pad_fractions(paths)]
    if all(matches):
        raw_matches = [_SECONDS_AND_FRACTION.search(path.stem) for path in paths]
        return [[float(f"{match[1][:-1]}.{match[2]}") for match in item if match] for item in (matches, raw_matches)]
    # Smaller integers are frame numbers, which could equal times in seconds by chance.
    values = [max(map(float, re.findall(r"\d+", path.stem)), default=0) for path in paths]
    return [values] if max(values) >= 1e7 and len(set(values)) == len(values) else []


def _pad_fractions(paths: Sequence[Path]) -> list[str]:
    """Pad the fractions of `sec.fraction` names to one width: nanosecond counts on the left, decimals on the right."""
    fractions = [match[2] for path in paths if (match := _SECONDS_AND_FRACTION.search(path.stem))]
    width = max(map(len, fractions), default=0)
    has_leading_zero = any(len(digits) > 1 and digits[0] == "0" for digits in fractions)
    has_trailing_zero = any(len(digits) > 1 and digits[-1] == "0" for digits in fractions)
    is_integer = not has_leading_zero and (has_trailing_zero or width == NANOSECOND_DIGITS)
    pad = str.rjust if is_integer else str.ljust
    return [_SECONDS_AND_FRACTION.sub(lambda match: match[1] + pad(match[2], width, "0"), path.stem) for path in paths]
