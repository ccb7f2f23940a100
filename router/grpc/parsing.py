"""Parses a gRPC request, unless it would take too much memory.

An empty chat message is 2 bytes on the wire and 150 in memory, so the fields of a long request are counted first.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from baton.checks import check_brackets, check_text_bytes
from baton.errors import InvalidRequestError
from baton.v1.inference_pb2 import ChatRequest, ContentPart

M = TypeVar("M", bound=Message)

MAX_FIELDS = 2**19  # a chat with all the tool calls that it may have needs two thirds of this
_IMAGE_FIELDS = {ContentPart.DESCRIPTOR.fields_by_name[name] for name in ("image", "image_url")}
_MESSAGES_FIELD = ChatRequest.DESCRIPTOR.fields_by_name["messages"]
_SLICE_BYTES = 2**20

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
        text = _without_images(kind, data)
        check_brackets(text)
        message = kind()
        if text is data:
            message.MergeFromString(data)
        else:
            _merge_in_slices(message, memoryview(data))
        return message
    except DecodeError:
        raise InvalidRequestError(f"the message is not a {kind.DESCRIPTOR.full_name}") from None


def _without_images(kind: type[M], data: bytes) -> bytes:
    """Return the bytes around a message's images. Refuse a message with too many of those, or with too many fields."""
    view = memoryview(data)
    parts = []
    at = 0
    for num_fields, (field, start, stop) in enumerate(_fields(kind.DESCRIPTOR, view, 0), 1):
        if num_fields > MAX_FIELDS:
            raise InvalidRequestError(f"the message has more than {MAX_FIELDS} fields")
        if field in _IMAGE_FIELDS:
            parts.append(view[at:start])
            at = stop
    parts.append(view[at:])
    check_text_bytes(sum(map(len, parts)))
    return b"".join(parts) if at else data


def _merge_in_slices(message: Any, data: memoryview) -> None:
    """Parse a few whole fields at a time. Protobuf keeps the GIL, so other threads run only between two slices."""
    done = 0
    field_start = 0
    for field, start, stop in _fields(message.DESCRIPTOR, data, 0, is_deep=False):
        if field == _MESSAGES_FIELD and start + _SLICE_BYTES < stop <= len(data):
            message.MergeFromString(data[done:field_start])
            _merge_in_slices(message.messages.add(), data[start:stop])
            done = stop
        elif stop - done > _SLICE_BYTES:
            message.MergeFromString(data[done:stop])
            done = stop
        field_start = stop
    message.MergeFromString(data[done:])


def _fields(descriptor: Any, data: memoryview, at: int, is_deep: bool = True) -> Iterator[tuple[Any, int, int]]:
    """Yield each field from `at` on, with where its value starts and stops. A packed list is one field.

    If `is_deep`, the fields within a field follow it.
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
        yield field, start, at
        if is_deep and field and field.message_type:
            yield from _fields(field.message_type, data[:at], start)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the integer that starts at `at`, and the place after it."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError
