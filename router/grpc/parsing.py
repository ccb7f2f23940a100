"""Parses a gRPC request, unless it would take too much memory.

An empty chat message is 2 bytes on the wire and 150 in memory, so the fields of a long request are counted first.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from baton.checks import check_brackets
from baton.errors import InvalidRequestError

M = TypeVar("M", bound=Message)

MAX_FIELDS = 2**19  # a chat with all the tool calls that it may have needs two thirds of this

# Protobuf's encoding has these wire types, and field numbers of 29 bits.
_MAX_FIELD_NUMBER = 2**29 - 1
_VARINT = 0
_SIZED = 2
_FIXED_BYTES = {1: 8, 5: 4}


def load(kind: type[M], data: bytes) -> M:
    check_brackets(data)  # tools and their calls are JSON in its strings
    try:
        if len(data) > MAX_FIELDS:
            fields_past_the_limit = islice(_fields(kind.DESCRIPTOR, memoryview(data)), MAX_FIELDS, None)
            if any(fields_past_the_limit):
                raise InvalidRequestError(f"the message has more than {MAX_FIELDS} fields")
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(f"the message is not a {kind.DESCRIPTOR.full_name}") from None


def _fields(descriptor: Any, data: memoryview) -> Iterator[bool]:
    """Yield True once for each field, at any depth. A packed list counts as one field."""
    at = 0
    while at < len(data):
        yield True
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _SIZED:
            size, at = _varint(data, at)
            field = descriptor.fields_by_number.get(number) if number <= _MAX_FIELD_NUMBER else None
            if field and field.message_type:
                yield from _fields(field.message_type, data[at : at + size])
            at += size
        else:
            at += _FIXED_BYTES.get(wire_type, 0)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the integer that starts at `at`, and the place after it."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError
