"""Lifts the images out of a long JSON body in UTF-8, so that the parser reads only the text around them.

An agent's history can have hundreds of megabytes of screenshots in base64. Python's parser would keep the GIL while it
decoded all of them at once, and a single emoji in the body would make each of their characters take four bytes. Here
each image becomes a string by itself, and other threads run between two of them.
"""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Any

from baton.checks import check_text_bytes

_KEYS = ("url", "image_url", "data")
_MIN_LENGTH = 1024  # a shorter string stays with the text
# This matches a key and the opening quote of its value: a data URL, or the bare base64 that Messages has.
_BEFORE_IMAGE = re.compile(
    rb'"(?:(?:image_)?url"\s*:\s*"(?=data:[^"]{%d})|data"\s*:\s*"(?=[\w+/\\]{%d}))' % (_MIN_LENGTH, _MIN_LENGTH)
)
_WINDOW_BYTES = 2**20  # one search reads so much, since it keeps the GIL too
_BACKSLASH = ord("\\")
_PLAIN_BYTES = bytes(set(range(ord(" "), 128)) - {_BACKSLASH})  # in a JSON string, each of these stands for itself


class LiftedImages:
    """`rest` is the body with a token in each image's place. Parse it with `put_back` as the `object_hook`."""

    def __init__(self, body: bytes) -> None:
        self._by_token: dict[str, str] = {}
        secret = secrets.token_hex(16)  # so that no client can write a token
        view = memoryview(body)
        parts: list[bytes | memoryview] = []
        at = 0
        for start, stop in _places_of_images(body):
            token = f"{secret}{start}"
            self._by_token[token] = _decode(body, start, stop)
            parts += view[at:start], token.encode()
            at = stop
        self.rest = b"".join([*parts, view[at:]]) if parts else body

    def put_back(self, value: dict[str, Any]) -> dict[str, Any]:
        for key in _KEYS:
            if isinstance(given := value.get(key), str):
                value[key] = self._by_token.get(given, given)
        return value


def _places_of_images(body: bytes) -> Iterator[tuple[int, int]]:
    """Yield where each image starts and stops, inside its quotes. Refuse a body with too much text between them."""
    at = 0
    num_image_bytes = 0
    while at < len(body):
        # Windows overlap, so that a match on the edge of one lies whole in the next.
        found = _BEFORE_IMAGE.search(body, at, at + _WINDOW_BYTES + 2 * _MIN_LENGTH)
        if found is None:
            at = min(at + _WINDOW_BYTES, len(body))
        else:
            at = found.end()
            stop = body.find(b'"', at)
            # A quote after a backslash may be part of a text, so such a string is left to the parser.
            if stop >= 0 and _BACKSLASH not in (body[found.start() - 1], body[stop - 1]):
                yield at, stop
                num_image_bytes += stop - at
                at = stop
        check_text_bytes(at - num_image_bytes)


def _decode(body: bytes, start: int, stop: int) -> str:
    """Return the string that the parser would give, which also refuses a raw line break and reads an escaped "/"."""
    windows = (body[at : min(at + _WINDOW_BYTES, stop)] for at in range(start, stop, _WINDOW_BYTES))
    if any(window.translate(None, _PLAIN_BYTES) for window in windows):
        return str(json.loads(body[start - 1 : stop + 1]))
    return str(memoryview(body)[start:stop], "ascii")
