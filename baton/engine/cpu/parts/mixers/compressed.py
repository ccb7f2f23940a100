"""Attention over a window of tokens and over compressed entries, as the CPU computes it."""

import numpy as np

from baton.engine.cpu.kernels import drafting, norms
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import WIDTH
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.kernels.mixers import compressed
from baton.engine.cpu.kernels.mixers.entries import TASK_HEADS
from baton.engine.cpu.loader import Loader, PackedNorm, whole
from baton.engine.cpu.memory import padded, round_up
from baton.engine.cpu.parts.mixers.base import PackedMixer
from baton.engine.cpu.parts.mixers.indexer import dots_in, every_entry_in, softmax_in, write_choice
from baton.engine.cpu.program import Program
from baton.models.architecture import NO_WINDOW, CompressedAttention, Compressor, EntryIndexer, Norm
from baton.models.rope import Rope
from baton.models.tensors.arranging import out_down_by_group, places, values_and_gates


def _turning(gains: np.ndarray, eps: float, rope: Rope, loader: Loader) -> compressed.Turning:
    size = len(gains)
    return compressed.Turning(
        size, float(eps), padded(gains, len(whole(size))), loader.angles(rope), len(rope.frequencies)
    )


def _turning_after(norm: Norm, rope: Rope, loader: Loader) -> compressed.Turning:
    return _turning(loader.weights.gains(norm), norm.eps, rope, loader)


class PackedCompressor:
    def __init__(self, part: Compressor, rope: Rope, loader: Loader) -> None:
        unpooled = part.unpooled
        self.stride = unpooled.stride
        self.entries = loader.layer(part)
        self._unpooled = loader.layer(unpooled)
        self._matrix = loader.pack_joined(
            values_and_gates(unpooled, loader.weights), places(unpooled.num_parts, part.size, STRIP)
        )
        self._turning = _turning_after(part.norm, rope, loader)
        bias = loader.weights.vector(part.position_bias).reshape(self.stride, -1, part.size)
        self._position_bias = padded(bias, *bias.shape[:2], len(self._turning.gains))

    def write(self, program: Program, inputs: np.ndarray) -> None:
        rows = program.product("unpooled", inputs, self._matrix)
        program.for_rows(drafting.keep_tap, drafting.Tapping(rows, self._unpooled))
        pooling = compressed.Pooling(
            unpooled=self._unpooled,
            position_bias=self._position_bias,
            turning=self._turning,
            pooled=program.buffer("pooled", (program.num_threads, len(self._turning.gains))),
            entries=self.entries,
        )
        program.for_rows(compressed.pool, pooling)


class PackedEntryIndexer:
    def __init__(self, part: EntryIndexer, rope: Rope, loader: Loader) -> None:
        self._part = part
        self._max_positions = loader.max_positions
        self.keys = PackedCompressor(part.keys, rope, loader)
        self._turning = _turning_after(part.keys.norm, rope, loader)
        no_heads = np.full(-part.num_heads % WIDTH * len(self._turning.gains), -1)
        self._query = loader.pack(part.query, np.append(places(part.num_heads, part.keys.size, STRIP), no_heads))
        self._head_weights = loader.pack(part.head_weights)

    def write(self, program: Program, inputs: np.ndarray, narrowed: np.ndarray) -> np.ndarray:
        """Write the phases that choose, and return the buffer of each row's entries."""
        part = self._part
        queries = program.product("index queries", narrowed, self._query)
        program.for_rows(compressed.turn_queries, compressed.Querying(queries, part.num_heads, self._turning))
        return write_choice(
            program,
            queries,
            program.product("index weights", inputs, self._head_weights),
            self.keys.entries,
            num_heads=part.num_heads,
            width=len(self._turning.gains),
            top_k=part.top_k,
            max_entries=self._max_positions // self.keys.stride + 1,
            stride=self.keys.stride,
        )


