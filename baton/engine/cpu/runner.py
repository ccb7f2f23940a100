"""The compiled CPU model: its KV pool, its buffers and the threads of a step."""

import threading
from itertools import chain
from queue import SimpleQueue
from typing import Any

import ml_dtypes
import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.kernels import step, vector
from baton.engine.cpu.kernels.attention import PAGE, PAGES_AHEAD
from baton.engine.cpu.kernels.formats import GROUP
from baton.engine.cpu.kernels.matmul import EXPANDED_BYTES
from baton.engine.cpu.kernels.threads import fair_share
from baton.engine.cpu.kernels.tiles import STRIP
from baton.engine.cpu.packing import PackedModel, PaddedSizes, allocate, padded, round_up
from baton.engine.runner import Chunk
from baton.models.description import Architecture
from baton.models.rope import rotary_table
from baton.models.weights import Weights
from baton.worker.cores import Cores

_ATTENTION_ROWS = 48  # query rows that share one pass over the keys
_WARM_BYTES = 256 * 2**20
_KV_DTYPES = {  # as it is stored, and as the kernels see it
    "float16": (np.float16, vector.FLOAT16),
    "bfloat16": (ml_dtypes.bfloat16, vector.BFLOAT16),
    "float32": (np.float32, "float32"),
}


def block_shape(model: Architecture, config: EngineConfig) -> tuple[int, ...]:
    return config.block_size // PAGE, model.num_layers, model.num_kv_heads, 2, PAGE * PaddedSizes.of(model).head


def block_bytes(model: Architecture, config: EngineConfig) -> int:
    return int(np.prod(block_shape(model, config)) * np.dtype(_KV_DTYPES[config.kv_dtype][0]).itemsize)


