"""Find and replace the parts of a description."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, TypeVar

from baton.models.architecture.layers import Keeper

Part = TypeVar("Part")


Whole = TypeVar("Whole")


def parts_of(whole: Any, kind: type[Part]) -> Iterator[Part]:
    """Yield every part of that kind in a description, in order."""
    waiting = [whole]
    while waiting:
        part = waiting.pop()
        if isinstance(part, kind):
            yield part
        elif isinstance(part, tuple):
            waiting += reversed(part)
        elif names := _field_names(part.__class__):
            waiting += [getattr(part, name) for name in reversed(names)]


def keepers_of(part: Any) -> Iterator[Keeper]:
    """Yield the part if it has `kept`, and then every part inside it that has. Equal parts would share their place."""
    if hasattr(type(part), "kept"):
        yield part
    for inner in part if isinstance(part, tuple) else (getattr(part, name) for name in _field_names(part.__class__)):
        if is_dataclass(inner) or (isinstance(inner, tuple) and inner and is_dataclass(inner[0])):
            yield from keepers_of(inner)


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    """A start walks the description many times, and `fields` would take most of that time."""
    return tuple(each.name for each in fields(kind)) if is_dataclass(kind) else ()


def changed(whole: Whole, kind: type[Part], change: Callable[[Part], Part]) -> Whole:
    """A description with each part of that kind replaced."""
    result: Any = whole
    if isinstance(whole, kind):
        result = change(whole)
    elif is_dataclass(whole) and not isinstance(whole, type):
        result = replace(
            whole, **{each.name: changed(getattr(whole, each.name), kind, change) for each in fields(whole)}
        )
    elif isinstance(whole, tuple):
        result = tuple(changed(item, kind, change) for item in whole)
    same: Whole = result
    return same
