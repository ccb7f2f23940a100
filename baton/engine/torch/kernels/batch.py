"""A step's input to the torch-level model, packed into one array so that it takes one copy to a device or a rank."""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from baton.engine.image_rows import NUM_AXES, Offsets
from baton.engine.runner import Chunk, slot_copies
from baton.models.architecture import CompressedAttention, Compressor, LatentAttention, Tap, Unpooled
from baton.models.caches import NO_BLOCK, Cache
from baton.models.tensors.sharding import Shard

ATTENTION_ROWS = 64  # pairs of a token and a query head that share one pass over the keys
LATENT_ROWS = 16  # the same over latents, whose outputs take several times the registers
NO_SLOT = NO_BLOCK
NO_OFFSETS = Offsets.of_text(num_rows=0)


class Paging(NamedTuple):
    """What packing needs to know of a cache."""

    block_size: int  # the tokens that a block covers
    # In a batch, a span is a run of a chunk's tokens that attend together. This is their most, or None for state.
    span_tokens: int | None

    @classmethod
    def of(cls, cache: Cache, degree: int) -> "Paging":
        layer = cache.layers[0]
        block_size = cache.span
        if layer.kept.is_state:
            return cls(block_size, None)
        if isinstance(layer, Tap):
            return cls(block_size, ATTENTION_ROWS)
        if isinstance(layer, CompressedAttention | Compressor | Unpooled):
            return cls(block_size, 1)
        shard = Shard(0, degree)
        num_heads = shard.count(layer.num_heads)
        if isinstance(layer, LatentAttention):
            # Tokens that each read their own chosen keys cannot share a pass.
            return cls(block_size, 1 if layer.top_k else LATENT_ROWS // latent_sharing(num_heads))
        rows = attention_rows(layer.kept.shape[1])
        return cls(block_size, max(rows * shard.count(layer.kept.num_heads) // num_heads, 1))


def attention_rows(head_dim: int) -> int:
    """Heads as wide as Gemma 4's 512 take the registers that a latent does."""
    return ATTENTION_ROWS if head_dim <= 256 else LATENT_ROWS


def latent_sharing(num_heads: int) -> int:
    """The heads that share one pass over the latents."""
    return math.gcd(num_heads, LATENT_ROWS)


class BatchShape(NamedTuple):
    num_rows: int
    num_outputs: int
    num_spans: tuple[int, ...]  # by cache
    num_copies: int = 0  # in each cache
    num_adapters: int = 0  # the slots for them, if any row has one
    has_offsets: bool = False  # in every step of a model that reads them, so that its graphs need no second kind


class Batch(NamedTuple):
    """Int32 tensors, for the layers of one cache. A row of padding has `NO_SLOT`, and a span of padding no tokens.

    For state, a span is a whole chunk, and its table is the one block that it starts from, or `NO_SLOT`. A row's slot
    is the block that its state is left in, if any.
    """

    token_ids: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows]
    outputs: torch.Tensor  # [outputs]: the rows that need logits
    num_tokens: torch.Tensor  # [1]: the rows after these are padding
    slots: torch.Tensor  # [rows]: block id * block size + the place in the block
    spans: torch.Tensor  # [spans, (first row, tokens, first position, where its sequence starts in `tables`)]
    copies: torch.Tensor  # [copies, the fields of a `SlotCopy`]
    adapted: torch.Tensor  # [adapters, rows]: each one's rows
    adapted_counts: torch.Tensor  # [adapters]: how many of those there are
    # The next two are the rows' `Offsets`. They have no rows unless the shape `has_offsets`.
    rope_offsets: torch.Tensor  # [rows, axes]
    num_ahead: torch.Tensor  # [rows]
    tables: torch.Tensor  # each sequence's block ids
    max_positions: int  # that any sequence can have

    @classmethod
    def views(cls, packed: torch.Tensor, shape: BatchShape, max_positions: int) -> list["Batch"]:
        sections = []
        start = 0
        for length in _lengths(shape):
            sections.append(packed[start : start + length])
            start += _aligned(length)
        token_ids, positions, outputs, num_tokens, *others, adapted, counts, rope_offsets, num_ahead = sections
        adapted = adapted.view(shape.num_adapters, shape.num_rows)
        rest = adapted, counts, rope_offsets.view(-1, NUM_AXES), num_ahead, packed[start:], max_positions
        return [
            cls(token_ids, positions, outputs, num_tokens, slots, spans.view(-1, 4), copies.view(-1, 4), *rest)
            for slots, spans, copies in zip(others[0::3], others[1::3], others[2::3], strict=True)
        ]


def pack(
    chunks: list[Chunk],
    pagings: list[Paging],
    padded_rows: int | None,
    has_trees: bool = False,
    adapters: Sequence[str | None] = (),
    offsets: Offsets | None = None,
) -> tuple[np.ndarray, BatchShape]:
    """Return the fields of a step's batches as one array of int32, and their sizes.

    With `padded_rows`, every size is that. A step without trees has no copies, and launches nothing for them.
    `adapters` has each slot's digest, if the step is to compute any. Rows past those of `offsets` get zeros.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    outputs: list[int] = []
    tables: list[int] = []
    for chunk in chunks:
        token_ids += chunk.token_ids
        if len(chunk.token_ids) == chunk.num_outputs == 1:  # most chunks decode, and ranges would double their cost
            outputs.append(len(positions))
            positions.append(chunk.start)
        else:
            positions.extend(range(chunk.start, chunk.start + len(chunk.token_ids)))
            outputs.extend(range(len(token_ids) - chunk.num_outputs, len(token_ids)))
    sections = [(token_ids, 0), (positions, 0), (outputs, 0), ([len(token_ids)], 0)]  # with what pads each
    num_spans = []
    for index, paging in enumerate(pagings):
        slots, spans = _pack_cache(chunks, index, paging, tables)
        copies = list(chain.from_iterable(slot_copies(chunks, index, paging.block_size)))
        sections += [(slots, NO_SLOT), (spans, 0), (copies, 0)]
        num_spans.append(padded_rows or len(spans) // 4)
    num_copies = max(padded_rows or 0, len(copies) // 4) if copies or has_trees else 0
    num_rows = padded_rows or len(token_ids)
    sections += [(section, 0) for section in _pack_adapters(chunks, adapters, num_rows)]
    sections += [(each.ravel().tolist(), 0) for each in offsets or NO_OFFSETS]
    num_outputs = padded_rows or len(outputs)
    shape = BatchShape(num_rows, num_outputs, tuple(num_spans), num_copies, len(adapters), offsets is not None)
    values: list[int] = []
    for (section, padding), length in zip(sections, _lengths(shape), strict=True):
        values += section + [padding] * (_aligned(length) - len(section))
    values += tables
    packed = np.empty(len(values), np.int32)
    struct.Struct(f"{len(values)}i").pack_into(packed.data, 0, *values)  # numpy would take twice as long
    return packed, shape


def unread_rows(chunks: list[Chunk]) -> np.ndarray:
    """Return [2, chunks with a `draw`] of int64: the row of each such chunk's token, and its `draw`."""
    rows = []
    draws = []
    row = 0
    for chunk in chunks:
        if chunk.draw is not None:
            rows.append(row)
            draws.append(chunk.draw)
        row += len(chunk.token_ids)
    return np.array([rows, draws], np.int64)


def _pack_cache(chunks: list[Chunk], index: int, paging: Paging, tables: list[int]) -> tuple[list[int], list[int]]:
    """Return one cache's slots and spans, and add its blocks to `tables`."""
    size, span_tokens = paging
    slots: list[int] = []
    spans: list[int] = []
    for chunk in chunks:
        tokens = chunk.token_ids
        start = chunk.start
        block_ids = chunk.tables[index]
        row = len(slots)
        stop = start + len(tokens)
        if span_tokens and len(tokens) == 1:  # the same as the next case, without its loops
            slots.append(block_ids[start // size] * size + start % size)
            spans += (row, 1, start, len(tables))
            tables += block_ids[: start // size + 1]
        elif span_tokens:
            slots += [block_ids[at // size] * size + at % size for at in range(start, stop)]
            for at in reversed(range(start, stop, span_tokens)):  # the longest work starts first
                spans.extend((row + at - start, min(span_tokens, stop - at), at, len(tables)))
            tables += block_ids[: -(-stop // size)]
        else:
            kept = stop - chunk.num_drafts
            slots += [NO_SLOT] * len(tokens)
            for end in [*range(start + size - start % size, kept, size), kept] if start < kept else ():
                slots[row + end - 1 - start] = block_ids[(end - 1) // size]
            spans.extend((row, len(tokens), start, len(tables)))
            tables.append(block_ids[(start - 1) // size] if start else NO_SLOT)
    return slots, spans


def _pack_adapters(chunks: list[Chunk], adapters: Sequence[str | None], num_rows: int) -> list[list[int]]:
    adapted: list[int] = []
    counts: list[int] = []
    of_rows = [chunk.adapter for chunk in chunks for _ in chunk.token_ids] if adapters else []
    for digest in adapters:
        rows = [row for row, each in enumerate(of_rows) if each == digest]
        adapted += rows + [0] * (num_rows - len(rows))
        counts.append(len(rows))
    return [adapted, counts]


def max_packed_length(num_rows: int, pagings: list[Paging], max_positions: int, num_adapters: int) -> int:
    largest = BatchShape(num_rows, num_rows, (num_rows,) * len(pagings), num_rows, num_adapters, has_offsets=True)
    sections = _lengths(largest)
    return sum(map(_aligned, sections)) + sum(num_rows * -(-max_positions // each.block_size) for each in pagings)


def _lengths(shape: BatchShape) -> list[int]:
    by_cache = [length for count in shape.num_spans for length in (shape.num_rows, 4 * count, 4 * shape.num_copies)]
    num_offset_rows = shape.num_rows if shape.has_offsets else 0
    return [
        shape.num_rows,
        shape.num_rows,
        shape.num_outputs,
        1,
        *by_cache,
        shape.num_adapters * shape.num_rows,
        shape.num_adapters,
        NUM_AXES * num_offset_rows,
        num_offset_rows,
    ]


def _aligned(length: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return -(-length // 4) * 4
