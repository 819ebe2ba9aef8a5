"""Derive command-line flags from the declarations in `config.options`."""

import inspect
from collections.abc import Callable, Container
from functools import wraps
from typing import Annotated, Any

from typer import Context, Option

from ..config.settings import Settings


def _create_flag(name: str, field: Any) -> inspect.Parameter:
    """Return the parameter for the setting `name`: a switch, a string, or a repeatable string."""
    is_switch, is_list = field.annotation in (bool, bool | None), field.annotation == tuple[str, ...] | None
    flag_type = bool if is_switch else list[str] | None if is_list else str | None
    default_text = str(field.default) if field.default else False
    option = Option(
        f"--{name.replace('_', '-')}", help=field.description, metavar=field.title, show_default=default_text
    )
    default = False if is_switch else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[flag_type, option]
    )


def add_flags(*groups: type[Settings], exclude: Container[str] = ()) -> Callable[[Any], Any]:
    """Give a command a flag for each setting of `groups`. Those that the user gives reach it as `**options`, as text.

    The context's `obj`, if any, is first called with the command's name and parameters.
    """
    fields = {name: field for group in groups for name, field in group.get_fields().items()}
    flags = [_create_flag(name, field) for name, field in fields.items() if name not in exclude]

    def decorate(command: Any) -> Any:
        @wraps(command)
        def run_command(context: Context, **values: Any) -> Any:
            unset_names = {flag.name for flag in flags if values[flag.name] in (flag.default, [])}
            values = {name: value for name, value in values.items() if name not in unset_names}
            if context.obj:
                context.obj(context.info_name, values)
            return command(**values)

        *declared, _ = inspect.signature(command).parameters.values()  # the last is **options
        parameters = [inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Context)]
        parameters += declared + flags
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate
