"""What the engine asks of a model, on any device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from baton.models.caches import Cache
from baton.models.description import ModelDescription
from baton.models.tensors.weights import Weights

MAX_INDEX_SCORES = 2**26  # that a GPU holds at once. An indexer takes a step with more in groups of rows
MAX_HEAD_ROWS = 1024  # in one step of a drafting head
# On a GPU, a step of up to this many rows is padded to the next size and replays a graph.
# A larger one keeps the GPU busy for longer than Python takes to launch its kernels.
GRAPH_ROWS = (1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)

Rows = Any  # [rows, at least the vocabulary] of float32, on the device
Commit = Callable[[], None]  # of a change that was staged; only the engine's thread may call it
Fence = Callable[[], object]  # any thread can wait with it


class ChunkImages(NamedTuple):
    """What a runner needs for a chunk that has tokens of images."""

    places: np.ndarray  # [image tokens]: which of the chunk's tokens they are, in order
    embeddings: np.ndarray  # [image tokens, levels, size] of float32, as `Tower` describes them
    # [tokens, (time, row, column)]: every token's rotary position. Only a rope with axes reads it.
    rope_positions: np.ndarray
    # [tokens]: the last position that each token sees in a layer that `sees_whole_tile`. For text, that is its own.
    # Only such a model reads it, and its chunks never end inside a tile.
    last_seen: np.ndarray


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: list[int]
    start: int  # the first token's position
    tables: list[list[int]]  # the whole sequence's blocks, by cache
    num_outputs: int  # how many of the last tokens need logits
    num_drafts: int = 0  # how many of the last tokens may be taken back, and so leave no state
    parent: int | None = None  # of a side branch in a tree of drafts: the step's chunk that has the token before it
    adapter: str = ""  # its digest
    # If this is set, the chunk has one token, which the host has not read yet: the one at this index in `drawn`.
    draw: int | None = None
    images: ChunkImages | None = None
    # Without `images`, a token's rotary position is its position plus this. Only a rope with axes has a shift: an image
    # takes fewer rotary positions than tokens there, so the shift is negative after one.
    rope_shift: int = 0


class SlotCopy(NamedTuple):
    source: int  # a block, as is the target
    target: int
    first: int
    stop: int


def slot_copies(chunks: list[Chunk], cache: int, span: int) -> list[SlotCopy]:
    """A side branch has blocks of its own from its first token on. These fill the first one up to that token.

    A layer makes them between its cache write and its attention, which then sees a plain sequence. Each source is the
    block that the slots were written to, so the copies need no order.
    """
    copies = []
    for chunk in chunks:
        if chunk.parent is None:
            continue
        at, stop = divmod(chunk.start, span)
        source = chunk
        while stop and source.parent is not None:
            source = chunks[source.parent]
            first = 0 if source.parent is None else max(source.start - at * span, 0)
            copies.append(SlotCopy(source.tables[cache][at], chunk.tables[cache][at], first, stop))
            stop = first
    return copies


class Runner(Protocol):
    kv_layout: str
    caches: tuple[Cache, ...]
    num_ranks: int  # over all its stages

    @property
    def weights(self) -> Weights: ...

    @property
    def fingerprint(self) -> str:
        """Return a digest of the weights and the arithmetic."""

    def forward(self, chunks: list[Chunk], drawn: Sequence[Rows] = ()) -> Rows:
        """Write the chunks' KV and return their logits, in order. The next call overwrites them.

        `drawn` has the ids that the last step drew, on the device. A chunk with a `draw` takes its token from there.
        """

    def predict(self, chunks: list[Chunk], states: Rows, are_taps: bool) -> tuple[Rows, Rows]:
        """Run a drafting head, with a state for each token. Return the logits, and the states of their rows."""

    def read_taps(self, cache: int, blocks: list[int], slots: list[int]) -> Rows:
        """Return what a cache of taps has of some tokens, as [tokens, taps * size]."""

    def stage_weights(self, model: ModelDescription) -> Commit | None:
        """Do, in any thread, as much of an update as steps can go on beside. Pools, threads and graphs stay.

        Return None if that needs more memory than is free.
        """

    def stage_adapter(self, digest: str, files: tuple[str, ...]) -> Commit:
        """Do the same for an adapter, which chunks may then name."""

    def drop_adapter(self, digest: str) -> None: ...

    def fence(self) -> Fence:
        """Return a function that waits for the steps that have been launched so far."""

    def copy_block(self, cache: int, source: int, target: int) -> None: ...

    def new_rows(self, num_rows: int) -> Rows:
        """Return a buffer on the device, as wide as the logits."""

    def to_host(self, rows: Rows) -> np.ndarray:
        """Copy logits to the host, as [rows, vocabulary]."""

    def warm(self, first_unused: list[int]) -> bool:
        """Spend a moment of idle time on each cache's blocks that were never used. Returns whether more is to do."""

    def rest(self) -> None:
        """There is nothing to compute until the next `forward`."""

    def close(self) -> None:
        """End its threads and processes. Its memory goes back once nothing refers to it."""


