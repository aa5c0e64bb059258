"""Parsing of text headers."""

import re

from pointserve.errors import InvalidInput, quote_truncated

MAX_HEADER_BYTES = 1 << 20


def get_bom_length(data: bytes | memoryview) -> int:
    return 3 if data[:3] == b"\xef\xbb\xbf" else 0


def split_header(data: memoryview, last_line: bytes, format_name: str) -> tuple[list[list[str]], memoryview]:
    """Return the lower-case words of each header line up to the one that matches `last_line`, and the body after it."""
    head = bytes(data[:MAX_HEADER_BYTES])
    # A binary body may start with a line feed, so the last line must end in the same way as the previous one.
    end = re.search(rb"(?i)(?:(\r\n)|[\r\n])[ \t]*" + last_line + rb"[ \t]*(?(1)\r?\n|[\r\n])", head)
    if end is None:
        raise InvalidInput(f"the {format_name} header has no final line; the file is truncated or damaged")
    lines = head[: end.end()].decode("utf-8-sig", "replace").lower().splitlines()
    return [words for line in lines if (words := line.split())], data[end.end() :]


def parse_count(word: str, description: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", word):
        raise InvalidInput(f"the header gives {description} as {quote_truncated(word)}, which is not a count")
    return int(word)


def read_header_lines(data: memoryview, body: memoryview) -> list[str]:
    """Return the same lines as `split_header`, with their original case and spacing."""
    text = bytes(data[: len(data) - len(body)]).decode("utf-8-sig", "replace")
    return [line.lstrip() for line in text.splitlines() if line.strip()]
