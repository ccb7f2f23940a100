"""Where a prompt has its images.

An image is one or more *tiles*, each of which the vision tower reads alone. A tile takes consecutive tokens of the
prompt, its *span*. A request carries only the spans. A worker that has to encode a tile asks the router for its pixels.
"""

import hashlib
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

from baton.errors import InvalidRequestError

_DIGEST_BYTES = hashlib.sha256().digest_size


class ImageSpan(NamedTuple):
    """One tile's tokens in a prompt. They stand for a grid, row by row."""

    start: int
    num_rows: int
    num_columns: int
    digest: bytes  # the SHA-256 of the tile's size and pixels

    @property
    def num_tokens(self) -> int:
        return self.num_rows * self.num_columns

    @property
    def stop(self) -> int:
        return self.start + self.num_tokens


def without_start(spans: Sequence[ImageSpan], num_tokens: int) -> tuple[int, list[ImageSpan]]:
    """Drop a prompt's first tokens, and the rest of any tile that they cut. Return how many, and the spans left."""
    num_dropped = next((span.stop for span in spans if span.start < num_tokens < span.stop), num_tokens)
    return num_dropped, [span._replace(start=span.start - num_dropped) for span in spans if span.start >= num_dropped]


class PixelSource(Protocol):
    async def read(self, digest: bytes) -> bytes:
        """Return a tile of the request as [height, width, 3] of RGB bytes, or raise a `BatonError`.

        Its height and width are its span's rows and columns, times the tower's `token_side`.
        """


def tiles_in(spans: Sequence[ImageSpan], start: int, stop: int) -> range:
    """Return the indices of the spans that end after `start` and begin before `stop`."""
    return range(bisect_right(spans, start, key=attrgetter("stop")), bisect_left(spans, stop, key=attrgetter("start")))


def describe_tiles(spans: Sequence[ImageSpan], start: int, stop: int) -> bytes:
    """Spell out which tiles have tokens from `start` to `stop`, and where each begins. Text alone gives no bytes."""
    tiles = (spans[index] for index in tiles_in(spans, start, stop))
    return b"".join(struct.pack("<i", span.start - start) + _content(span) for span in tiles)


def tile_name(span: ImageSpan, cache_salt: str | None) -> bytes:
    """Return what workers and routers call a tile's embeddings. It is longer than any block's name."""
    return hashlib.blake2b(_content(span) + (cache_salt or "").encode(), digest_size=20).digest()


def _content(span: ImageSpan) -> bytes:
    return struct.pack("<ii", span.num_rows, span.num_columns) + span.digest


def check_spans(spans: Sequence[ImageSpan], prompt_ids: list[int], image_token_id: int) -> None:
    """Refuse spans that do not lie one after another on the prompt's image tokens."""
    free_from = 0
    for span in spans:
        if min(span.num_rows, span.num_columns) < 1 or len(span.digest) != _DIGEST_BYTES:
            raise InvalidRequestError(f"the image at token {span.start} has no size, or no SHA-256 digest")
        if span.start < free_from or prompt_ids[span.start : span.stop].count(image_token_id) != span.num_tokens:
            raise InvalidRequestError(f"the image at token {span.start} has no image tokens of its own in the prompt")
        free_from = span.stop
