"""Parses a gRPC request, unless it would take too much memory.

An empty chat message is 2 bytes on the wire and 150 in memory, so the fields of a long request are counted first.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from baton.checks import check_brackets, check_text_bytes
from baton.errors import InvalidRequestError
from baton.v1.inference_pb2 import ContentPart

M = TypeVar("M", bound=Message)

MAX_FIELDS = 2**19  # a chat with all the tool calls that it may have needs two thirds of this
_IMAGE_FIELDS = {ContentPart.DESCRIPTOR.fields_by_name[name] for name in ("image", "image_url")}

# Protobuf's encoding has these wire types, and field numbers of 29 bits.
_MAX_FIELD_NUMBER = 2**29 - 1
_VARINT = 0
_SIZED = 2
_FIXED_BYTES = {1: 8, 5: 4}


def load(kind: type[M], data: bytes) -> M:
    try:
        if len(data) <= MAX_FIELDS:
            check_brackets(data)
            return kind.FromString(data)
        # Tools and their calls are JSON in its strings. An image is not, and one in 128 of its bytes is a bracket.
        text, image_ends = _without_images(kind, data)
        check_brackets(text)
        return _merged(kind, data, image_ends)
    except DecodeError:
        raise InvalidRequestError(f"the message is not a {kind.DESCRIPTOR.full_name}") from None


def _without_images(kind: type[M], data: bytes) -> tuple[bytes, list[int]]:
    """Return the bytes around a message's images, and the end of each outermost field that has images.

    Refuse a message with too many of those bytes, or with too many fields.
    """
    view = memoryview(data)
    parts = []
    ends = []
    at = 0
    outer_stop = 0
    for num_fields, (field, start, stop) in enumerate(_fields(kind.DESCRIPTOR, view, 0), 1):
        if num_fields > MAX_FIELDS:
            raise InvalidRequestError(f"the message has more than {MAX_FIELDS} fields")
        outer_stop = max(outer_stop, stop)
        if field in _IMAGE_FIELDS:
            parts.append(view[at:start])
            ends.append(outer_stop)
            at = stop
    parts.append(view[at:])
    check_text_bytes(sum(map(len, parts)))
    return b"".join(parts) if at else data, ends


def _merged(kind: type[M], data: bytes, cuts: list[int]) -> M:
    """Parse a message in slices of whole fields. Protobuf keeps the GIL, so other threads run only between two."""
    message = kind()
    for start, stop in pairwise([0, *cuts, len(data)]):
        message.MergeFromString(memoryview(data)[start:stop])
    return message


def _fields(descriptor: Any, data: memoryview, at: int) -> Iterator[tuple[Any, int, int]]:
    """Yield each field from `at` on, at any depth, with where its value starts and stops. A packed list is one field.

    The descriptor is yielded only for a known field that has a size, and None for any other.
    """
    while at < len(data):
        tag, start = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        field = None
        if wire_type == _VARINT:
            _, at = _varint(data, start)
        elif wire_type == _SIZED:
            size, start = _varint(data, start)
            at = start + size
            field = descriptor.fields_by_number.get(number) if number <= _MAX_FIELD_NUMBER else None
        else:
            at = start + _FIXED_BYTES.get(wire_type, 0)
        yield field, start, min(at, len(data))
        if field and field.message_type:
            yield from _fields(field.message_type, data[:at], start)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the integer that starts at `at`, and the place after it."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError
