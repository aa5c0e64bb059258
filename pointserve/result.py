"""A task's result: the same type in a pipeline, the gateway and the client."""

from dataclasses import dataclass, field
from typing import Any

from pointserve.cloud import Array
from pointserve.errors import PointserveError


@dataclass
class Result:
    """Arrays and details are also attributes: `result.labels`, `result.classes`."""

    model: str = ""
    arrays: dict[str, Array] = field(default_factory=dict)  # one entry for every input point, in input order
    details: dict[str, Any] = field(default_factory=dict)  # plain JSON values
    warnings: list[str] = field(default_factory=list)
    timings_ms: dict[str, float] = field(default_factory=dict)
    frame_id: Any = None  # in a stream: the id that the frame was given, or else its position
    error: PointserveError | None = None  # in a stream, why this frame failed

    def __getattr__(self, name: str) -> Any:
        attributes = vars(self)
        for values in (attributes.get("arrays", {}), attributes.get("details", {})):
            if name in values:
                return values[name]
        cause = f": the frame failed with {attributes['error']!r}" if attributes.get("error") else ""
        raise AttributeError(f"this result has no {name}{cause}")