class CpuRunner:
    """`pool_file` is an open file to keep the pool in, for other processes to read."""

    kv_layout = "cpu-pages"

    def __init__(
        self, model: Architecture, weights: Weights, config: EngineConfig, cores: Cores, pool_file: int = -1
    ) -> None:
        assert config.kv_blocks and config.max_model_len, "the pool is sized before a model is loaded"
        self._packed = packed = PackedModel(model, weights, config)
        rounds = config.quantization != "none" or config.compute_dtype == "bfloat16"
        self.fingerprint = f"{weights.fingerprint()}/{type(packed.format).__name__.lower() if rounds else 'float32'}"
        self._cores = cores
        stored, viewed = _KV_DTYPES[config.kv_dtype]
        self._blocks = allocate((config.kv_blocks, *block_shape(model, config)), stored, pool_file)
        self._model = step.Model(
            phases=packed.phases,
            matrices=packed.matrices,
            norms=packed.norms,
            biases=packed.biases,
            head_norms=packed.head_norms,
            angles=padded(rotary_table(model, config.max_model_len), config.max_model_len, 2, packed.sizes.head // 2),
            cache=self._blocks.view(viewed).reshape(-1, *self._blocks.shape[2:]),
            num_heads=model.num_heads,
            head_dim=model.head_dim,
            hidden_size=model.hidden_size,
            vocab_size=model.vocab_size,
            norm_eps=model.norm_eps,
            query_scale=model.head_dim**-0.5,
        )
        sharing = model.num_heads // model.num_kv_heads
        self._span_tokens = max(1, _ATTENTION_ROWS // sharing)
        self._buffers = self._new_buffers(config.token_budget)
        self._scratch = [
            self._new_scratch(self._span_tokens * sharing, config.max_model_len) for _ in range(cores.num_cores)
        ]
        self._helpers: list[SimpleQueue[tuple[Any, ...]]] = [SimpleQueue() for _ in range(1, cores.num_cores)]
        for steps in self._helpers:
            threading.Thread(target=_help, args=(steps,), name="baton-step", daemon=True).start()
        self._run_step: Any = None
        self._num_warm = 0

    def forward(self, chunks: list[Chunk]) -> np.ndarray:
        token_ids, batch = self._arrange(chunks)
        if len(token_ids) > len(self._buffers.hidden):
            self._buffers = self._new_buffers(2 * len(token_ids))
        buffers = self._buffers
        cores = self._cores
        buffers.hidden[: len(token_ids), : self._model.hidden_size] = self._packed.embedding[token_ids]
        buffers.hidden[: len(token_ids), self._model.hidden_size :] = 0  # a NaN may have passed through

        cores.set_busy(True)
        num_threads = fair_share(cores.busy, cores.worker, cores.num_cores)
        taken = np.zeros((num_threads, len(self._model.phases)), np.int64)
        team = step.Team(taken, np.zeros(1, np.int64), cores.busy, cores.worker, cores.num_cores)
        shared = (self._model, batch, buffers, team)
        if self._run_step is None:  # the types never change, and looking them up takes longer than the call
            self._run_step = step.run_step.compile(
                tuple(map(step.run_step.typeof_pyval, (*shared, self._scratch[0], 0)))
            )
        for thread in range(1, num_threads):
            self._helpers[thread - 1].put((self._run_step, *shared, self._scratch[thread], thread))
        self._run_step(*shared, self._scratch[0], 0)
        return buffers.logits[: batch.num_output_rows]

    def rest(self) -> None:
        self._cores.set_busy(False)

    def close(self) -> None:
        for steps in self._helpers:
            steps.put(())

    def warm(self, first_unused: int) -> bool:
        """The first write to a page is slow, above all in a virtual machine, and would lengthen a handoff or a step."""
        block_id = max(self._num_warm, first_unused)
        if block_id >= min(first_unused + _WARM_BYTES // self._blocks[0].nbytes, len(self._blocks)):
            return False
        self._blocks[block_id] = 0
        self._num_warm = block_id + 1
        return True

    def copy_block(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def block(self, block_id: int) -> np.ndarray:
        """A writable view of one block's KV."""
        view: np.ndarray = self._blocks[block_id]
        return view

    def new_rows(self, num_rows: int) -> np.ndarray:
        return np.empty((num_rows, self._packed.sizes.vocab), np.float32)

    def to_host(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, : self._model.vocab_size].copy()

    def _arrange(self, chunks: list[Chunk]) -> tuple[list[int], step.StepRows]:
        """One row for each token: first all that need logits, then the others."""
        pages_per_block = self._blocks.shape[1]
        token_ids: list[int] = []
        positions: list[int] = []
        tables: list[int] = []
        spans: list[tuple[int, int]] = []
        counts = []
        for outputs in (True, False):
            table = 0
            for tokens, start, block_ids, num_outputs in chunks:
                split = len(tokens) - num_outputs
                first, stop = (split, len(tokens)) if outputs else (0, split)
                for at in range(first, stop, self._span_tokens):
                    spans.append((len(token_ids) + at - first, min(self._span_tokens, stop - at)))
                token_ids += tokens[first:stop]
                positions += range(start + first, start + stop)
                tables += [table] * (stop - first)
                table += len(block_ids) * pages_per_block
            counts.append((len(token_ids), len(spans)))
        pages = np.fromiter(chain(*(chunk.block_ids for chunk in chunks), [0] * PAGES_AHEAD), np.int64)
        if pages_per_block > 1:
            pages = (pages[:, None] * pages_per_block + np.arange(pages_per_block)).ravel()
        return token_ids, step.StepRows(np.array(positions), np.array(tables), pages, np.array(spans), *counts[0])

    def _new_buffers(self, num_rows: int) -> step.Buffers:
        sizes = self._packed.sizes
        form = self._packed.format
        num_rows |= 1  # an odd stride spreads the strips over the cache's sets

        def strips(depth: int) -> np.ndarray:
            return allocate((depth // STRIP, num_rows, form.input_width), form.input_dtype)

        return step.Buffers(
            hidden=allocate((num_rows, sizes.hidden), np.float32),
            qkv=allocate((num_rows, sizes.qkv), np.float32),
            inputs=strips(max(sizes.hidden, sizes.attention)),
            gated=strips(sizes.inner),
            logits=allocate((num_rows, sizes.vocab), np.float32),
        )

    def _new_scratch(self, num_rows: int, num_positions: int) -> step.Scratch:
        def strips(depth: int) -> np.ndarray:
            return allocate((round_up(depth, STRIP) // STRIP, num_rows | 1, STRIP), np.float32)

        head = self._packed.sizes.head
        attention = strips(head), strips(num_positions), strips(head), allocate((num_rows,), np.float32)
        expanded = allocate((EXPANDED_BYTES,), np.uint8).view(self._packed.format.marker)
        return step.Scratch((allocate((step.ROW_BLOCK, GROUP), np.float32), expanded), attention)


def _help(steps: SimpleQueue[tuple[Any, ...]]) -> None:
    for run_step, *arguments in iter(steps.get, ()):
        run_step(*arguments)
