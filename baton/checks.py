"""Checks on values from outside. Each returns the clean value or names the field that is wrong."""

import numbers
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

from baton.errors import InvalidRequestError

T = TypeVar("T")
Check = Callable[[str, Any], T]

MAX_INT = 2**31 - 1


def refuse(name: str, expected: str, value: Any) -> InvalidRequestError:
    shown = reprlib.repr(value).encode(errors="backslashreplace").decode()
    return InvalidRequestError(f"{name} must be {expected}, not {shown}")


def integer(low: int, high: int = MAX_INT) -> Check[int]:
    def check(name: str, value: Any) -> int:
        if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
            value = int(value)  # some JSON writers spell 16 as 16.0
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            raise refuse(name, f"an integer from {low} to {high}", value)
        return int(value)

    return check


def number(low: float, high: float) -> Check[float]:
    def check(name: str, value: Any) -> float:
        real: Any = value
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= real <= high:  # NaN too
            raise refuse(name, f"a number from {low:g} to {high:g}", value)
        return float(value)

    return check


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, "true or false", value)
    return value


def text(max_length: int) -> Check[str]:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or not 0 < len(value) <= max_length:
            raise refuse(name, f"a string of 1 to {max_length} characters", value)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{name} has a lone surrogate at character {error.start}") from None
        return value

    return check


def one_of(*allowed: Any) -> Check[Any]:
    def check(name: str, value: Any) -> Any:
        if not any(type(value) is type(each) and value == each for each in allowed):
            raise refuse(name, "one of " + ", ".join(map(repr, allowed)), value)
        return value

    return check


def many(item: Check[T], max_length: int, min_length: int = 0) -> Check[tuple[T, ...]]:
    def check(name: str, value: Any) -> tuple[T, ...]:
        if not isinstance(value, list | tuple) or not min_length <= len(value) <= max_length:
            raise refuse(name, f"a list of {min_length} to {max_length} items", value)
        return tuple(item(f"{name}[{index}]", each) for index, each in enumerate(value))

    return check


def token_ids(max_length: int, min_length: int = 0) -> Check[tuple[int, ...]]:
    check = many(integer(0), max_length, min_length)

    def quick_check(name: str, value: Any) -> tuple[int, ...]:
        plain = isinstance(value, list | tuple) and 0 < len(value) <= max_length and set(map(type, value)) == {int}
        return tuple(value) if plain and min(value) >= 0 and max(value) <= MAX_INT else check(name, value)

    return quick_check


def texts(max_count: int, max_length: int) -> Check[tuple[str, ...]]:
    """A list of strings, or one string alone."""
    check = many(text(max_length), max_count)
    return lambda name, value: check(name, [value] if isinstance(value, str) else value)


def mapping(name: str, value: Any, known: Any = None) -> dict[str, Any]:
    """An object without its nulls, which mean unset. With `known`, it may have no other keys."""
    if not isinstance(value, dict):
        raise refuse(name, "an object", value)
    given = {key: item for key, item in value.items() if item is not None}
    if known is not None and (unknown := [key for key in given if key not in known]):
        raise InvalidRequestError(f"{name} has an unknown or unsupported field: {ascii(unknown[0])[:100]}")
    return given
