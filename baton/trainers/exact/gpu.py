"""Run one part of the torch-level model on a trainer's tensors, with the Triton kernels.

Every call arranges the part's matrices again, on the GPU. Its vectors and an adapter's factors pass through the host.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.config import EngineConfig
from baton.engine.torch.adapters import AdapterSlots
from baton.engine.torch.decoder import RankBranch
from baton.engine.torch.exchange import RowShare
from baton.engine.torch.gpu.pinned import upload
from baton.engine.torch.group import Alone
from baton.engine.torch.kernels.batch import Batch, BatchShape, Paging, pack
from baton.engine.torch.kernels.interface import Gains, Kernels
from baton.engine.torch.parts.context import LayerContext, normed
from baton.engine.torch.share import Share
from baton.models.adapters import origins_of
from baton.models.architecture import Architecture, Branch, Experts, HyperConnection, Linear, Norm
from baton.models.caches import Cache
from baton.models.formats.dtypes import kv_dtype_name
from baton.models.formats.matrix import Matrix
from baton.models.rope import Rope
from baton.models.tensors.sharding import Shard, dtype_name, rank_block_shape
from baton.trainers.exact.formulas.branches import Precision, angles_on, rounded
from baton.trainers.exact.sequences import ADAPTER, Sequences
from baton.trainers.exact.tensors import Tensors, TrainerWeights

_STEP_ROWS = 8192  # it bounds the buffers of a step, and is twice what a worker takes by default
_ALL = slice(None)


class GpuForward:
    def __init__(self, model: Architecture, config: EngineConfig, kernels: Kernels) -> None:
        self._dtype: torch.dtype = getattr(torch, config.compute_dtype)
        kv_dtype = getattr(torch, kv_dtype_name(config.kv_dtype))
        # Small gradients would underflow in float16.
        self.precision = Precision(torch.float32 if self._dtype == torch.float32 else torch.bfloat16, kv_dtype)
        self.logit_cap = model.logit_cap
        self._model = model
        self._config = config
        self._kernels = kernels
        self._weights = _DeviceWeights(model)

    def embed(self, embeddings: Tensor) -> Tensor:
        return rounded(embeddings, self._dtype)

    def branch(
        self, part: Branch, tensors: Tensors, hidden: Tensor, sequences: Sequences, chosen: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        caches = sequences.caches_for(part, self._model)
        pools = [self._pool(cache, hidden) for cache in caches]
        share = self._share(tensors, hidden, sequences.max_positions, caches)
        branch = RankBranch(part, share)
        adapters = None
        if tensors.lora_scales:
            adapters = AdapterSlots(share.sites, 1, tensors.max_lora_rank, share.like)
            adapters.load(0, share.weights.adapter())
        outputs = hidden.detach().clone(memory_format=torch.contiguous_format)
        steps = _steps(sequences, tuple(Paging.of(cache, degree=1) for cache in caches), adapters is not None)
        by_step: list[Tensor] = []  # the tokens that sparse attention has read
        for index, ((packed, shape), rows) in enumerate(zip(steps, outputs.split(_STEP_ROWS), strict=True)):
            shared = [] if chosen is None else [chosen.split(_STEP_ROWS)[index]]
            batches = Batch.views(packed, shape, sequences.max_positions)
            step = LayerContext(self._kernels, batches, pools, RowShare(Alone(), *rows.shape), None, adapters, shared)
            self._add_branch(branch, rows, step)
            by_step += step.chosen
        if by_step:
            return outputs, torch.cat(by_step) if chosen is None else chosen
        if not isinstance(part.body, Experts):
            return outputs, None
        return outputs, pools[0].view(-1, part.body.routing.top_k)[sequences.slots(caches[0].span)].long()

    def merge(self, part: HyperConnection, tensors: Tensors, hidden: Tensor) -> Tensor:
        connection = self._share(tensors, hidden).connection(part)
        assert connection
        merged, _ = self._kernels.read_streams(hidden.contiguous(), connection, None, torch.float32)
        return merged

    def norm(self, part: Norm, tensors: Tensors, hidden: Tensor) -> Tensor:
        return self._normed(hidden.contiguous(), self._share(tensors, hidden).gains(part)).float()

    def head(self, part: Linear, tensors: Tensors, inputs: Tensor, logits: Tensor) -> None:
        share = self._share(tensors, inputs)
        weight = share.weight(share.weights.matrix(part))
        for rows, out in zip(inputs.split(_STEP_ROWS), logits.split(_STEP_ROWS), strict=True):
            self._kernels.matmul(rows.to(self._dtype).contiguous(), weight, out)
            if self.logit_cap:
                self._kernels.cap_logits(out, self.logit_cap)

    def _pool(self, cache: Cache, like: Tensor) -> Tensor:
        dtype = getattr(torch, dtype_name(cache, self._config))
        return like.new_zeros(cache.num_blocks, *rank_block_shape(cache, degree=1), dtype=dtype)

    def _add_branch(self, branch: RankBranch, rows: Tensor, step: LayerContext) -> None:
        kernels = self._kernels
        if branch.streams:
            inputs, gates = kernels.read_streams(rows, branch.streams, branch.before, self._dtype)
            kernels.write_streams(rows, branch.forward(inputs, rows, step), gates)
        else:
            parts = branch.forward(self._normed(rows, branch.before), rows, step)
            kernels.add_and_norm(rows, parts, None, self._dtype)

    def _normed(self, hidden: Tensor, norm: Gains | None) -> Tensor:
        """A worker norms a stream in the kernel that adds to it. A later stage starts in this same way, from zeros."""
        return normed(self._kernels, hidden, norm, self._dtype)

    def _share(
        self, tensors: Tensors, rows: Tensor, max_positions: int = 0, caches: tuple[Cache, ...] = ()
    ) -> "_Share":
        like = rows.new_empty(0, dtype=self._dtype)
        return _Share(self._weights.with_tensors(tensors), Shard(), like, max_positions, caches, has_fp8_inputs=False)


@lru_cache(4)
def _steps(sequences: Sequences, pagings: tuple[Paging, ...], has_adapter: bool) -> list[tuple[Tensor, BatchShape]]:
    """Most branches of a model take the same steps, so those are packed and uploaded once."""
    steps = sequences.steps([each.block_size for each in pagings], _STEP_ROWS, has_adapter)
    packed = [pack(chunks, list(pagings), None, adapters=[ADAPTER] * has_adapter) for chunks in steps]
    return [(upload(values, sequences.positions.device), shape) for values, shape in packed]


class _DeviceMatrix(Matrix):
    """Its values and its bias are tensors on the device, which take the same indexing as arrays."""

    @staticmethod
    def concatenate(arrays: list[Any]) -> Any:
        return torch.cat(arrays) if isinstance(arrays[0], Tensor) else np.concatenate(arrays)

    def widened(self) -> Matrix:
        values: Any = self.values
        return replace(self, values=values.float())


class _DeviceWeights(TrainerWeights):
    def matrix(self, linear: Linear, rows: slice = _ALL, columns: slice = _ALL) -> Matrix:
        first, stop, _ = rows.indices(linear.features)
        rows = slice(linear.first + first, linear.first + stop)
        values: Any = self.tensors[f"{linear.module}.weight"].detach()[rows, columns]
        bias: Any = self.tensors[f"{linear.module}.bias"].detach()[rows].float() if linear.bias else None
        number = self._adaptable.get(linear.module)
        origins = None if number is None else origins_of(number, rows.start, len(values))
        return _DeviceMatrix(values, bias=bias, origins=origins)


class _Share(Share):
    weights: TrainerWeights

    def place(self, array: np.ndarray | Tensor) -> Tensor:
        return array.contiguous() if isinstance(array, Tensor) else super().place(array)

    def angles(self, rope: Rope) -> Tensor:
        return angles_on(self.like.device, rope, self._max_positions)
