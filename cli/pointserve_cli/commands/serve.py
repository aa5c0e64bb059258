"""`pointserve serve`. Its flags, environment variables and defaults come from the gateway's `Settings`."""

from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_origin

from typer import BadParameter

from pointserve_cli.generated_flags import Callback, get_value_type, make_flag, set_parameters
from pointserve_cli.options import drop_unset, split_commas

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

SUMMARY = "Serve REST and gRPC."


def build_callback() -> Callback:
    from pydantic import ValidationError

    from pointserve_gateway.settings import Settings

    fields: dict[str, FieldInfo] = Settings.__pydantic_fields__  # type: ignore[attr-defined]
    flags = {name: _make_settings_flag(name, field) for name, field in fields.items()}

    def start_server(**flag_values: Any) -> None:
        from pointserve_gateway.server import run_server

        values = drop_unset(**{name: flag_values[flag.name] for name, flag in flags.items()})
        try:
            settings = Settings(**{name: _convert_value(value, fields[name]) for name, value in values.items()})
        except ValidationError as error:  # NaN passes typer's range check
            details = error.errors()[0]
            raise BadParameter(details["msg"], param_hint=f"--{details['loc'][0]}".replace("_", "-")) from None
        run_server(settings)

    return set_parameters(start_server, flags.values())


def _make_settings_flag(field_name: str, field: "FieldInfo") -> Parameter:
    from pointserve_gateway.settings import Flag

    flag = next((item for item in field.metadata if isinstance(item, Flag)), Flag())
    name, value_type = flag.name or field_name, get_value_type(field)
    flag_type: Any = value_type if value_type in (bool, int, float, Path) else str
    if get_origin(value_type) in (tuple, dict):  # a repeatable flag
        flag_type = list[Path] if Path in get_args(value_type) else list[str]
    return make_flag(
        name,
        field,
        flag_type,
        envvar=[f"POINTSERVE_{name.upper()}", *flag.fallback_variables],
        metavar=flag.metavar,
        min=next((item.ge for item in field.metadata if hasattr(item, "ge")), None),
        max=next((item.le for item in field.metadata if hasattr(item, "le")), None),
        exists=flag.is_input_file,
        dir_okay=not flag.is_input_file,
    )


def _convert_value(value: Any, field: "FieldInfo") -> Any:
    """Convert the value of a flag that was passed to the type of its settings field."""
    if field.annotation is bool:
        return not field.default  # --no-bundled clears `bundled`
    if field.annotation == tuple[str, ...]:
        return split_commas(value)
    if field.annotation == dict[str, str]:
        if not all("=" in entry for entry in split_commas(value)):
            raise BadParameter("expected TASK=NAME", param_hint="--default")
        return dict(entry.split("=", 1) for entry in split_commas(value))
    return value
