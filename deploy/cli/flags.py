"""Every option of a config class, as a flag of a command."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, get_origin, get_type_hints

from typer import Option

from baton.config import AccessConfig, ClusterConfig, EngineConfig, IntakeConfig, RouterConfig, keys
from baton.config.objects import merge_objects
from baton.config.options import without_none
from baton.deploy.cli.reporting import one_line_errors

SECTIONS = ClusterConfig, RouterConfig, IntakeConfig, EngineConfig, AccessConfig


def _parameter(field: Field[Any], kind: Any) -> inspect.Parameter:
    # Every default is None, so that a flag which was left out does not override the config file.
    shown = False if field.default in (None, ()) else str(field.default)
    container = get_origin(without_none(kind))
    if container in (tuple, dict):  # the flag can be repeated
        kind = list[str]
    option = Option(
        help=field.metadata["help"],
        rich_help_panel=field.metadata["panel"],
        show_default=shown,
        metavar="JSON" if container is dict else None,
    )
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def _gathered(name: str, value: Any) -> Any:
    """Join the values of a flag that can be repeated."""
    if get_origin(without_none(keys.OPTIONS[name])) is dict:
        return merge_objects(name, value)
    return tuple(value) if isinstance(value, list) else value


def with_config_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets the flags that were given as its `flags`."""
    added = [
        _parameter(field, get_type_hints(section)[field.name])
        for section in SECTIONS
        for field in fields(section)
        if field.metadata.get("flag")
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {each.name: arguments.pop(each.name) for each in added}
        with one_line_errors():
            flags = {name: _gathered(name, value) for name, value in given.items() if value is not None}
        command(flags=flags, **arguments)

    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "flags"] + added
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def with_absolute_paths(flags: dict[str, Any]) -> dict[str, Any]:
    """For flags that are read in another folder. Some name a file only if there is one."""

    def absolute(name: str, value: Any) -> Any:
        if name == "lora_modules":
            pairs = (each.partition("=") for each in value)
            return tuple(label + equals + absolute("model", path) for label, equals, path in pairs)
        is_file = name in ("model", "draft_model", "generation_config") and os.path.exists(value)
        return value.absolute() if isinstance(value, Path) else os.path.abspath(value) if is_file else value

    return {name: absolute(name, value) for name, value in flags.items()}
