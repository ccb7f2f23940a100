"""The indexer of sparse attention, and the scratch for attending to what it has chosen, as the CPU computes them."""

import numpy as np

from baton.engine.cpu.kernels import drafting, step
from baton.engine.cpu.kernels.base.tiles import STRIP, TILE_ROWS
from baton.engine.cpu.kernels.base.vector import WIDTH
from baton.engine.cpu.kernels.mixers import indexer
from baton.engine.cpu.kernels.mixers.attention import Layer
from baton.engine.cpu.kernels.mixers.entries import RUN, TASK_HEADS, Dots, Softmax
from baton.engine.cpu.loader import Loader
from baton.engine.cpu.memory import round_up
from baton.engine.cpu.parts.mixers.base import order_of_heads, rotation_order
from baton.engine.cpu.program import Program
from baton.models.architecture import Indexer
from baton.models.formats.matrix import take


class PackedIndexer:
    """Every rank computes all of it, so all choose alike without an exchange."""

    def __init__(self, part: Indexer, loader: Loader) -> None:
        self._part = part
        self._layer = loader.layer(part)
        self._angles = loader.angles(part.rope)
        self._max_positions = loader.max_positions
        order = rotation_order(part.rope, part.size)
        no_heads = [np.full_like(order, -1)] * (-part.num_heads % WIDTH)
        self._query = loader.pack(part.query, order_of_heads([order] * part.num_heads + no_heads, part.size))
        self._key = loader.pack(part.key, order)
        self._head_weights = loader.pack(part.head_weights)
        self._is_real = (order >= 0).astype(np.float32)
        self._gains = take(loader.weights.gains(part.key_norm), order)
        self._bias = take(loader.weights.vector(part.key_bias), order)

    def write(self, program: Program, inputs: np.ndarray, narrowed: np.ndarray, top_k: int) -> None:
        """Write the phases that keep the rows' keys and fill `chosen_in`. The queries come from `narrowed`."""
        part = self._part
        width = len(self._gains)
        queries = program.product("index queries", narrowed, self._query)
        keys = program.product("index keys", inputs, self._key)
        head_weights = program.product("index weights", inputs, self._head_weights)
        indexing = indexer.Indexing(
            queries=queries,
            num_heads=part.num_heads,
            keys=keys,
            size=part.size,
            is_real=self._is_real,
            gains=self._gains,
            bias=self._bias,
            eps=float(part.key_norm.eps),
            angles=self._angles,
            layer=self._layer,
        )
        program.for_rows(indexer.index_and_cache, indexing)
        program.add(drafting.copy_slots, self._layer, step.COPIES)
        write_choice(
            program,
            queries,
            head_weights,
            self._layer,
            num_heads=part.num_heads,
            width=width,
            top_k=top_k,
            max_entries=self._max_positions,
        )


def chosen_in(program: Program, top_k: int) -> np.ndarray:
    """Return each row's chosen entries. They stay until the next indexer's phases, so later layers can share them."""
    return program.buffer("chosen entries", (program.num_rows, top_k), np.int32)


def every_entry_in(program: Program, count: int) -> np.ndarray:
    """Return the list 0, 1, 2 and so on, which all layers share."""
    entries = program.buffer("every entry", (count,), np.int32)
    entries[:] = np.arange(count)
    return entries


def write_choice(
    program: Program,
    queries: np.ndarray,
    head_weights: np.ndarray,
    layer: Layer,
    *,
    num_heads: int,
    width: int,
    top_k: int,
    max_entries: int,
    stride: int = 1,
) -> np.ndarray:
    """Write the phases that choose among the keys in `layer`, and return `chosen_in`. `Choosing` has the shapes."""
    choosing = indexer.Choosing(
        queries=queries,
        head_weights=head_weights,
        num_heads=num_heads,
        layer=layer,
        stride=stride,
        every_entry=every_entry_in(program, max_entries),
        dots=dots_in(program, width, round_up(num_heads, WIDTH)),
        scores=program.buffer("index scores", (max_entries // RUN + 1, program.num_rows, RUN)),
        counts=program.buffer("digit counts", (program.num_threads, 2**indexer.DIGIT_BITS), np.int32),
        chosen=chosen_in(program, top_k),
    )
    program.add(indexer.score_entries, choosing, program.rows, width=program.num_threads)
    program.add(indexer.choose_entries, choosing, program.rows)
    return choosing.chosen


def dots_in(program: Program, width: int, num_heads: int = TASK_HEADS) -> Dots:
    threads = program.num_threads
    return Dots(
        queries=program.buffer("heads in lanes", (threads, num_heads // WIDTH, width * WIDTH)),
        addresses=program.buffer("entry addresses", (threads, RUN + TILE_ROWS), np.int64),
        entries=program.buffer("widened entries", (threads, width // STRIP, RUN + 1, STRIP)),  # odd, as in `strips`
        products=program.buffer("entry products", (threads, RUN, num_heads)),
    )


def softmax_in(program: Program, value_size: int) -> Softmax:
    by_head = program.num_threads, TASK_HEADS
    return Softmax(
        peaks=program.buffer("entry peaks", by_head),
        masses=program.buffer("entry masses", by_head),
        fades=program.buffer("entry fades", by_head),
        outputs=program.buffer("entry outputs", (program.num_threads, value_size // STRIP, TASK_HEADS, STRIP)),
    )
