"""What the engine asks of a model, on any device."""

from typing import Any, NamedTuple, Protocol

import numpy as np

Rows = Any  # [rows, at least the vocabulary] of float32, on the device


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: list[int]
    start: int  # the first token's position
    block_ids: list[int]  # the whole sequence's
    num_outputs: int  # how many of the last tokens need logits


class Runner(Protocol):
    fingerprint: str  # of the weights and the arithmetic
    kv_layout: str

    def forward(self, chunks: list[Chunk]) -> Rows:
        """Write the chunks' KV and return their logits, in order. The next call overwrites them."""

    def copy_block(self, source: int, target: int) -> None: ...

    def new_rows(self, num_rows: int) -> Rows:
        """A buffer on the device, as wide as the logits."""

    def to_host(self, rows: Rows) -> np.ndarray:
        """Copy logits to the host, as [rows, vocabulary]."""

    def warm(self, first_unused: int) -> bool:
        """Spend a moment of idle time on the blocks that have never been used. Returns whether more is to do."""

    def rest(self) -> None:
        """There is nothing to compute until the next `forward`."""

    def close(self) -> None:
        """End its threads and processes. Its memory goes back once nothing refers to it."""
