"""Run one part of the compiled CPU model on a trainer's tensors.

Every call packs the part's weights again. Nothing tells reliably that an optimizer or FSDP has changed a tensor, and a
packed copy of the whole model would take memory.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from baton.config import EngineConfig
from baton.engine.cpu.adapters import PackedAdapter
from baton.engine.cpu.kernels import norms, step
from baton.engine.cpu.kernels.base import dots
from baton.engine.cpu.kernels.base.vector import WIDTH
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.layout import block_shape
from baton.engine.cpu.loader import Loader, PackedNorm
from baton.engine.cpu.memory import Arena, round_up
from baton.engine.cpu.model import PackedBranch
from baton.engine.cpu.packing import Packer
from baton.engine.cpu.parts.mixers.base import span_tokens
from baton.engine.cpu.parts.mixers.indexer import chosen_in
from baton.engine.cpu.parts.streams import PackedConnection, stream_rows
from baton.engine.cpu.program import Exchange, Program
from baton.engine.cpu.rows import RowArranger
from baton.models.architecture import (
    Architecture,
    Branch,
    CompressedAttention,
    Experts,
    HyperConnection,
    LatentAttention,
    Linear,
    Norm,
    parts_of,
)
from baton.models.caches import Cache
from baton.models.formats.dtypes import kv_dtype_name, numpy_dtype
from baton.models.rope import Rope
from baton.models.tensors.sharding import Shard, dtype_name
from baton.trainers.exact.formulas.branches import Precision
from baton.trainers.exact.sequences import ADAPTER, NO_CACHE, Sequences
from baton.trainers.exact.tensors import Tensors, TrainerWeights, as_array

_STEP_ROWS = 8 * matmul.ROW_BLOCK  # enough to pay for reading the weights, and few enough for small buffers
_HEAD_FEATURES = 4096  # that are packed at a time, so that they stay in the last-level cache


class CpuForward:
    """Owns the buffers of one model's operations, which take turns with them."""

    def __init__(self, model: Architecture, config: EngineConfig) -> None:
        is_narrow = config.compute_dtype == "bfloat16" and dots.HAS_BFLOAT16  # elsewhere torch is slow in bfloat16
        kv_dtype = getattr(torch, kv_dtype_name(config.kv_dtype))
        self.precision = Precision(torch.bfloat16 if is_narrow else torch.float32, kv_dtype)
        self.logit_cap = model.logit_cap
        self._model = model
        self._config = replace(config, squeeze_weights=False)  # squeezing pays only for weights that are kept
        self._weights = TrainerWeights(model)
        self._span_tokens = span_tokens(model)
        self._turn = threading.Lock()
        self._arena = Arena()
        self._adapter: PackedAdapter | None = None  # the next one takes its memory
        self._num_threads = torch.get_num_threads()
        self._helpers = ThreadPoolExecutor(self._num_threads, "baton-step")
        self._program = Program(
            num_rows=_STEP_ROWS,
            num_threads=self._num_threads,
            inputs=Packer(self._config, model).inputs,
            max_experts=max((each.count for each in parts_of(model, Experts)), default=0),
            max_lora_rank=0,
            exchange=Exchange(degree=1),
            rank=0,
        )
        self._hidden = stream_rows(self._program, model)

    def embed(self, embeddings: Tensor) -> Tensor:
        return embeddings.float()

    def branch(
        self, part: Branch, tensors: Tensors, hidden: Tensor, sequences: Sequences, chosen: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        caches = sequences.caches_for(part, self._model)
        pools = [
            np.zeros((cache.num_blocks, *block_shape(cache)), numpy_dtype(dtype_name(cache, self._config)))
            for cache in caches
        ]
        outputs = torch.empty_like(hidden)
        with self._turn:
            loader = self._start(tensors, sequences, caches, pools)
            PackedBranch(part, loader).write(self._program, self._hidden)
            if chosen is None and isinstance(part.body, LatentAttention | CompressedAttention) and part.body.top_k:
                chosen = torch.zeros(len(hidden), part.body.top_k, dtype=torch.int32)
            self._run(loader, hidden, sequences, self._hidden, outputs, chosen)
        if not isinstance(part.body, Experts):
            return outputs, chosen
        (cache,) = caches
        by_slot = torch.from_numpy(pools[0]).view(cache.num_blocks * cache.span, -1)
        return outputs, by_slot[sequences.slots(cache.span), : part.body.routing.top_k].long()

    def merge(self, part: HyperConnection, tensors: Tensors, hidden: Tensor) -> Tensor:
        outputs = hidden.new_empty(len(hidden), self._model.hidden_size)
        sequences = Sequences.of_one(len(hidden))
        with self._turn:
            loader = self._start(tensors, sequences)
            merged, _ = PackedConnection(part, loader).write_reading(self._program, self._hidden)
            self._run(loader, hidden, sequences, merged, outputs)
        return outputs

    def norm(self, part: Norm, tensors: Tensors, hidden: Tensor) -> Tensor:
        outputs = torch.empty_like(hidden)
        sequences = Sequences.of_one(len(hidden))
        with self._turn:
            normed = self._program.floats("normed", part.gains.size)
            loader = self._start(tensors, sequences)
            self._program.for_rows(norms.add_normalized, PackedNorm(part, loader).arguments(self._hidden, normed))
            self._run(loader, hidden, sequences, normed, outputs)
        return outputs

    def head(self, part: Linear, tensors: Tensors, inputs: Tensor, logits: Tensor) -> None:
        if not len(inputs):
            return
        sequences = Sequences.of_one(len(inputs))
        program = self._program
        with self._turn:
            strips = program.strips("inputs", part.depth)
            products = program.floats("logits", _HEAD_FEATURES)
            for first in range(0, part.features, _HEAD_FEATURES):
                features = slice(first, first + _HEAD_FEATURES)
                loader = self._start(tensors, sequences)
                matrix = loader.pack(loader.weights.matrix(part, features))
                program.for_rows(norms.normalize, PackedNorm(None, loader).arguments(self._hidden, strips))
                program.multiply(strips, matrix, products, matmul.How(matmul.STORE))
                if cap := self.logit_cap:
                    program.for_rows(norms.cap_logits, norms.Capping(products, 0, _HEAD_FEATURES, float(cap)))
                self._run(loader, inputs, sequences, products, logits[:, features])

    def _start(
        self,
        tensors: Tensors,
        sequences: Sequences,
        caches: tuple[Cache, ...] = (NO_CACHE,),
        pools: Sequence[np.ndarray] = (),
    ) -> "_Loader":
        """Start another program, and return the loader for its part."""
        self._program.start_over(tensors.max_lora_rank)
        config = _with_length(self._config, sequences.max_positions)
        loader = _Loader(self._weights.with_tensors(tensors), config, Shard(), caches, list(pools))
        loader.packer.pack_into(self._arena)
        return loader

    def _run(
        self,
        loader: "_Loader",
        inputs: Tensor,
        sequences: Sequences,
        results: np.ndarray,
        outputs: Tensor,
        chosen: Tensor | None = None,
    ) -> None:
        """Run the program on the inputs, a step at a time, and copy each step's `results` to the outputs.

        A step finds its rows of `chosen` where an indexer leaves them, and any new choice is copied back.
        The inputs of a last norm or a head are one stream wide, and take the place of the first.
        """
        program = self._program
        size = self._model.hidden_size
        phases = program.compile()
        adapters = {}
        if program.sites:
            self._adapter = PackedAdapter(loader.weights.adapter(), program.sites, dropped=self._adapter)
            adapters[ADAPTER] = self._adapter
        arranger = RowArranger(loader.caches, self._span_tokens)
        steps = sequences.steps([cache.span for cache in loader.caches], _STEP_ROWS, has_adapter=bool(adapters))
        lists = np.zeros((len(inputs), 0), np.int32) if chosen is None else as_array(chosen)
        listed = chosen_in(program, lists.shape[1]) if lists.size else lists
        pieces = zip(steps, inputs.split(_STEP_ROWS), outputs.split(_STEP_ROWS), strict=True)
        for index, (chunks, given, out) in enumerate(pieces):
            own_lists = lists[index * _STEP_ROWS : (index + 1) * _STEP_ROWS]
            listed[: len(given)] = own_lists
            results[: len(given)] = 0
            streams = self._hidden[: len(given)].reshape(len(given), self._model.num_streams, -1)
            streams[:, :, size:] = 0  # a NaN may have passed through the padding
            streams[:, : given.shape[1] // size, :size] = as_array(given.unflatten(1, (-1, size)))
            token_ids, rows = arranger.arrange(chunks, adapters)
            program.fill_token_ids(token_ids)
            self._step(phases, rows)
            own_lists[:] = listed[: len(given)]
            if results is self._hidden:
                out.unflatten(1, (-1, size)).copy_(torch.from_numpy(streams[:, :, :size]))
            else:
                out.copy_(torch.from_numpy(results[: len(out), : out.shape[1]]))

    def _step(self, phases: np.ndarray, rows: step.StepRows) -> None:
        counts = np.pad(rows.counts, (0, self._program.num_counts - len(rows.counts)))
        taken = np.zeros((self._num_threads, len(phases)), np.int64)
        team = step.Team(taken, np.zeros(1, np.int64), np.zeros(1, np.int64), worker=0, num_cores=self._num_threads)
        work = partial(step.run_step, phases, self._program.used, rows._replace(counts=counts), team)
        helping = [self._helpers.submit(work, thread) for thread in range(1, self._num_threads)]
        try:
            work(0)
        finally:
            wait(helping)  # the next program takes this one's memory


class _Loader(Loader):
    weights: TrainerWeights

    def angles(self, rope: Rope) -> np.ndarray:
        return _angles(rope, self.max_positions)


@lru_cache(4)
def _with_length(config: EngineConfig, max_positions: int) -> EngineConfig:
    """A config checks all its options when it is made, which is too slow for every operation."""
    return replace(config, max_model_len=max_positions)


@lru_cache(4)
def _angles(rope: Rope, num_positions: int) -> np.ndarray:
    return rope.table(num_positions, round_up(len(rope.frequencies), WIDTH))
