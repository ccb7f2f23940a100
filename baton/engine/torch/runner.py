"""The runner of the torch-level model. It is rank 0, and has the other ranks repeat each of its calls."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.engine.children import Children, WorkerLost
from baton.engine.image_rows import image_rows_of
from baton.engine.runner import Chunk, Commit, Fence, Rows
from baton.engine.torch.gpu.pinned import download, release_cached_memory, upload
from baton.engine.torch.kernels.batch import unread_rows
from baton.engine.torch.rank import Rank, RunnerSpec
from baton.errors import StartupError
from baton.models.description import ModelDescription, Progress
from baton.models.tensors.weights import fingerprint


class TorchRunner:
    """Owns the ranks of one stage, which is usually the whole model. It is a `StageRunner`."""

    def __init__(self, spec: RunnerSpec, kv_layout: str, progress: Progress) -> None:
        self.spec = spec
        self.kv_layout = kv_layout
        self.num_ranks = len(spec.devices)
        self.children: Children | None = None
        self.closing = ExitStack()  # also for whatever else holds memory on the device
        self.caches = spec.caches
        if spec.on_gpu:
            self.closing.callback(release_cached_memory)
        self._download_stream = torch.cuda.Stream(spec.devices[0]) if spec.on_gpu else None
        try:
            self._load(progress)
            self._digests = self._from_each("digests")
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise StartupError("a rank died while the model was loading") from error
            raise
        self.weights = self.rank.weights
        self._adapters: list[str | None] = [None] * spec.num_adapters  # by slot

    @property
    def digests(self) -> dict[str, bytes]:
        return {name: digest for each in self._digests for name, digest in each.items()}

    @property
    def fingerprint(self) -> str:
        return f"{fingerprint(self.digests)}/{'cuda-' * self.spec.on_gpu}{self.spec.config.compute_dtype}"

    def on_loss(self, report: Callable[[WorkerLost], object]) -> None:
        """Have another thread call `report` when a rank dies."""
        if self.children:
            self.children.on_loss.append(report)

    def forward(self, chunks: list[Chunk], drawn: Sequence[Rows] = ()) -> Tensor:
        return self._step(chunks, drawn=drawn, unread=unread_rows(chunks) if drawn else None)

    def forward_stage(self, chunks: list[Chunk], hidden: np.ndarray | None) -> Rows:
        out = self._step(chunks, hidden=hidden)
        return out if self.spec.stage.is_last else download(out, self._download_stream)

    def predict(self, chunks: list[Chunk], states: Tensor, are_taps: bool) -> tuple[Tensor, Tensor]:
        fusion = self.rank.decoder.fusion
        assert fusion
        assert self.rank.states is not None
        self.rank.states[: len(states)] = fusion.lift(states) if are_taps else states
        logits = self.forward(chunks)
        return logits, self.rank.states[: len(logits)].clone()

    def read_taps(self, cache: int, blocks: list[int], slots: list[int]) -> Tensor:
        at = upload(np.array([blocks, slots]), self.rank.device)
        return self.rank.pools[cache][:, 0, :, 0][at[0], :, at[1]].flatten(1).float()

    def taps_on_host(self, cache: int, blocks: list[int], slots: list[int]) -> np.ndarray:
        return download(self.read_taps(cache, blocks, slots)).copy()

    def to_device(self, rows: np.ndarray) -> Tensor:
        return upload(np.array(rows, order="C"), self.rank.device)

    def stage_weights(self, model: ModelDescription) -> Commit:
        """A GPU has no room for two versions, so this only checks the files."""
        self.weights.updated(model)

        def commit() -> None:
            self._digests = self._from_each("update", model)
            self.weights = self.rank.weights

        return commit

    def stage_adapter(self, digest: str, files: tuple[str, ...]) -> Commit:
        def commit() -> None:
            slot = self._adapters.index(None)
            self._everywhere("load_adapter", slot, files)
            self._adapters[slot] = digest

        return commit

    def drop_adapter(self, digest: str) -> None:
        self._adapters[self._adapters.index(digest)] = None

    def fence(self) -> Fence:
        """A step ends in a collective, so rank 0's stream speaks for all."""
        if not self.spec.on_gpu:
            return lambda: None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.default_stream(self.spec.devices[0]))
        return event.synchronize

    def copy_block(self, cache: int, source: int, target: int) -> None:
        self._everywhere("copy_block", cache, source, target)

    def pool_handles(self, index: int) -> list[bytes | None]:
        """By rank, what another process needs to map a cache's pool on its GPU."""
        return self._from_each("pool_handle", index)

    def new_rows(self, num_rows: int) -> Tensor:
        return self.rank.decoder.new_logits(num_rows)

    def to_host(self, rows: Tensor) -> np.ndarray:
        return download(rows, self._download_stream)[:, : self.spec.model.architecture.head.features].copy()

    def warm(self, first_unused: list[int]) -> bool:
        return False

    def rest(self) -> None:
        pass

    def close(self) -> None:
        self.closing.close()

    def _step(self, chunks: list[Chunk], **only_here: Any) -> Tensor:
        """Launch a step on every rank, and return its results without their padding."""
        num_rows = sum(len(chunk.token_ids) for chunk in chunks)
        padded = next((size for size in self.spec.graph_rows if size >= num_rows), None)
        adapters = self._adapters if any(chunk.adapter for chunk in chunks) else ()
        packed = self.spec.pack(chunks, padded, adapters=adapters)
        images = image_rows_of(chunks) if self.spec.image_levels else None
        image_rows, embeddings = images or (None, None)
        out: Tensor = self._everywhere("step", *packed, image_rows, embeddings=embeddings, **only_here)
        return out[: sum(chunk.num_outputs for chunk in chunks) if self.spec.stage.is_last else num_rows]

    def _load(self, progress: Progress) -> None:
        spec = self.spec
        others = range(1, len(self.spec.devices))
        if others:
            self.children = Children(len(others), list(spec.pool_files))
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

    def _from_each(self, method: str, *arguments: Any) -> list[Any]:
        if self.children:
            self.children.call(method, *arguments)
        return [getattr(self.rank, method)(*arguments), *(self.children.results() if self.children else [])]

    def _everywhere(self, method: str, *arguments: Any, **only_here: Any) -> Any:
        try:
            if self.children:
                self.children.call("follow", method, *arguments)
            result = getattr(self.rank, method)(*arguments, **only_here)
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