class StageRunner(Runner, Protocol):
    """A runner that may have only one stage of the model. Its caches and tables are then that stage's.

    So are the levels of its chunks' embeddings: it gets only those that `Stage.image_levels` lists.
    """

    @property
    def digests(self) -> dict[str, bytes]:
        """Return a digest of each of its tensors."""

    def forward_stage(self, chunks: list[Chunk], hidden: np.ndarray | None) -> Rows:
        """Go on from what the stage before has returned for these chunks. The first stage gets None.

        The last stage returns logits. Another returns the residual stream, as [rows, size] of float32 on the host, in
        an order and with a padding that are the runner's own. The next call may overwrite it.
        """

    def taps_on_host(self, cache: int, blocks: list[int], slots: list[int]) -> np.ndarray:
        """Return `read_taps` in the host's memory. Any thread may call it, even during a step."""

    def to_device(self, rows: np.ndarray) -> Rows: ...


class Interrupt:
    """Any thread sets it to break off one tile. It stays set. Compiled code reads `flag`, which is then 1."""

    def __init__(self) -> None:
        self.flag = np.zeros(1, np.int64)

    def set(self) -> None:
        self.flag[0] = 1

    def check(self) -> None:
        if self.flag[0]:
            raise TileInterruptedError


class TileInterruptedError(Exception):
    """An encoder has broken off a tile, since its `Interrupt` was set."""


class ImageEncoder(Protocol):
    """A vision tower on a device. One thread calls it, beside the engine's, and no step waits for it."""

    def encode(self, pixels: np.ndarray, interrupt: Interrupt | None = None) -> np.ndarray:
        """Turn a tile's bytes, [height, width, 3], into a new array on the host: [tokens, levels, size] of float32.

        Once `interrupt` is set, it soon raises `TileInterruptedError`, unless the tile is all but done.
        A `BatonError` says that it cannot take this tile. That error ends the request, and the router does not retry.
        """

    def stage_weights(self, weights: Weights) -> Commit:
        """Get ready for an update, in any thread. No `encode` is under way when the commit is called."""

    def rest(self) -> None:
        """There is nothing to compute until the next `encode`."""

    def close(self) -> None:
        """End its threads. Any thread may call it, once no `encode` is under way."""


@runtime_checkable
class Pipeline(Runner, Protocol):
    """A runner with several stages, which work on as many steps at once. Only `fence` is for other threads."""

    num_stages: int

    @property
    def has_copies(self) -> bool:
        """Tell whether block copies wait for the next `send`."""

    def send(self, chunks: list[Chunk]) -> None:
        """Start a step behind those that are under way. It may have no chunks."""

    def finish(self) -> Rows:
        """Wait for the oldest step, and return its logits. The next call overwrites them."""

    def abandon(self) -> None:
        """No more steps will be finished, so have every fence fail."""
