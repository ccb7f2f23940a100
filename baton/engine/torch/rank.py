"""One rank of the torch-level model: its weights, its share of the KV pool and its CUDA graphs."""

import importlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.config import EngineConfig
from baton.engine.image_rows import most_prompt_rows, offsets_of, reads_offsets
from baton.engine.runner import GRAPH_ROWS, MAX_HEAD_ROWS, Chunk, Rows
from baton.engine.torch.adapters import AdapterSlots
from baton.engine.torch.decoder import Decoder
from baton.engine.torch.gpu.driver import DeviceMemory
from baton.engine.torch.gpu.pinned import upload
from baton.engine.torch.group import Alone, RankGroup, uses_nccl
from baton.engine.torch.kernels.batch import NO_OFFSETS, Batch, BatchShape, Paging, max_packed_length, pack
from baton.engine.torch.parts.images import StepImages
from baton.engine.torch.share import Share
from baton.errors import StartupError
from baton.models.adapters import Adapter
from baton.models.caches import Cache, caches_of, holds_trees
from baton.models.description import ModelDescription, Progress
from baton.models.stages import Stage
from baton.models.tensors.sharding import Shard, dtype_name, rank_block_bytes, rank_block_shape
from baton.models.tensors.weights import Weights


@dataclass(frozen=True)
class RunnerSpec:
    """All that a model's ranks are built from."""

    model: ModelDescription
    config: EngineConfig  # sized, and with its device and dtype settled
    devices: tuple[str, ...]  # one for each rank
    kernels: str  # the name of their module
    is_draft: bool = False
    pool_files: tuple[int, ...] = ()  # tests run on a CPU, with an open file for each cache's pools of all ranks
    stage: Stage = Stage()

    @property
    def on_gpu(self) -> bool:
        return self.devices[0] != "cpu"

    @property
    def float_dtype(self) -> torch.dtype:
        """The type of the rows between kernels. With `fp8`, only the matmuls of FP8 weights round them further."""
        name = self.config.compute_dtype
        dtype: torch.dtype = torch.bfloat16 if name == "fp8" else getattr(torch, name)
        return dtype

    @property
    def graph_rows(self) -> tuple[int, ...]:
        return GRAPH_ROWS if uses_nccl(self.devices) else ()  # a graph cannot hold gloo's collectives

    @property
    def num_adapters(self) -> int:
        """One more than can be loaded, for one that is being replaced."""
        return self.config.max_loras + 1 if self.config.enable_lora and not self.is_draft else 0

    @property
    def checks_trees(self) -> bool:
        has_trees = self.config.speculation != "none" and self.config.max_draft_branches > 1
        return has_trees and not self.is_draft and holds_trees(caches_of(self.model.architecture, self.config))

    @cached_property
    def caches(self) -> tuple[Cache, ...]:
        model = self.model.architecture
        return self.stage.caches(model, caches_of(model, self.config, self.is_draft))

    @cached_property
    def pagings(self) -> list[Paging]:
        return [Paging.of(cache, len(self.devices)) for cache in self.caches]

    @cached_property
    def image_levels(self) -> list[int]:
        """Return the levels of images' embeddings that its stage takes. A drafter reads images as plain ids."""
        return [] if self.is_draft else self.stage.image_levels(self.model.architecture)

    def pack(
        self, chunks: list[Chunk], padded_rows: int | None, has_trees: bool = False, adapters: Sequence[str | None] = ()
    ) -> tuple[np.ndarray, BatchShape]:
        """Pack a step for this model. If the model reads offsets, every step has them."""
        model = self.model.architecture
        offsets = (offsets_of(chunks, model) or NO_OFFSETS) if reads_offsets(model) else None
        return pack(chunks, self.pagings, padded_rows, has_trees=has_trees, adapters=adapters, offsets=offsets)

    def pool_shape(self, index: int) -> tuple[int, ...]:
        """Of one cache on one rank."""
        return self.caches[index].num_blocks, *rank_block_shape(self.caches[index], len(self.devices))

    def pool_bytes(self, index: int) -> int:
        return self.caches[index].num_blocks * rank_block_bytes(self.caches[index], self.config, len(self.devices))

    def as_pools(self, index: int, raw: Tensor) -> Tensor:
        """From bytes to [ranks, *pool_shape]."""
        return raw.view(getattr(torch, dtype_name(self.caches[index], self.config))).view(-1, *self.pool_shape(index))

    def host_pools(self, index: int) -> Tensor:
        memory = mmap.mmap(self.pool_files[index], len(self.devices) * self.pool_bytes(index))
        return self.as_pools(index, torch.frombuffer(memory, dtype=torch.uint8))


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
        like = torch.empty(0, dtype=spec.float_dtype, device=self.device)
        shard = Shard(rank, len(spec.devices))
        weights = Weights(spec.model, progress, shard, spec.stage)
        try:
            share = Share(weights, shard, like, self._max_positions, spec.caches, spec.config.compute_dtype == "fp8")
            self.decoder = Decoder(spec.model.architecture, spec.stage, share, kernels)
            if spec.num_adapters:
                self.decoder.adapters = AdapterSlots(share.sites, spec.num_adapters, spec.config.max_lora_rank, like)
            self._memories: list[DeviceMemory] = []
            indices = range(len(spec.caches))
            self.pools = [self._allocate_pool(i) if spec.on_gpu else spec.host_pools(i)[rank] for i in indices]
        except (torch.OutOfMemoryError, MemoryError) as error:
            self.close()
            raise StartupError(f"{like.device} has too little free memory for the weights and the KV pool") from error
        weights.hash_all()
        self.weights = weights
        size = spec.model.architecture.hidden_size
        self.states = like.new_zeros(MAX_HEAD_ROWS, size, dtype=torch.float32) if self.decoder.fusion else None

    def digests(self) -> dict[str, bytes]:
        """Of the tensors that fell to this rank to hash."""
        return self.weights.digests

    def update(self, model: ModelDescription) -> dict[str, bytes]:
        """Returns the new `digests`."""
        self._bind()
        weights = self.weights.updated(model)
        self.decoder.update(weights)
        weights.hash_all()
        self.weights = weights
        return weights.digests

    def load_adapter(self, slot: int, files: tuple[str, ...]) -> None:
        assert self.decoder.adapters
        self._bind()
        self.decoder.adapters.load(slot, Adapter.read(self._spec.model.architecture, files))

    def pool_handle(self, index: int) -> bytes | None:
        return self._memories[index].handle

    def connect(self, store_path: str) -> None:
        self.group = RankGroup(store_path, self._rank, self._spec.devices)

    def prepare(self, progress: Progress = lambda *_: None) -> None:
        """Compile every kernel and record the graphs. All ranks do it together."""
        if not (counts := self._spec.graph_rows):
            return
        length = max_packed_length(counts[-1], self._spec.pagings, self._max_positions, self._spec.num_adapters)
        self._packed = torch.empty(length, dtype=torch.int32, device=self.device)
        self._out = self._new_out(counts[-1], counts[-1])
        self._hidden = self._new_hidden(counts[-1])
        memory = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        kinds = [
            (count, has_trees, num_adapters)
            for count in reversed(counts)  # the smaller ones reuse the memory of the largest
            for has_trees in {False, self._spec.checks_trees and count > 1}
            for num_adapters in sorted({0, self._spec.num_adapters}, reverse=True)
        ]
        for done, (num_rows, has_trees, num_adapters) in enumerate(kinds):
            progress("compiling kernels", done, len(kinds))
            padding, shape = self._spec.pack([], num_rows, has_trees, [None] * num_adapters)
            upload(padding, self.device, self._packed)
            self._compute(self._packed, shape, self._out[:num_rows], self._hidden)
            torch.cuda.synchronize()
            graph = self._graphs[shape] = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin(memory, capture_error_mode="thread_local")
                self._compute(self._packed, shape, self._out[:num_rows], self._hidden)
                graph.capture_end()
        self._compile_large_steps(counts[-1])
        if self._spec.image_levels:  # their float32 rows take kernels of their own
            self.step(*self._spec.pack([], padded_rows=1), image_rows=np.zeros(1, np.int64))
        progress("compiling kernels", len(kinds), len(kinds))

    def step(
        self,
        packed: np.ndarray,
        shape: BatchShape,
        image_rows: np.ndarray | None = None,
        drawn: Sequence[Rows] = (),
        unread: np.ndarray | None = None,
        hidden: np.ndarray | None = None,
        embeddings: np.ndarray | None = None,
    ) -> Tensor:
        """Launch a step, and return its logits or the next stage's stream. On a GPU they are not there yet.

        Only rank 0 has the `drawn` ids, the `unread_rows` that take their tokens from them, the `hidden` stream of the
        stage before, and the `embeddings` of the `image_rows`. A step with those replays no graph, since the graphs
        would then spend time on images in every step.
        """
        self._bind()
        images = None if image_rows is None else self._upload_images(image_rows, embeddings)
        graph = None if images else self._graphs.get(shape)
        on_device = upload(packed, self.device, self._packed if graph else None)
        if unread is not None and unread.size:
            rows, draws = upload(unread, self.device)
            ids = torch.cat([torch.as_tensor(each) for each in drawn])
            on_device[: shape.num_rows].index_copy_(0, rows, ids.index_select(0, draws).int())
        given = self._hidden if graph else self._new_hidden(shape.num_rows)
        if hidden is not None:
            upload(np.require(hidden, requirements=["C", "W"]), self.device, given)  # torch takes no read-only array
        if graph:
            graph.replay()
            return self._out
        out = self._new_out(shape.num_rows, shape.num_outputs)
        self._compute(on_device, shape, out, given, images)
        return out

    def copy_block(self, cache: int, source: int, target: int) -> None:
        self.pools[cache][target] = self.pools[cache][source]

    def follow(self, method: str, *arguments: Any) -> None:
        """Do as rank 0 does. Once that is done there, rank 0 may move this rank's blocks.

        A step needs no wait for that: it ends in a collective, which comes after every rank's last use of its pools.
        """
        getattr(self, method)(*arguments)
        if self._spec.on_gpu and method != "step":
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

    def _compile_large_steps(self, num_rows: int) -> None:
        """Tuned shapes, and an expert's large tiles, first come up past the graphs' sizes."""
        config = self._spec.config
        most_prompts = most_prompt_rows(self._spec.model.architecture, config)
        most = MAX_HEAD_ROWS if self.decoder.fusion else most_prompts + config.max_batch_size
        while num_rows < most:
            num_rows = min(2 * num_rows, most)
            for num_adapters in sorted({0, self._spec.num_adapters}):
                padding, shape = self._spec.pack([], num_rows, adapters=[None] * num_adapters)
                self._compute(
                    upload(padding, self.device), shape, self._new_out(num_rows, 0), self._new_hidden(num_rows)
                )

    def _allocate_pool(self, index: int) -> Tensor:
        torch.cuda.empty_cache()
        self._memories.append(memory := DeviceMemory(self.device.index, self._spec.pool_bytes(index)))
        return self._spec.as_pools(index, torch.as_tensor(memory, device=self.device))[0]

    def _upload_images(self, rows: np.ndarray, embeddings: np.ndarray | None) -> StepImages:
        """A rank without the embeddings makes room for those of rank 0."""
        levels = self._spec.image_levels
        shape = len(rows), len(levels), self._spec.model.architecture.hidden_size
        if embeddings is None:
            on_device = torch.zeros(shape, dtype=torch.float32, device=self.device)
        else:
            assert embeddings.shape == shape
            on_device = upload(embeddings, self.device)
        return StepImages(upload(rows, self.device), on_device, levels)

    def _new_hidden(self, num_rows: int) -> Tensor | None:
        """Return room for what the stage before hands on, if there is such a stage."""
        return None if self._spec.stage.is_first else self.decoder.new_stream(num_rows)

    def _new_out(self, num_rows: int, num_outputs: int) -> Tensor:
        return self.decoder.new_logits(num_outputs) if self._spec.stage.is_last else self.decoder.new_stream(num_rows)

    def _compute(
        self, packed: Tensor, shape: BatchShape, out: Tensor, hidden: Tensor | None, images: StepImages | None = None
    ) -> None:
        batches = Batch.views(packed, shape, self._max_positions)
        given = self.states if hidden is None else hidden[: shape.num_rows]
        self.decoder.forward(batches, self.pools, self.group or Alone(), out, given, images)
