"""Read a gRPC request. An empty chat message is 2 bytes on the wire and 150 in memory, so fields are counted first."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from baton.errors import InvalidRequestError
from baton.router.intake.sizes import check_brackets

M = TypeVar("M", bound=Message)

MAX_FIELDS = 2**19  # a chat with all the tool calls that it may have needs two thirds of this

# Wire types:
_VARINT = 0
_SIZED = 2
_FIXED_BYTES = {1: 8, 5: 4}


def load(kind: type[M], data: bytes) -> M:
    check_brackets(data)  # tools and their calls are JSON in its strings
    try:
        if len(data) > MAX_FIELDS and any(islice(_fields(kind.DESCRIPTOR, memoryview(data)), MAX_FIELDS, None)):
            raise InvalidRequestError(f"the message has more than {MAX_FIELDS} fields")
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(f"the message is not a {kind.DESCRIPTOR.full_name}") from None


def _fields(descriptor: Any, data: memoryview) -> Iterator[bool]:
    """True for each field at any depth. A packed list is one."""
    at = 0
    while at < len(data):
        yield True
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _SIZED:
            size, at = _varint(data, at)
            if number < 2**29 and (field := descriptor.fields_by_number.get(number)) and field.message_type:
                yield from _fields(field.message_type, data[at : at + size])
            at += size
        else:
            at += _FIXED_BYTES.get(wire_type, 0)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError
