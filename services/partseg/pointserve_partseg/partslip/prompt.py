"""Parsing of a prompt: comma-separated part names."""

import re
import unicodedata

MAX_NAME_COUNT, MAX_NAME_LENGTH = 32, 64
MAX_PROMPT_LENGTH = 4096
PULL_COMMAND = "pointserve models pull partslip --models DIR"
NOT_PULLED_MESSAGE = (
    f"a prompt needs the partslip model, which is not installed; run `{PULL_COMMAND}`, then pass the same --models DIR"
)


def normalize_part_name(name: str) -> str:
    """Return the form that the detector encodes, and that keys the prompt offsets."""
    return " ".join(unicodedata.normalize("NFKC", name).lower().split())


def split_prompt(prompt: str) -> list[str]:
    """Return the distinct names, in their original order and spelling. Raises ValueError if `prompt` is invalid."""
    if len(prompt) > MAX_PROMPT_LENGTH:
        raise ValueError(f"it has {len(prompt):,} characters, and the limit is {MAX_PROMPT_LENGTH:,}")
    names: dict[str, str] = {}
    for item in re.split("[,\uff0c\u3001\u060c]", prompt):  # also the commas of East Asian and Arabic text
        if name := " ".join(item.split()):
            names.setdefault(normalize_part_name(name), name)
    return validate_part_names(list(names.values()))


def validate_part_names(names: list[str]) -> list[str]:
    if not names:
        raise ValueError("it names no part; send comma-separated names, such as lid,handle")
    if len(names) > MAX_NAME_COUNT:
        raise ValueError(f"it names {len(names)} parts, and the limit is {MAX_NAME_COUNT}")
    if (max_length := max(map(len, names))) > MAX_NAME_LENGTH:
        raise ValueError(
            f"a name has {max_length} characters, and the limit is {MAX_NAME_LENGTH}; separate names with commas"
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for name in names for character in name):
        raise ValueError("it has a control character; send plain text")
    return names
