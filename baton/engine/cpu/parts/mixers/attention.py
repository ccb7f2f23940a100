"""Attention over the keys and values of each head, as the CPU computes it."""

import numpy as np

from baton.engine.cpu.kernels import norms
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.kernels.mixers import attention
from baton.engine.cpu.loader import Loader
from baton.engine.cpu.parts.images import offsets_in, write_axis_rotation
from baton.engine.cpu.parts.mixers.base import (
    PackedMixer,
    order_of_heads,
    padded_halves,
    rotation_order,
)
from baton.engine.cpu.program import Program
from baton.models.architecture import Attention
from baton.models.formats.matrix import Matrix, take
from baton.models.tensors.arranging import cache_divisors, head_gains, keys_and_values, queries_and_gates


class PackedAttention(PackedMixer):
    def __init__(self, part: Attention, loader: Loader) -> None:
        super().__init__(part, loader)
        self._part = part
        weights = loader.weights
        shard = loader.shard
        halves = padded_halves(part.head_dim)
        of_outputs = padded_halves(part.value_dim)
        self._size = len(halves)
        self._output_size = len(of_outputs)
        of_values = np.pad(of_outputs, (0, self._size - self._output_size), constant_values=-1)
        self._num_kv_heads = shard.count(part.num_kv_heads)
        num_turned = self._num_heads + self._num_kv_heads
        orders = [rotation_order(part.rope, part.head_dim)] * num_turned + [of_values] * self._num_kv_heads
        features = order_of_heads(orders + [halves] * self._num_heads * part.gated, part.head_dim)
        self._width = len(features)
        queries, gates = queries_and_gates(part, weights, shard)
        keys, values = keys_and_values(part, weights, shard)
        qkv = Matrix.join([queries, keys, values, *([gates] if gates else [])])
        self._qkv = loader.pack_joined(qkv, features, loader.residual_columns(part.query.depth))
        self._out = loader.pack_sliced(part.out, order_of_heads([of_outputs] * part.num_heads, part.value_dim))
        self._sinks = weights.vector(part.sinks)[shard.of(part.num_heads)] if part.sinks else None
        kv_scales = weights.kv_scales(part.kv_scales)
        self._kv_scales = None if kv_scales is None else kv_scales[shard.of(part.num_kv_heads)]
        self._divisors = cache_divisors(part, weights, shard)
        gains = head_gains(part, weights, shard)
        self._gains = take(gains.ravel(), features[: len(gains) * self._size]).reshape(-1, self._size)

    def _write_norms(self, program: Program, qkv: np.ndarray) -> attention.HeadNorms:
        """Write the phases of norms that span all heads. Return those of single heads, which the rotation applies."""
        part = self._part
        eps = float(part.query_norm.eps) if part.query_norm else 0.0
        if not part.query_norm or part.query_norm.gains.size == part.head_dim:
            return attention.HeadNorms(self._gains, part.head_dim, eps)
        shard = self._loader.shard
        queries, keys = (np.arange(count)[shard.of(count)] for count in (part.num_heads, part.num_kv_heads))
        norming = norms.WideNorming(
            qkv=qkv,
            places=np.append(queries, part.num_heads + keys),
            squares=program.exchange.buffer("squares", (program.num_rows, part.num_heads + part.num_kv_heads)),
            num_queries=part.num_heads,
            head_dim=part.head_dim,
            gains=self._gains,
            eps=eps,
        )
        program.for_rows(norms.square_heads, norming)
        program.meet()
        program.for_rows(norms.normalize_heads, norming)
        return attention.HeadNorms(self._gains[:0], part.head_dim, eps)

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        part = self._part
        qkv = program.floats("qkv", self._width)
        program.multiply(inputs, self._qkv, qkv, How(matmul.STORE))
        head_norms = self._write_norms(program, qkv)
        angles = self._loader.angles(part.rope)
        rotation = attention.Rotation(
            qkv=qkv,
            norms=head_norms,
            angles=angles,
            num_heads=self._num_heads,
            scale=float(part.scale),
            kv_scales=np.zeros((0, 2), np.float32) if self._divisors is None else self._divisors,
            layer=self._layer,
        )
        if part.rope.axes:
            write_axis_rotation(program, rotation, part.rope)
        else:
            program.for_rows(attention.rotate_and_cache, rotation)
        self._after_cache_write(program)
        attending = self._attending(program, part, qkv, (self._size, self._output_size))
        attending = attending._replace(
            window=part.window,
            num_ahead=offsets_in(program).num_ahead if part.sees_whole_tile else None,
            sinks=attending.sinks if self._sinks is None else self._sinks,
            first_gate=self._width - self._num_heads * self._size if part.gated else 0,
        )
        if self._kv_scales is not None:
            attending.value_scales[:] = self._kv_scales[:, attention.VALUES].repeat(attending.sharing)
        program.add(attention.attend, attending, program.spans, width=self._num_kv_heads)
        program.multiply_sliced(attending.target, self._out, target, How(matmul.ADD, scale))
