"""Splits a method's arguments or result into JSON and arrays, and rebuilds it.

Both directions follow the type annotations, so a message never names a class. `Method` lists the supported types.
"""

from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.schemas import Options, parse_options


@dataclass(frozen=True)
class _SerializedCloud:
    """The parts of a `Cloud` that a model may read. What only the writers need stays in the gateway."""

    rows: Array
    fields: dict[str, Array]
    rgb: Array | None
    faces: Array | None
    images: tuple[bytes, ...]
    warnings: tuple[str, ...]
    units: str | None
    height_units: str | None
    up: str | None
    crs: str | None
    grid_shape: tuple[int, ...] | None
    viewpoint: tuple[float, ...] | None


_COPIED_CLOUD_FIELDS = [field.name for field in fields(_SerializedCloud) if field.name != "rows"]


@cache
def _get_field_types(value_type: type) -> dict[str, Any] | None:
    """Return None unless `value_type` is a dataclass."""
    return get_type_hints(value_type) if is_dataclass(value_type) else None


@cache
def _parse_annotation(annotation: Any) -> tuple[Any, Any]:
    """Return the class of a non-None value and, for a container, the annotation of its items."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        members = [member for member in arguments if member is not NoneType]
        return _parse_annotation(members[0]) if len(members) == 1 else (object, None)
    if annotation == Array:
        return np.ndarray, None
    if origin in (list, tuple, dict):
        return origin, arguments[1 if origin is dict else 0]
    return (annotation if isinstance(annotation, type) else object), None


def serialize_value(annotation: Any, value: Any, arrays: list[Array]) -> Any:
    """Return `value` as JSON. Each array is appended to `arrays`, uncopied, and replaced by its index."""
    value_type, item_type = _parse_annotation(annotation)
    if value is None or item_type is Any:
        return value
    if value_type in (np.ndarray, bytes):
        arrays.append(np.frombuffer(value, np.uint8) if value_type is bytes else value)
        return len(arrays) - 1
    if value_type is dict:
        return {key: serialize_value(item_type, item, arrays) for key, item in value.items()}
    if value_type in (list, tuple):
        return [serialize_value(item_type, item, arrays) for item in value]
    if value_type is Cloud:
        cloud = _SerializedCloud(value.to_array(), **{name: getattr(value, name) for name in _COPIED_CLOUD_FIELDS})
        return serialize_value(_SerializedCloud, cloud, arrays)
    if issubclass(value_type, Options):
        names = None if value_type is Options else set(value_type.model_fields)  # `value` may be of a subclass
        return value.model_dump(include=names, exclude_unset=True)
    if (field_types := _get_field_types(value_type)) is not None:
        return {name: serialize_value(field_types[name], getattr(value, name), arrays) for name in field_types}
    return value.item() if isinstance(value, np.generic) else value


def deserialize_value(annotation: Any, content: Any, arrays: list[Array], options_type: type[Options]) -> Any:
    """Invert `serialize_value`. A field that is annotated as plain `Options` is parsed as `options_type`."""

    def deserialize_item(item_annotation: Any, item: Any) -> Any:
        return deserialize_value(item_annotation, item, arrays, options_type)

    value_type, item_type = _parse_annotation(annotation)
    if content is None:
        return None
    if value_type in (np.ndarray, bytes):
        return arrays[content].tobytes() if value_type is bytes else arrays[content]
    if value_type is dict:
        return {key: deserialize_item(item_type, item) for key, item in content.items()}
    if value_type in (list, tuple):
        return value_type(deserialize_item(item_type, item) for item in content)
    if value_type is Cloud:
        cloud = deserialize_item(_SerializedCloud, content)
        return replace(Cloud.from_array(cloud.rows), **{name: getattr(cloud, name) for name in _COPIED_CLOUD_FIELDS})
    if issubclass(value_type, Options):
        return parse_options(options_type if value_type is Options else value_type, content)
    if (field_types := _get_field_types(value_type)) is not None:
        return value_type(**{name: deserialize_item(field_types[name], content[name]) for name in field_types})
    return content
