"""What the images of a step's chunks mean for each of its rows. Both runners start from this.

Rows count through the chunks' tokens, in order. Positions are given as offsets from a token's own, so that plain text
has only zeros.
"""

from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from baton.engine.runner import Chunk
from baton.models.architecture import Architecture

NUM_AXES = 3

_IMAGES = attrgetter("images")
_ROPE_SHIFT = attrgetter("rope_shift")


class Offsets(NamedTuple):
    """A token at position 9, whose tile starts at 5 and has 2 rows of 3, has the rotary position (5, 6, 6).

    So its `rope` is (-4, -3, -3). The tile ends at position 10, so its `num_ahead` is 1.
    """

    rope: np.ndarray  # [rows, (time, row, column)]
    num_ahead: np.ndarray  # [rows]: the later tokens that a row sees in a layer that `sees_whole_tile`

    @classmethod
    def of_text(cls, num_rows: int) -> "Offsets":
        return cls(np.zeros((num_rows, NUM_AXES), np.int64), np.zeros(num_rows, np.int64))


class ImageRows(NamedTuple):
    rows: np.ndarray  # [image tokens] of int64
    embeddings: np.ndarray  # [image tokens, the stage's levels, size] of float32


def has_images(chunks: list[Chunk]) -> bool:
    """Every step asks this, so it runs no Python for a chunk."""
    return any(map(_IMAGES, chunks))


def offsets_of(chunks: list[Chunk], model: Architecture) -> Offsets | None:
    """Return None if all rows are as plain text, or if the model reads no offsets."""
    if not reads_offsets(model) or not (has_images(chunks) or any(map(_ROPE_SHIFT, chunks))):
        return None
    lengths = [len(chunk.token_ids) for chunk in chunks]
    offsets = Offsets.of_text(sum(lengths))
    offsets.rope[:] = np.repeat(list(map(_ROPE_SHIFT, chunks)), lengths)[:, None]
    for chunk, first in zip(chunks, _first_rows(chunks), strict=True):
        if chunk.images is None:
            continue
        rows = slice(first, first + len(chunk.token_ids))
        positions = chunk.start + np.arange(len(chunk.token_ids))
        if model.has_rope_axes:
            offsets.rope[rows] = chunk.images.rope_positions - positions[:, None]
        if model.sees_whole_tiles:
            assert chunk.images.last_seen.max() == positions[-1], "the chunk ends inside a tile"
            offsets.num_ahead[rows] = chunk.images.last_seen - positions
    return offsets


def reads_offsets(model: Architecture) -> bool:
    return model.has_rope_axes or model.sees_whole_tiles


def image_rows_of(chunks: list[Chunk]) -> ImageRows | None:
    if not has_images(chunks):
        return None
    pairs = zip(chunks, _first_rows(chunks), strict=True)
    found = [(first + chunk.images.places, chunk.images.embeddings) for chunk, first in pairs if chunk.images]
    rows, embeddings = zip(*found, strict=True)
    return ImageRows(np.concatenate(rows, dtype=np.int64), np.concatenate(embeddings, dtype=np.float32))


def _first_rows(chunks: list[Chunk]) -> list[int]:
    return list(accumulate((len(chunk.token_ids) for chunk in chunks[:-1]), initial=0))
