"""Every option of a config class, as a flag of a command."""

import functools
import inspect
import json
import os
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, get_origin, get_type_hints

from typer import Context, Option

from baton.config import AccessConfig, ClusterConfig, EngineConfig, IntakeConfig, RouterConfig, keys
from baton.config.findings import Findings
from baton.config.options import without_none
from baton.deploy.cli.arguments.command import FINDINGS
from baton.deploy.cli.arguments.review import report
from baton.deploy.cli.reporting import one_line_errors

SECTIONS = ClusterConfig, RouterConfig, IntakeConfig, EngineConfig, AccessConfig


def _parameter(field: Field[Any], kind: Any) -> inspect.Parameter:
    # Every default is None, so that a flag which was left out does not override the config file.
    shown = False if field.default in (None, ()) else str(field.default)
    container = get_origin(without_none(kind))
    if container is tuple:  # the flag can be repeated
        kind = list[str]
    elif container is dict:
        kind = str
    option = Option(
        help=field.metadata["help"],
        rich_help_panel=field.metadata["panel"],
        show_default=shown,
        metavar="JSON" if container is dict else None,
    )
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


@functools.cache
def _config_parameters() -> tuple[inspect.Parameter, ...]:
    kinds = {section: get_type_hints(section) for section in SECTIONS}
    return tuple(
        _parameter(field, kinds[section][field.name])
        for section in SECTIONS
        for field in fields(section)
        if field.metadata.get("flag")
    )


def _gathered(name: str, value: Any) -> Any:
    """Give a list or an object the type that its option has."""
    if get_origin(without_none(keys.OPTIONS[name])) is dict:
        return json.loads(value)
    return tuple(value) if isinstance(value, list) else value


def with_config_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets the flags that were given as its `flags`.

    A command that takes `findings` must report them, after it has added its own. For any other, that is done here.
    """
    own = inspect.signature(command).parameters
    added = _config_parameters()

    @functools.wraps(command)
    def run(typer_context: Context, **arguments: Any) -> None:
        findings: Findings = typer_context.meta[FINDINGS]
        given = {each.name: arguments.pop(each.name) for each in added}
        flags = {name: _gathered(name, value) for name, value in given.items() if value is not None}
        flags = dict.fromkeys(findings.unset) | flags
        if "findings" in own:
            arguments["findings"] = findings
        else:
            if findings.stored_format:
                findings.refuse(f"--quantization {findings.stored_format} can be given only where a model is loaded")
            with one_line_errors():
                report(findings)
        command(flags=flags, **arguments)

    context = inspect.Parameter("typer_context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Context)
    parameters = [context, *(each for each in own.values() if each.name not in ("flags", "findings")), *added]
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
