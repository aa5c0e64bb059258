"""Generates a command's flags from the fields of a pydantic model, only when that command is invoked."""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from typer import Option, Typer
from typer.core import TyperCommand
from typer.main import get_command

if TYPE_CHECKING:
    from pydantic import BaseModel
    from pydantic.fields import FieldInfo

Callback = Callable[..., None]


def add_lazy_command(app: Typer, name: str, summary: str, build_callback: Callable[[], Callback]) -> None:
    """Register a command whose callback, and so whose flags, are built on invocation.

    Reading a model's fields imports pydantic and numpy, which `pointserve --help` and other commands must not wait for.
    """

    class LazyCommand(TyperCommand):
        def make_context(self, *args: Any, **kwargs: Any) -> Any:
            command_app = Typer(add_completion=False, rich_markup_mode=None)
            command_app.command(name, help=summary)(build_callback())
            return get_command(command_app).make_context(*args, **kwargs)

    app.command(name, cls=LazyCommand, help=summary)(lambda: None)


def set_parameters(callback: Callback, parameters: Iterable[Parameter]) -> Callback:
    """Replace the signature of `callback`, from which typer reads the flags, and return `callback`."""
    keyword_parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    callback.__signature__ = Signature(keyword_parameters)  # type: ignore[attr-defined]
    return callback


def make_flag(name: str, field: "FieldInfo", flag_type: Any, **option_arguments: Any) -> Parameter:
    """Return the parameter for the flag `name`. It defaults to None or False, so that the field's default applies."""
    help_text = field.description or ""
    if not field.default_factory and flag_type is not bool and field.default not in (None, ()):
        help_text += f" Default: {field.default}."
    if get_origin(value_type := get_value_type(field)) is Literal:
        option_arguments["metavar"] = "|".join(get_args(value_type))
    option = Option(f"--{name.replace('_', '-')}", help=help_text, **option_arguments)
    annotation, default = (bool, False) if flag_type is bool else (flag_type | None, None)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[annotation, option])


def get_value_type(field: "FieldInfo") -> Any:
    """Return the type of `field`, without `| None`."""
    if get_origin(field.annotation) in (Union, UnionType):
        return next(member for member in get_args(field.annotation) if member is not NoneType)
    return field.annotation


def make_option_flags(schema: type["BaseModel"]) -> dict[str, Parameter]:
    """Return a flag for each of a task's options. typer parses plain numbers, and `schema` validates every value."""
    validators = [decorator.info for decorator in schema.__pydantic_decorators__.field_validators.values()]
    text_fields = {name for validator in validators if validator.mode == "before" for name in validator.fields}
    flags = {}
    for name, field in schema.model_fields.items():
        value_type = get_value_type(field)
        is_scalar = value_type in (bool, int, float) and name not in text_fields  # `intensity_scale` accepts "none"
        flags[name] = make_flag(name, field, value_type if is_scalar else str)
    return flags
