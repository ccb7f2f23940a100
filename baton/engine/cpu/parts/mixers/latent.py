"""Attention over a latent, as the CPU computes it."""

import numpy as np

from baton.engine.cpu.kernels import norms
from baton.engine.cpu.kernels.base.vector import WIDTH
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.kernels.mixers import attention, entries, latent
from baton.engine.cpu.loader import Loader, PackedNorm, whole
from baton.engine.cpu.memory import round_up
from baton.engine.cpu.packing import PackedMatrix
from baton.engine.cpu.parts.mixers.base import (
    PackedMixer,
    order_of_heads,
    rotation_order,
)
from baton.engine.cpu.parts.mixers.indexer import PackedIndexer, chosen_in, dots_in, softmax_in
from baton.engine.cpu.program import Program
from baton.models.architecture import LatentAttention
from baton.models.formats.matrix import Matrix, take
from baton.models.tensors.arranging import head_matrices, places, shifted


class PackedLatentAttention(PackedMixer):
    def __init__(self, part: LatentAttention, loader: Loader) -> None:
        super().__init__(part, loader)
        self._part = part
        self._down = loader.pack(part.query_down) if part.query_down else None
        self._query_norm = PackedNorm(part.query_norm, loader)
        self._no_norm = PackedNorm(None, loader)
        turned = rotation_order(part.rope, part.rotated_dim)
        query_dim = part.plain_dim + part.rotated_dim
        plain = order_of_heads([whole(part.plain_dim)] * self._num_heads, query_dim)
        rotated = order_of_heads([shifted(turned, part.plain_dim)] * self._num_heads, query_dim)
        self._first_rotated = len(plain)
        query = loader.weights.matrix(part.query, loader.shard.of(part.num_heads, query_dim))
        self._query = loader.pack(query, np.append(plain, rotated))
        self._latent = loader.pack(part.latent, np.append(whole(part.latent_dim), shifted(turned, part.latent_dim)))
        kv_scales = loader.weights.kv_scales(part.kv_scales)
        self._kv_scale = 1.0 if kv_scales is None else float(kv_scales[0, attention.KEYS])
        self._gains = take(loader.weights.gains(part.latent_norm), whole(part.latent_dim)) / self._kv_scale
        self._width = len(self._gains) + len(turned)
        by_head = head_matrices(part, loader.weights, loader.shard)
        self._into_latent, self._out_of_latent = map(self._pack_heads, by_head)
        self._out = loader.pack_sliced(part.out, places(part.num_heads, part.out.depth // part.num_heads, GROUP))
        self._indexer = PackedIndexer(part.indexer, loader) if part.indexer else None

    def _pack_heads(self, matrices: np.ndarray) -> PackedMatrix:
        num_heads, num_features, depth = matrices.shape
        return self._loader.pack(Matrix(matrices.reshape(-1, depth)), places(num_heads, num_features, GROUP))

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        part = self._part

        def as_inputs(name: str, rows: np.ndarray, depth: int, norm: PackedNorm = self._no_norm) -> np.ndarray:
            strips = program.strips(name, depth)
            program.for_rows(norms.normalize, norm.arguments(rows, strips))
            return strips

        latents = program.product("latents", inputs, self._latent)
        if self._down:
            narrowed = as_inputs(
                "narrowed", program.product("down", inputs, self._down), part.query.depth, self._query_norm
            )
            if self._indexer and part.top_k:
                self._indexer.write(program, inputs, narrowed, part.top_k)
            inputs = narrowed
        queries = program.product("qkv", inputs, self._query)
        plain = as_inputs("plain", queries, self._first_rotated)
        absorbed = program.product("absorbed", plain, self._into_latent, self._num_heads)
        joining = latent.Joining(
            latents=latents,
            gains=self._gains,
            latent_dim=part.latent_dim,
            eps=float(part.latent_norm.eps),
            angles=self._loader.angles(part.rope),
            absorbed=absorbed.reshape(len(absorbed), self._num_heads, -1),
            rotated=queries,
            first_rotated=self._first_rotated,
            scale=float(part.scale) * self._kv_scale,
            key_scale=self._kv_scale,
            queries=program.floats("joined", round_up(self._num_heads, WIDTH) * self._width),
            layer=self._layer,
        )
        program.for_rows(latent.join_and_cache, joining)
        self._after_cache_write(program)
        if part.top_k:
            attended = self._attend_to_chosen(program, joining.queries, chosen_in(program, part.top_k))
        else:
            attended = self._attend_to_all(program, joining.queries)
        values = program.product("values", attended, self._out_of_latent, self._num_heads)
        strips = as_inputs("values", values, values.shape[1])
        program.multiply_sliced(strips, self._out, target, How(matmul.ADD, scale))

    def _attend_to_all(self, program: Program, queries: np.ndarray) -> np.ndarray:
        attending = self._attending(program, self._part, queries, (self._width, len(self._gains)))
        attending.value_scales[:] = self._kv_scale
        keys = program.buffer(
            "latent keys", (program.num_threads, latent.PANEL_PAGES, 1, 1, 1, attention.PAGE * self._width)
        )
        reading = latent.Reading(attending, keys, np.arange(attention.PAGES_AHEAD + 1) % latent.PANEL_PAGES)
        program.add(latent.attend, reading, program.spans, width=self._num_heads // attending.sharing)
        return attending.target

    def _attend_to_chosen(self, program: Program, queries: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        attending = entries.ChosenAttending(
            queries=queries,
            num_heads=self._num_heads,
            layer=self._layer,
            chosen=chosen,
            value_scale=self._kv_scale,
            dots=dots_in(program, self._width),
            softmax=softmax_in(program, len(self._gains)),
            target=program.strips("attended", self._num_heads * len(self._gains)),
        )
        program.add(entries.attend_to_chosen, attending, program.rows, width=-(-self._num_heads // entries.TASK_HEADS))
        return attending.target
