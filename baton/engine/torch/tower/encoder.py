"""The `ImageEncoder` of the torch-level model: one whole tower on the first rank's GPU, so no degree changes a bit.

Its thread works beside the engine's, and the two share nothing that either could spoil:

- The tower has a CUDA stream to itself, which does not wait for the default stream, where the steps run.
- Torch's allocator hands a block out again only on the stream that first took it, and takes a graph's memory only for
  the stream that is being captured. So the tower's scratch is never a step's or a graph's.
- A worker captures its graphs before it loads the tower. A capture of another worker in the process is `thread_local`,
  which lets other threads allocate and wait for their own streams. The tower never waits for the whole GPU.
- The constructor has Triton compile and load every kernel, so no two threads do that at once.
- No kernel has a workspace, and the tower never calls cuBLAS, which has one.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.engine.runner import Commit, Interrupt
from baton.engine.torch.gpu.driver import reserved_stream
from baton.engine.torch.gpu.pinned import download, upload
from baton.engine.torch.rank import RunnerSpec
from baton.engine.torch.share import Share, copy_into
from baton.engine.torch.tower.embedding import PatchEmbedder
from baton.engine.torch.tower.parts import DeviceBranch, DeviceProjector, TileContext, bands
from baton.errors import BatonError, StartupError
from baton.models.architecture import Tower, TowerAttention, parts_of
from baton.models.images.gpu_memory import BAND_TOKENS, most_patches, qkv_size
from baton.models.images.patches import patch_places, rope_rows
from baton.models.tensors.sharding import Shard
from baton.models.tensors.weights import Weights


class _Parts(NamedTuple):
    embedder: PatchEmbedder
    branches: tuple[DeviceBranch, ...]
    projectors: tuple[DeviceProjector, ...]  # by level


class _Room(NamedTuple):
    """What is held for all of a tile's patches."""

    hidden: Tensor
    qkv: Tensor


class TorchImageEncoder:
    """Owns the tower's weights and scratch on the device."""

    def __init__(self, tower: Tower, spec: RunnerSpec, weights: Weights) -> None:
        self._tower = tower
        self._spec = spec
        self._device = torch.device(spec.devices[0])
        self._kernels: Any = importlib.import_module(spec.kernels)
        self._ropes = {(each.rope, each.head_dim) for each in parts_of(tower, TowerAttention) if each.rope}
        self._stream = None
        if spec.on_gpu:
            self._stream = torch.cuda.ExternalStream(reserved_stream(self._device.index), self._device)
        try:
            with self._on_own_stream():
                self._parts = self._load(weights, self._device)
                self._room = self._new_room(most_patches(tower, spec.config))
                self._encode(np.zeros((tower.token_side, tower.token_side, 3), np.uint8), Interrupt())
        except torch.OutOfMemoryError as error:
            self.close()
            raise StartupError(
                f"{spec.devices[0]} has too little free memory for the vision tower: lower --free-gpu-memory-fraction, "
                "or skip the tower with --language-model-only"
            ) from error

    def encode(self, pixels: np.ndarray, interrupt: Interrupt | None = None) -> np.ndarray:
        try:
            with self._on_own_stream():
                return self._encode(pixels, interrupt or Interrupt())
        except torch.OutOfMemoryError:
            pass  # as the cause of another error, it would keep the tile's tensors
        height, width, _ = pixels.shape
        raise BatonError(f"the GPU has too little free memory for an image of {width} by {height} pixels")

    def stage_weights(self, weights: Weights) -> Commit:
        """The new weights wait in the host's memory."""
        if not weights.has_changed(self._tower):
            return lambda: None
        staged = self._load(weights, torch.device("cpu"))

        def commit() -> None:
            with self._on_own_stream():
                copy_into(self._parts, staged)

        return commit

    def rest(self) -> None:
        pass

    def close(self) -> None:
        vars(self).clear()  # a traceback may still refer to this object

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Triton and torch launch on the calling thread's current GPU and stream."""
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            yield

    def _load(self, weights: Weights, device: torch.device) -> _Parts:
        tower = self._tower
        like = torch.empty(0, dtype=self._spec.float_dtype, device=device)
        has_fp8_inputs = self._spec.config.compute_dtype == "fp8"
        share = Share(weights, Shard(), like, max_positions=0, caches=(), has_fp8_inputs=has_fp8_inputs)
        projectors = tower.projector, *(feature.projector for feature in tower.deep_features)
        return _Parts(
            PatchEmbedder(tower, share),
            tuple(DeviceBranch(branch, share) for branch in tower.branches),
            tuple(DeviceProjector(projector, tower.group_side, share) for projector in projectors),
        )

    def _new_room(self, num_patches: int) -> _Room:
        hidden = torch.empty(num_patches, self._tower.hidden_size, dtype=torch.float32, device=self._device)
        return _Room(hidden, hidden.new_empty(num_patches * qkv_size(self._tower), dtype=self._spec.float_dtype))

    def _encode(self, pixels: np.ndarray, interrupt: Interrupt) -> np.ndarray:
        tower = self._tower
        places = patch_places(tower, pixels)
        room = self._room if len(places) <= len(self._room.hidden) else self._new_room(len(places))
        angles = {rope: upload(rope_rows(*rope, places), self._device) for rope in self._ropes}
        tile = TileContext(self._kernels, room.hidden[: len(places)], room.qkv, angles)
        num_tokens = len(places) // tower.group_side**2
        embeddings = np.empty((num_tokens, tower.num_levels, self._spec.model.architecture.hidden_size), np.float32)

        def project(level: int) -> None:
            for tokens in bands(num_tokens, BAND_TOKENS):
                embeddings[tokens, level] = download(self._parts.projectors[level].project(tokens, tile))

        self._parts.embedder.embed(self._kernels, pixels, places, tile.hidden)
        for index, branch in enumerate(self._parts.branches):
            interrupt.check()
            branch.forward(tile)
            for level, feature in enumerate(tower.deep_features, start=1):
                if feature.after_tower_branch == index:
                    project(level)
        project(0)
        return embeddings
