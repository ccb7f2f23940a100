"""Checks on values from outside.

A check is called with a field's name and its value. It returns the clean value, or raises an error that names the
field. Checks are built from each other: `many(integer(0), 8)` takes a list of up to 8 integers that are not negative.
"""

import json
import numbers
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from baton.errors import InvalidRequestError

# Every entry point holds a request to these sizes. docs/api.md lists them.
MAX_BODY_BYTES = 32 * 2**20  # of an HTTP body or a gRPC message, apart from its images
MAX_BODY_BYTES_WITH_IMAGES = 256 * 2**20  # for a model that takes images: a hundred screenshots of 2 MB, in base64
MAX_LOGIT_BYTES = 2**31
MAX_PROMPT_LENGTH = 2**24  # characters or ids
MAX_TEMPLATE_KWARGS_LENGTH = 2**20  # characters, as JSON
MAX_BRACKETS = 2**21  # an empty list is 2 bytes of JSON, and 80 bytes in memory


T = TypeVar("T")
Schema = dict[str, Any]

MAX_INT = 2**31 - 1
MAX_DEPTH = 100  # of free-form JSON; llguidance stops at 128
_MOST_NAMED = 32  # an error's message names at most this many unknown fields


@dataclass(frozen=True)
class Check(Generic[T]):
    """A check, with the JSON schema that /openapi.json shows for it. It refuses all that the schema does, or more."""

    run: Callable[[str, Any], T]
    schema: Schema

    def __call__(self, name: str, value: Any) -> T:
        return self.run(name, value)


def allowing(**schema: Any) -> Callable[[Callable[[str, Any], T]], Check[T]]:
    """Return a decorator that makes a function a `Check` with this schema."""
    return lambda run: Check(run, schema)


