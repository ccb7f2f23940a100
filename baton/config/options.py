"""How a setting is declared and refused."""

import math
from dataclasses import field, fields
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from baton.errors import StartupError


class OptionError(StartupError):
    """It knows its option, so that a config file's reader can name the key as it was written."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name = name
        self.problem = problem

    def __str__(self) -> str:
        return f"--{self.name.replace('_', '-')} {self.problem}"


def option(default: Any, panel: str, text: str, minimum: float | None = None, flag: bool = True) -> Any:
    """`panel` and `text` are for `--help`. An option that is not a `flag` can be set only in a file."""
    return field(default=default, metadata={"panel": panel, "help": text, "minimum": minimum, "flag": flag})


def without_none(kind: Any) -> Any:
    """Return `X` for the type `X | None`, and any other type as it is."""
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def check_options(config: Any) -> None:
    kinds = get_type_hints(type(config))
    for each in fields(config):
        value = getattr(config, each.name)
        kind = kinds[each.name]
        minimum = each.metadata.get("minimum")
        for part in (kind, *get_args(kind)) if value is not None else ():
            if get_origin(part) is Literal and value not in get_args(part):
                raise OptionError(each.name, f"must be one of {', '.join(get_args(part))}, not {value!r}")
        if isinstance(value, float) and math.isinf(value):
            raise OptionError(each.name, f"must be finite, not {value}")
        if minimum is not None and value is not None and not value >= minimum:  # NaN too
            raise OptionError(each.name, f"must be at least {minimum}, not {value}")
