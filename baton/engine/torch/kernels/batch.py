"""A step's input to the torch-level model, packed into one array so that it takes one copy to a device or a rank."""

from array import array
from typing import NamedTuple

import numpy as np
import torch

from baton.engine.runner import Chunk

ATTENTION_ROWS = 64  # pairs of a token and a query head that share one pass over the keys
NO_SLOT = -1


class BatchShape(NamedTuple):
    num_rows: int
    num_spans: int
    num_outputs: int


class Batch(NamedTuple):
    """Int32 tensors. A row of padding has `NO_SLOT`, and a span of padding has no tokens."""

    token_ids: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows]
    slots: torch.Tensor  # [rows]: block id * block size + the place in the block
    outputs: torch.Tensor  # [outputs]: the rows that need logits
    spans: torch.Tensor  # [spans, (first row, tokens, first position, where its sequence starts in `tables`)]
    tables: torch.Tensor  # each sequence's block ids
    max_positions: int  # that any sequence can have

    @classmethod
    def view(cls, packed: torch.Tensor, shape: BatchShape, max_positions: int) -> "Batch":
        sections = []
        start = 0
        for length in _lengths(shape):
            sections.append(packed[start : start + length])
            start += _aligned(length)
        token_ids, positions, slots, outputs, spans = sections
        return cls(token_ids, positions, slots, outputs, spans.view(-1, 4), packed[start:], max_positions)


def pack(chunks: list[Chunk], block_size: int, sharing: int, padded_rows: int | None) -> tuple[np.ndarray, BatchShape]:
    """`sharing` query heads share a KV head. With `padded_rows`, all three sizes are that."""
    token_ids, positions, slots, outputs, spans, tables = (array("i") for _ in range(6))
    span_tokens = max(ATTENTION_ROWS // sharing, 1)
    for tokens, start, block_ids, num_outputs in chunks:
        row = len(token_ids)
        stop = start + len(tokens)
        token_ids.fromlist(tokens)
        positions.extend(range(start, stop))
        slots.fromlist([block_ids[at // block_size] * block_size + at % block_size for at in range(start, stop)])
        outputs.extend(range(len(token_ids) - num_outputs, len(token_ids)))
        for at in reversed(range(start, stop, span_tokens)):  # the longest work starts first
            spans.extend((row + at - start, min(span_tokens, stop - at), at, len(tables)))
        tables.fromlist(block_ids[: -(-stop // block_size)])

    shape = BatchShape(*[padded_rows] * 3) if padded_rows else BatchShape(len(token_ids), len(spans) // 4, len(outputs))
    packed = array("i")
    for section, length in zip((token_ids, positions, slots, outputs, spans), _lengths(shape), strict=True):
        packed += section + array("i", [NO_SLOT if section is slots else 0]) * (_aligned(length) - len(section))
    return np.frombuffer(packed + tables, np.int32), shape


def max_packed_length(num_rows: int, blocks_per_row: int) -> int:
    return sum(map(_aligned, _lengths(BatchShape(num_rows, num_rows, num_rows)))) + num_rows * blocks_per_row


def _lengths(shape: BatchShape) -> tuple[int, ...]:
    return shape.num_rows, shape.num_rows, shape.num_rows, shape.num_outputs, 4 * shape.num_spans


def _aligned(length: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return -(-length // 4) * 4
