"""Terminal output."""

import sys


def format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def print_stderr(line: str) -> None:
    print(escape_unprintable(line), file=sys.stderr)


def escape_unprintable(line: str) -> str:
    """Escape control characters, so that names from files and prompts cannot inject terminal escape sequences."""
    return line if line.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
