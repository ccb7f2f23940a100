"""The runner of the torch-level model. It is rank 0, and has the other ranks repeat each of its calls."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.engine.runner import Chunk
from baton.engine.torch.children import Children, WorkerLost
from baton.engine.torch.gpu.pinned import download, release_cached_memory
from baton.engine.torch.kernels.batch import pack
from baton.engine.torch.rank import Rank, RunnerSpec
from baton.errors import StartupError
from baton.models.description import Progress
from baton.models.sharding import Shard


class TorchRunner:
    def __init__(self, spec: RunnerSpec, kv_layout: str, progress: Progress) -> None:
        self.spec = spec
        self.kv_layout = kv_layout
        self.children: Children | None = None
        self.closing = ExitStack()  # also for whatever else holds memory on the device
        model = spec.model.architecture
        shard = Shard(0, len(spec.devices))
        self._sharing = shard.count(model.num_heads) // shard.count(model.num_kv_heads)
        if spec.on_gpu:
            self.closing.callback(release_cached_memory)
        self._logits_stream = torch.cuda.Stream(spec.devices[0]) if spec.on_gpu else None
        try:
            self._load(progress)
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise StartupError("a rank died while the model was loading") from error
            raise
        self.fingerprint = f"{self.rank.fingerprint}/{'cuda-' * spec.on_gpu}{spec.config.compute_dtype}"

    def on_loss(self, report: Callable[[WorkerLost], object]) -> None:
        """Have another thread call `report` when a rank dies."""
        if self.children:
            self.children.on_loss.append(report)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        num_rows = sum(len(chunk.token_ids) for chunk in chunks)
        padded = next((size for size in self.spec.graph_rows if size >= num_rows), None)
        logits: Tensor = self._everywhere("step", *pack(chunks, self.spec.config.block_size, self._sharing, padded))
        return logits[: sum(chunk.num_outputs for chunk in chunks)]

    def copy_block(self, source: int, target: int) -> None:
        self._everywhere("copy_block", source, target)

    def pool_handles(self) -> list[bytes | None]:
        """By rank, what another process needs to map its GPU's pool."""
        if self.children:
            self.children.call("pool_handle")
        return [self.rank.pool_handle(), *(self.children.results() if self.children else [])]

    def new_rows(self, num_rows: int) -> Tensor:
        return self.rank.decoder.new_logits(num_rows)

    def to_host(self, rows: Tensor) -> np.ndarray:
        return download(rows, self._logits_stream)[:, : self.spec.model.architecture.vocab_size].copy()

    def warm(self, first_unused: int) -> bool:
        return False

    def rest(self) -> None:
        pass

    def close(self) -> None:
        self.closing.close()

    def _load(self, progress: Progress) -> None:
        spec = self.spec
        others = range(1, len(self.spec.devices))
        if others:
            self.children = Children(len(others), [] if spec.on_gpu else [spec.pool_file])
            self.closing.callback(self.children.close)
            self.children.build(Rank, [(spec, rank) for rank in others])
        self.rank = Rank(spec, 0, progress)
        self.closing.callback(self.rank.close)
        if children := self.children:
            self.closing.callback(children.dismiss)
            children.results()
            children.call("connect", store_path := os.path.join(children.folder, "store"))
            self.rank.connect(store_path)
            group = self.rank.group
            assert group
            children.results()
            self.on_loss(lambda _: group.abort())  # it can block until the graphs are gone
            children.call("follow", "prepare")
        self.rank.prepare(progress)
        if children:
            children.results()

    def _everywhere(self, method: str, *arguments: Any) -> Any:
        try:
            if self.children:
                self.children.call("follow", method, *arguments)
            result = getattr(self.rank, method)(*arguments)
            if self.children:
                self.children.results()
        except Exception as error:
            if self.children:  # they are out of step now
                self.children.kill()
                raise WorkerLost(f"a rank failed: {error!r}") from error
            if self.spec.on_gpu and not isinstance(error, torch.OutOfMemoryError):  # CUDA's errors are for good
                raise WorkerLost(f"the GPU failed: {error!r}") from error
            raise
        return result
