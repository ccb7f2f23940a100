"""What the images of a step's chunks mean for each of its rows. Both runners start from this.

Rows count through the chunks' tokens, in order. Positions are given as offsets from a token's own, so that plain text
has only zeros.
"""

from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from baton.config import EngineConfig
from baton.engine.runner import Chunk, ChunkImages
from baton.models.architecture import Architecture
from baton.models.images.gpu_memory import most_patches

NUM_AXES = 3

_TOKEN_IDS = attrgetter("token_ids")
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


def most_prompt_rows(model: Architecture, config: EngineConfig) -> int:
    """Return the most prompt tokens in a step. The scheduler may add two tiles that exceed half of the budget."""
    if not (model.tower and model.sees_whole_tiles):
        return config.token_budget
    longest_tile = most_patches(model.tower, config) // model.tower.group_side**2
    return config.token_budget + (2 * longest_tile if longest_tile > config.token_budget // 2 else 0)


def has_images(chunks: list[Chunk]) -> bool:
    """Every step asks this, so it runs no Python for a chunk."""
    return any(map(_IMAGES, chunks))


def offsets_of(chunks: list[Chunk], model: Architecture) -> Offsets | None:
    """Return None if all rows are as plain text, or if the model reads no offsets."""
    if not reads_offsets(model) or not (has_images(chunks) or any(map(_ROPE_SHIFT, chunks))):
        return None
    lengths = _lengths(chunks)
    offsets = Offsets.of_text(sum(lengths))
    offsets.rope[:] = np.repeat(list(map(_ROPE_SHIFT, chunks)), lengths)[:, None]
    for first, chunk, images in _with_images(chunks):
        rows = slice(first, first + len(chunk.token_ids))
        positions = chunk.start + np.arange(len(chunk.token_ids))
        if model.has_rope_axes:
            offsets.rope[rows] = images.rope_positions - positions[:, None]
        if model.sees_whole_tiles:
            assert images.last_seen.max() == positions[-1], "the chunk ends inside a tile"
            offsets.num_ahead[rows] = images.last_seen - positions
    return offsets


def reads_offsets(model: Architecture) -> bool:
    return model.has_rope_axes or model.sees_whole_tiles


def image_rows_of(chunks: list[Chunk]) -> ImageRows | None:
    if not (found := _with_images(chunks)):
        return None
    rows = [first + images.places for first, _, images in found]
    embeddings = [images.embeddings for _, _, images in found]
    return ImageRows(np.concatenate(rows, dtype=np.int64), np.concatenate(embeddings, dtype=np.float32))


def _with_images(chunks: list[Chunk]) -> list[tuple[int, Chunk, ChunkImages]]:
    """Return each chunk that has images, between its first row and those images."""
    if not has_images(chunks):
        return []
    first_rows = accumulate(_lengths(chunks[:-1]), initial=0)
    return [(first, chunk, chunk.images) for first, chunk in zip(first_rows, chunks, strict=True) if chunk.images]


def _lengths(chunks: list[Chunk]) -> list[int]:
    return list(map(len, map(_TOKEN_IDS, chunks)))