class FieldError(InvalidRequestError):
    """An error that knows the wrong field, which OpenAI's error bodies name apart from the message."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def refuse(name: str, expected: str, value: Any) -> InvalidRequestError:
    """Return the error for a field that has another value than is expected."""
    shown = reprlib.repr(value).encode(errors="backslashreplace").decode()
    return FieldError(f"{name} must be {expected}, not {shown}", name)


def max_body_bytes(takes_images: bool) -> int:
    return MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES


def check_text_bytes(num_bytes: int) -> None:
    """Refuse a request that has too many bytes outside its images."""
    if num_bytes > MAX_BODY_BYTES:
        raise InvalidRequestError(f"apart from its images, the request is larger than {MAX_BODY_BYTES >> 20} MiB")


def check_brackets(body: bytes) -> None:
    """Refuse JSON that would take far more memory than its text. Call this before the JSON is parsed."""
    if len(body) > MAX_BRACKETS and body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise InvalidRequestError(f"the request has more than {MAX_BRACKETS} opening brackets")


def integer(low: int, high: int = MAX_INT) -> Check[int]:
    @allowing(type="integer", minimum=low, maximum=high)
    def check(name: str, value: Any) -> int:
        if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
            value = int(value)  # some JSON writers spell 16 as 16.0
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            raise refuse(name, f"an integer from {low} to {high}", value)
        return int(value)

    return check


def number(low: float, high: float) -> Check[float]:
    @allowing(type="number", minimum=low, maximum=high)
    def check(name: str, value: Any) -> float:
        real: Any = value
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= real <= high:  # NaN too
            raise refuse(name, f"a number from {low:g} to {high:g}", value)
        return float(value)

    return check


@allowing(type="boolean")
def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, "true or false", value)
    return value


@allowing()
def ignored(name: str, value: Any) -> None:
    """Accept any value, and drop it. This is the check of a field that cannot change the answer."""


def text(max_length: int, min_length: int = 1) -> Check[str]:
    @allowing(type="string", minLength=min_length, maxLength=max_length)
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or not min_length <= len(value) <= max_length:
            raise refuse(name, f"a string of {min_length} to {max_length} characters", value)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise FieldError(f"{name} has a lone surrogate at character {error.start}", name) from None
        return value

    return check


def one_of(*allowed: Any) -> Check[Any]:
    @allowing(enum=list(allowed))
    def check(name: str, value: Any) -> Any:
        if not any(type(value) is type(each) and value == each for each in allowed):
            raise refuse(name, "one of " + ", ".join(map(repr, allowed)), value)
        return value

    return check


def many(item: Check[T], max_length: int, min_length: int = 0) -> Check[tuple[T, ...]]:
    @allowing(type="array", items=item.schema, minItems=min_length, maxItems=max_length)
    def check(name: str, value: Any) -> tuple[T, ...]:
        if not isinstance(value, list | tuple) or not min_length <= len(value) <= max_length:
            raise refuse(name, f"a list of {min_length} to {max_length} items", value)
        return tuple(item(f"{name}[{index}]", each) for index, each in enumerate(value))

    return check


def token_ids(max_length: int, min_length: int = 0) -> Check[tuple[int, ...]]:
    check = many(integer(0), max_length, min_length)

    @allowing(**check.schema)
    def quick_check(name: str, value: Any) -> tuple[int, ...]:
        # A list can have millions of ids, so each is checked in Python only to find the one that is wrong.
        are_ints = isinstance(value, list | tuple) and 0 < len(value) <= max_length and set(map(type, value)) == {int}
        if are_ints and min(value) >= 0 and max(value) <= MAX_INT:
            return tuple(value)
        return check(name, value)

    return quick_check


def string_or(string: Check[Any], other: Check[Any]) -> Check[Any]:
    """Return a check that gives a string to the first check, and any other value to the second."""

    @allowing(anyOf=[string.schema, other.schema])
    def check(name: str, value: Any) -> Any:
        return (string if isinstance(value, str) else other)(name, value)

    return check


def texts(max_count: int, max_length: int, min_length: int = 1) -> Check[tuple[str, ...]]:
    """Return a check that takes a list of strings, or one string alone."""
    one = text(max_length, min_length)
    return string_or(Check(lambda name, value: (one(name, value),), one.schema), many(one, max_count))


def json_object(max_length: int) -> Check[dict[str, Any]]:
    """Return a check that takes any JSON object, or its text."""
    written = text(max_length)

    @allowing(anyOf=[{"type": "object"}, written.schema])
    def check(name: str, value: Any) -> dict[str, Any]:
        try:
            content = json.loads(written(name, value)) if isinstance(value, str) else value
            if not isinstance(content, dict):
                raise refuse(name, "an object", value)
            spelled = json.dumps(content, ensure_ascii=False, allow_nan=False)
            if len(spelled) > max_length:
                raise FieldError(f"{name} may have {max_length} characters as JSON, not {len(spelled)}", name)
        except FieldError:
            raise
        except RecursionError:
            raise FieldError(f"{name} may be nested {MAX_DEPTH} levels deep", name) from None
        except (ValueError, TypeError) as error:
            raise FieldError(f"{name} is not JSON: {error}", name) from None
        written(name, spelled)  # this refuses a lone surrogate anywhere in the object
        if _depth(content) > MAX_DEPTH:
            raise FieldError(f"{name} may be nested {MAX_DEPTH} levels deep", name)
        return content

    return check


def _depth(value: Any) -> int:
    level = [value]
    depth = 0
    while level := [each for each in level if isinstance(each, dict | list | tuple)]:
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def mapping(name: str, value: Any, known: Any = None) -> dict[str, Any]:
    """Return an object without its nulls, which mean unset. If `known` is given, any other key is refused."""
    if not isinstance(value, Mapping):
        raise refuse(name, "an object", value)
    given = {key: item for key, item in value.items() if item is not None}
    if known is not None and (unknown := [key for key in given if key not in known]):
        shown = [ascii(key)[:100] for key in unknown[:_MOST_NAMED]]
        what = (
            "an unknown or unsupported field" if len(unknown) == 1 else f"{len(unknown)} unknown or unsupported fields"
        )
        raise FieldError(f"{name} has {what}: {', '.join(shown)}", shown[0].strip("'"))
    return given


def record(
    fields: Mapping[str, Check[Any]], required: Collection[str] = (), drops_unknown: bool = False
) -> Check[dict[str, Any]]:
    """Return a check that takes an object with these fields, and leaves out those that are `ignored`.

    The body of a request has no name, so its check is called with the name "".
    """
    null = {"type": "null"}
    properties = {
        key: each.schema if key in required else {"anyOf": [each.schema, null]} for key, each in fields.items()
    }

    @allowing(type="object", properties=properties, required=list(required), additionalProperties=drops_unknown or null)
    def check(name: str, value: Any) -> dict[str, Any]:
        given = mapping(name or "the request", value, None if drops_unknown else fields)
        if missing := [key for key in required if key not in given]:
            raise FieldError(f"{name or 'the request'} needs {missing[0]}", f"{name}.{missing[0]}".lstrip("."))
        known = {key: item for key, item in given.items() if key in fields} if drops_unknown else given
        clean = {key: fields[key](f"{name}.{key}" if name else key, item) for key, item in known.items()}
        return {key: item for key, item in clean.items() if item is not None}

    return check
