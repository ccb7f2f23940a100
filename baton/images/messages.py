"""What a router and its preparing process say to each other.

A message is a header in msgpack and a payload of plain bytes. Nothing is pickled, because the process reads strangers'
files with decoders that are written in C.

The router first sends a `Setup`, and the process answers it. For each image, the router then sends a `Task` with the
image's source as its payload. The process acknowledges the task with an empty message, and then answers it. An answer's
header has either a `result` or a `refusal`.
"""

import socket
import struct
from typing import Any, Literal, NamedTuple

import msgpack

MAX_IMAGE_BYTES = 100 * 2**20  # a phone's JPEG of 200 megapixels has up to about 70 MB
MAX_IMAGE_PIXELS = 250_000_000
MAX_IMAGE_SIDE = 65_535  # as JPEG and GIF have it. Resizing takes memory for each row and each column
MAX_PROCESS_BYTES = 4 * 2**30  # Pillow keeps a pixel in four bytes, and cleaning an image takes up to three copies

_SIZES = struct.Struct("<II")  # of a header and a payload
_MAX_MESSAGE_BYTES = 2**30


class ImageError(Exception):
    """An image cannot be used. The message goes on from the image's name, as in "is not a JPEG"."""


class Setup(NamedTuple):
    """The fields of a model's `ImageProcessing`, and the shape of the tiles that its tower reads."""

    module: str
    name: str
    settings_json: str
    patch_side: int  # in pixels
    group_side: int  # in patches
    num_places: int  # how many patches along one side have an embedding of their place

    @property
    def token_side(self) -> int:
        return self.patch_side * self.group_side


class Task(NamedTuple):
    verb: Literal["measure", "cut"]
    is_data_url: bool  # otherwise the payload is the file itself


class Measure(NamedTuple):
    """What an image will cost, as far as its file's header tells."""

    num_pixels: int  # of the image and of its tiles
    num_tokens: int  # of its tiles


class Tile(NamedTuple):
    """A tile's grid of tokens, and its name."""

    num_rows: int
    num_columns: int
    digest: bytes

    @property
    def num_tokens(self) -> int:
        return self.num_rows * self.num_columns


class Layout(NamedTuple):
    """How an image was cut. The payload that comes with it has the tiles' pixels, one tile after the other."""

    tiles: tuple[Tile, ...]
    crops_in_a_row: int = 0  # if SmolVLM's processor has split the image


def send(connection: socket.socket, header: Any, payload: bytes = b"") -> None:
    packed = msgpack.packb(header)
    connection.sendall(_SIZES.pack(len(packed), len(payload)) + packed)
    if payload:
        connection.sendall(payload)


def receive(connection: socket.socket) -> tuple[Any, bytes]:
    """Return the next message's header and payload, or raise an `OSError`."""
    header_size, payload_size = _SIZES.unpack(_read(connection, _SIZES.size))
    if header_size + payload_size > _MAX_MESSAGE_BYTES:
        raise ConnectionError("the message is too large")
    return msgpack.unpackb(_read(connection, header_size)), _read(connection, payload_size)


def _read(connection: socket.socket, size: int) -> bytes:
    """Wait for all bytes in one system call if possible. After each call, a thread has to wait for the GIL."""
    parts = []
    while size:
        part = connection.recv(size, socket.MSG_WAITALL)
        if not part:
            raise ConnectionError("the other process has gone")
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