class PackedCompressedAttention(PackedMixer):
    """A rank holds some groups of heads. Every rank computes and keeps all keys and entries, and chooses alike."""

    def __init__(self, part: CompressedAttention, loader: Loader) -> None:
        super().__init__(part, loader)
        self._part = part
        weights = loader.weights
        shard = loader.shard
        self._key = loader.pack(part.key)
        self._key_turning = _turning_after(part.key_norm, part.rope, loader)
        self._compressor = PackedCompressor(part.compressor, part.rope, loader) if part.compressor else None
        self._indexer = PackedEntryIndexer(part.indexer, part.rope, loader) if part.indexer else None
        self._query_down = loader.pack(part.query_down)
        self._query_norm = PackedNorm(part.query_norm, loader)
        self._no_norm = PackedNorm(None, loader)
        query = weights.matrix(part.query, shard.of(part.num_heads, part.out_down.depth))
        self._query = loader.pack(query, places(self._num_heads * part.sharing, part.head_dim, STRIP))
        scales = np.full(part.head_dim, part.scale, np.float32)
        self._query_turning = _turning(scales, part.query_norm.eps, part.rope, loader)
        self._sinks = weights.vector(part.sinks)[shard.of(part.num_heads, part.sharing)]
        of_a_group = places(part.sharing, part.head_dim, STRIP)
        self._out_down = [loader.pack(each, columns=of_a_group) for each in out_down_by_group(part, weights, shard)]
        self._out = loader.pack_sliced(part.out, places(part.num_heads, part.out.depth // part.num_heads, GROUP))

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        keys = program.product("keys", inputs, self._key)
        program.for_rows(compressed.keep_keys, compressed.Keeping(keys, self._key_turning, self._layer))
        if self._compressor:
            self._compressor.write(program, inputs)
        if self._indexer:
            self._indexer.keys.write(program, inputs)
        self._after_cache_write(program)

        narrowed = program.strips("narrowed", self._part.query.depth)
        down = program.product("down", inputs, self._query_down)
        program.for_rows(norms.normalize, self._query_norm.arguments(down, narrowed))
        chosen = self._indexer.write(program, inputs, narrowed) if self._indexer else np.zeros((0, 0), np.int32)
        self._write_outputs(program, self._write_attention(program, narrowed, chosen), target, scale)

    def _write_attention(self, program: Program, narrowed: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Return the strips that get the heads' outputs."""
        size = len(self._query_turning.gains)
        heads = program.floats("qkv", round_up(len(self._sinks), WIDTH) * size)
        program.multiply(narrowed, self._query, heads, How(matmul.STORE))
        reading = compressed.Reading(
            heads=heads,
            turning=self._query_turning,
            sinks=self._sinks,
            window=self._layer,
            width=self._part.window,
            entries=self._compressor.entries if self._compressor else self._layer,
            stride=self._compressor.stride if self._compressor else NO_WINDOW,
            chosen=chosen,
            in_order=every_entry_in(program, self._loader.max_positions),
            dots=dots_in(program, size),
            softmax=softmax_in(program, size),
            target=program.strips("attended", len(self._sinks) * size),
        )
        program.add(compressed.attend, reading, program.rows, width=-(-len(self._sinks) // TASK_HEADS))
        return reading.target

    def _write_outputs(self, program: Program, attended: np.ndarray, target: np.ndarray, scale: float) -> None:
        width = self._out_down[0].num_features  # of one group of heads
        rows = program.floats("values", self._num_heads * width)
        for index, (inputs, matrix) in enumerate(zip(np.split(attended, self._num_heads), self._out_down, strict=True)):
            program.multiply(inputs, matrix, rows, How(matmul.STORE, first_column=index * width))
        strips = program.strips("values", rows.shape[1])
        program.for_rows(norms.normalize, self._no_norm.arguments(rows, strips))
        program.multiply_sliced(strips, self._out, target, How(matmul.ADD, scale))
