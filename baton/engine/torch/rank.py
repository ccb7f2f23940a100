"""One rank of the torch-level model: its weights, its share of the KV pool and its CUDA graphs."""

import importlib
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.config import EngineConfig
from baton.engine.torch.decoder import Decoder
from baton.engine.torch.gpu.driver import DeviceMemory
from baton.engine.torch.gpu.pinned import upload
from baton.engine.torch.group import RankGroup, uses_nccl
from baton.engine.torch.kernels.batch import Batch, BatchShape, max_packed_length, pack
from baton.errors import StartupError
from baton.models.description import ModelDescription, Progress
from baton.models.sharding import Shard, rank_block_bytes
from baton.models.weights import Weights

# A step of up to this many rows is padded to the next size and replays a graph, whether it reads prompts or decodes.
# A larger one keeps the GPU busy for longer than Python takes to launch its kernels.
GRAPH_ROWS = (1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


@dataclass(frozen=True)
class RunnerSpec:
    """All that a model's ranks are built from."""

    model: ModelDescription
    config: EngineConfig  # sized, and with its device and dtype settled
    devices: tuple[str, ...]  # one for each rank
    kernels: str  # the name of their module
    pool_file: int = -1  # on a CPU, an open file for all ranks' pools

    @property
    def on_gpu(self) -> bool:
        return self.devices[0] != "cpu"

    @property
    def graph_rows(self) -> tuple[int, ...]:
        return GRAPH_ROWS if uses_nccl(self.devices) else ()  # a graph cannot hold gloo's collectives

    @property
    def pool_shape(self) -> tuple[int, ...]:
        """Of one rank. A block's heads lie one after another, so re-slicing it copies whole runs of memory."""
        model = self.model.architecture
        config = self.config
        assert config.kv_blocks
        num_kv_heads = Shard(0, len(self.devices)).count(model.num_kv_heads)
        return config.kv_blocks, num_kv_heads, model.num_layers, 2, config.block_size, model.head_dim

    @property
    def pool_bytes(self) -> int:
        return self.pool_shape[0] * rank_block_bytes(self.model.architecture, self.config, len(self.devices))

    def host_pools(self) -> Tensor:
        """[ranks, *pool_shape]"""
        memory = mmap.mmap(self.pool_file, len(self.devices) * self.pool_bytes)
        return torch.frombuffer(memory, dtype=getattr(torch, self.config.kv_dtype)).view(-1, *self.pool_shape)


class Rank:
    def __init__(self, spec: RunnerSpec, rank: int, progress: Progress = lambda *_: None) -> None:
        self._spec = spec
        self._rank = rank
        self.device = torch.device(spec.devices[rank])
        self.group: RankGroup | None = None
        self._graphs: dict[BatchShape, torch.cuda.CUDAGraph] = {}
        assert spec.config.max_model_len
        self._max_positions = spec.config.max_model_len
        if not spec.on_gpu:
            torch.set_num_threads(1)
        self._bind()
        kernels: Any = importlib.import_module(spec.kernels)
        like = torch.empty(0, dtype=getattr(torch, spec.config.compute_dtype), device=self.device)
        weights = Weights(spec.model, progress)
        shard = Shard(rank, len(spec.devices))
        try:
            self.decoder = Decoder(spec.model.architecture, weights, shard, kernels, like, self._max_positions)
            self.pool = self._allocate_pool() if spec.on_gpu else spec.host_pools()[rank]
        except (torch.OutOfMemoryError, MemoryError) as error:
            self.close()
            raise StartupError(f"{like.device} has too little free memory for the weights and the KV pool") from error
        self.fingerprint = weights.fingerprint()

    def pool_handle(self) -> bytes | None:
        return self._memory.handle

    def connect(self, store_path: str) -> None:
        self.group = RankGroup(store_path, self._rank, self._spec.devices)

    def prepare(self, progress: Progress = lambda *_: None) -> None:
        """Compile every kernel and record the graphs. All ranks do it together."""
        if not (counts := self._spec.graph_rows):
            return
        length = max_packed_length(counts[-1], self._spec.config.blocks_for(self._max_positions))
        self._packed = torch.empty(length, dtype=torch.int32, device=self.device)
        self._logits = self.decoder.new_logits(counts[-1])
        memory = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        for done, num_rows in enumerate(reversed(counts)):  # the smaller ones reuse the memory of the largest
            progress("compiling kernels", done, len(counts))
            padding, shape = pack([], 1, 1, num_rows)
            upload(padding, self.device, self._packed)
            self._compute(self._packed, shape, self._logits[:num_rows])
            torch.cuda.synchronize()
            graph = self._graphs[shape] = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin(memory, capture_error_mode="thread_local")
                self._compute(self._packed, shape, self._logits[:num_rows])
                graph.capture_end()
        progress("compiling kernels", len(counts), len(counts))

    def step(self, packed: np.ndarray, shape: BatchShape) -> Tensor:
        """Launch a step. On a GPU it returns before the logits are there."""
        self._bind()
        if graph := self._graphs.get(shape):
            upload(packed, self.device, self._packed)
            graph.replay()
            return self._logits
        logits = self.decoder.new_logits(shape.num_outputs)
        self._compute(upload(packed, self.device), shape, logits)
        return logits

    def copy_block(self, source: int, target: int) -> None:
        self.pool[target] = self.pool[source]

    def follow(self, method: str, *arguments: Any) -> None:
        """Do as rank 0 does, and return once it is done: rank 0 may then move this rank's blocks."""
        getattr(self, method)(*arguments)
        if self._spec.on_gpu:
            torch.cuda.synchronize()

    def close(self) -> None:
        self._graphs.clear()  # NCCL waits for the graphs that use it
        if self.group:
            self.group.abort()
        vars(self).clear()  # a traceback may still refer to this object

    def _bind(self) -> None:
        """Triton launches on the thread's current GPU."""
        if self._spec.on_gpu:
            torch.cuda.set_device(self.device)

    def _allocate_pool(self) -> Tensor:
        torch.cuda.empty_cache()
        self._memory = DeviceMemory(self.device.index, self._spec.pool_bytes)
        raw = torch.as_tensor(self._memory, device=self.device)
        return raw.view(getattr(torch, self._spec.config.kv_dtype)).view(self._spec.pool_shape)

    def _compute(self, packed: Tensor, shape: BatchShape, logits: Tensor) -> None:
        gather = self.group.gather if self.group else lambda part: part[None]
        self.decoder.forward(Batch.view(packed, shape, self._max_positions), self.pool, gather, logits)
