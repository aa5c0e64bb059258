"""The error types. Each protocol maps their codes once. A message names the cause and the remedy."""


class PointserveError(Exception):
    """An internal error, and the base class of the others."""

    code = "internal"


class InvalidInput(PointserveError):
    code = "invalid_input"


class NotFound(PointserveError):
    code = "not_found"


class TooLarge(PointserveError):
    code = "too_large"


class Unauthenticated(PointserveError):
    code = "unauthenticated"


class Forbidden(PointserveError):
    code = "forbidden"


class Busy(PointserveError):
    """The server is full; the same request can succeed a moment later."""

    code = "busy"


class Unavailable(PointserveError):
    """A dependency of the request is down or cannot load."""

    code = "unavailable"


class StorageFull(PointserveError):
    """The map store is out of space. Nothing was changed, and a retry will not help."""

    code = "storage_full"


class DeadlineExceeded(PointserveError):
    code = "deadline_exceeded"


class Cancelled(PointserveError):
    code = "cancelled"


class Dropped(PointserveError):
    """A stream in latest-frame mode skipped this frame for a newer one."""

    code = "dropped"


def create_error(code: str, detail: str) -> PointserveError:
    """Rebuild an error that crossed a process boundary."""
    error_types = {error_type.code: error_type for error_type in PointserveError.__subclasses__()}
    return error_types.get(code, PointserveError)(detail)


def quote_truncated(text: object) -> str:
    """Escape and truncate untrusted `text` for a message, a header or a log line."""
    content = str(text)
    return repr(content if len(content) <= 60 else content[:60] + "...")
