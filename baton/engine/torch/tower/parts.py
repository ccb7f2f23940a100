"""A tower's branches and projectors on the device. Each part holds only its weights, so an update can overwrite them.

The residual stream, the norms and the pooling are float32, as in the decoder. The inputs of the matmuls and of
attention have the compute dtype.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.engine.torch.kernels.interface import Weight
from baton.engine.torch.kernels.tower import Pooling, RowNorm, TowerKernels
from baton.engine.torch.share import Share
from baton.models.architecture import (
    GridRope,
    LayerNorm,
    Norm,
    Projector,
    TowerAttention,
    TowerBranch,
    TowerMlp,
    TowerNorm,
)
from baton.models.formats.matrix import Matrix
from baton.models.images.gpu_memory import BAND_PATCHES
from baton.models.images.patches import matrix_of, rope_order


class TileContext(NamedTuple):
    """What a tower's parts compute one tile with."""

    kernels: TowerKernels
    hidden: Tensor  # [patches, size] of float32: the residual stream
    qkv_room: Tensor  # flat, and in the compute dtype
    angles: dict[tuple[GridRope, int], Tensor]  # by rope and head_dim: [patches, (cos, sin), half]

    @property
    def dtype(self) -> torch.dtype:
        return self.qkv_room.dtype

    def multiply(self, inputs: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        out = inputs.new_empty(len(inputs), weight.num_features, dtype=dtype)
        return self.kernels.tower_matmul(inputs, weight, out)


def bands(num_rows: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, num_rows, size))


def _row_norm(norm: TowerNorm, share: Share, order: np.ndarray | slice = slice(None)) -> RowNorm:
    """Put a norm on the device, with an RMS norm's gains in `order`."""
    weights = share.weights
    eps = float(norm.eps)
    if isinstance(norm, LayerNorm):
        return RowNorm(eps, share.place(weights.vector(norm.gains)), share.place(weights.vector(norm.bias)))
    return RowNorm(eps, share.place(weights.gains(norm)[order]) if isinstance(norm, Norm) else None)


class _Mlp:
    def __init__(self, part: TowerMlp, share: Share) -> None:
        self._gelu = part.gelu
        self._up = share.weight(share.weights.matrix(part.up))
        self._gate = share.weight(share.weights.matrix(part.gate)) if part.gate else None

    def activations(self, inputs: Tensor, tile: TileContext) -> Tensor:
        """Return the inputs of the MLP's last matrix."""
        ups = tile.multiply(inputs, self._up, tile.dtype)
        gates = tile.multiply(inputs, self._gate, tile.dtype) if self._gate else None
        tile.kernels.apply_gelu(ups, self._gelu, gates)
        return ups


class _Attention:
    """The dimensions of its queries and keys are stored in `rope_order`, which changes no score."""

    def __init__(self, part: TowerAttention, share: Share) -> None:
        self._part = part
        order = rope_order(part.rope, part.head_dim) if part.rope else np.arange(part.head_dim)
        features = np.arange(3 * part.query.features).reshape(3, part.num_heads, part.head_dim)
        features[:2] = features[:2, :, order]
        qkv = Matrix.join([share.weights.matrix(each) for each in (part.query, part.key, part.value)])
        self._qkv = share.weight(qkv.rows(features.ravel()))
        norms = part.query_norm, part.key_norm, part.value_norm
        self._norms = tuple(_row_norm(norm, share, order) if norm else None for norm in norms)

    def keep(self, inputs: Tensor, band: slice, tile: TileContext) -> None:
        """Compute the queries, keys and values of a band of patches."""
        part = self._part
        qkv = self._kept(tile)[band]
        if self._qkv.parts:  # the checkpoint stores the three matrices in different formats
            assert self._qkv.places is not None
            products = torch.cat([tile.multiply(inputs, each, tile.dtype) for each in self._qkv.parts], 1)
            torch.index_select(products, 1, self._qkv.places, out=qkv.flatten(1))
        else:
            tile.kernels.tower_matmul(inputs, self._qkv, qkv.flatten(1))
        angles = tile.angles[part.rope, part.head_dim][band] if part.rope else None
        for heads, norm, own_angles in zip(qkv.unbind(1), self._norms, (angles, angles, None), strict=True):
            if norm or own_angles is not None:
                tile.kernels.norm_and_turn(heads, norm, own_angles)

    def attend(self, band: slice, tile: TileContext) -> Tensor:
        """Return the inputs of the last matrix for a band. Every band of the tile must have been kept."""
        queries, keys, values = self._kept(tile).unbind(1)
        return tile.kernels.attend_both_ways(queries[band], keys, values, float(self._part.scale)).flatten(1)

    def _kept(self, tile: TileContext) -> Tensor:
        """Return the tile's room as [patches, (queries, keys, values), heads, head_dim]."""
        size = len(tile.hidden) * self._qkv.num_features
        return tile.qkv_room[:size].view(-1, 3, self._part.num_heads, self._part.head_dim)


class DeviceBranch:
    def __init__(self, branch: TowerBranch, share: Share) -> None:
        body = branch.body
        self._before = _row_norm(branch.before, share)
        self._body = _Mlp(body, share) if isinstance(body, TowerMlp) else _Attention(body, share)
        self._last = share.weight(share.weights.matrix(body.down if isinstance(body, TowerMlp) else body.out))
        self._after = _row_norm(branch.after, share) if branch.after else None

    def forward(self, tile: TileContext) -> None:
        """Add the branch to the tile's residual stream."""
        body = self._body
        all_bands = list(bands(len(tile.hidden), BAND_PATCHES))
        if isinstance(body, _Mlp):
            for band in all_bands:
                self._finish(body.activations(self._inputs(band, tile), tile), band, tile)
            return
        for band in all_bands:
            body.keep(self._inputs(band, tile), band, tile)
        for band in all_bands:
            self._finish(body.attend(band, tile), band, tile)

    def _inputs(self, band: slice, tile: TileContext) -> Tensor:
        return tile.kernels.norm_rows(tile.hidden[band], self._before, tile.dtype)

    def _finish(self, inputs: Tensor, band: slice, tile: TileContext) -> None:
        hidden = tile.hidden[band]
        if self._after:
            outputs = tile.multiply(inputs, self._last, torch.float32)
            hidden += tile.kernels.norm_rows(outputs, self._after, torch.float32)
        else:
            tile.kernels.tower_matmul(inputs, self._last, hidden, addend=hidden)


class DeviceProjector:
    def __init__(self, part: Projector, group_side: int, share: Share) -> None:
        weights = share.weights
        body = part.body
        self._part = part
        self._group_size = group_side**2
        self._patch_norm = _row_norm(part.patch_norm, share) if part.patch_norm else None
        self._pooling = Pooling(self._group_size if part.averages else 1, float(part.scale))
        if part.standardizing:
            bias = share.place(weights.vector(part.standardizing.bias))
            gains = share.place(weights.vector(part.standardizing.gains))
            self._pooling = self._pooling._replace(bias=bias, gains=gains)
        self._group_norm = _row_norm(part.group_norm, share) if part.group_norm else None
        self._mlp = _Mlp(body, share) if isinstance(body, TowerMlp) else None
        self._last = share.weight(matrix_of(body.down if isinstance(body, TowerMlp) else body, weights))

    def project(self, tokens: slice, tile: TileContext) -> Tensor:
        """Return the embeddings of some of the tile's tokens, as [tokens, size] of float32."""
        part = self._part
        kernels = tile.kernels
        rows = tile.hidden[tokens.start * self._group_size : tokens.stop * self._group_size]
        if self._patch_norm:
            rows = kernels.norm_rows(rows, self._patch_norm, torch.float32)
        if not part.averages:
            rows = rows.view(len(rows) // self._group_size, -1)
        if part.averages or part.scale != 1 or part.standardizing:
            rows = kernels.pool_rows(rows, self._pooling)
        inputs = kernels.norm_rows(rows, self._group_norm, tile.dtype) if self._group_norm else rows.to(tile.dtype)
        if self._mlp:
            inputs = self._mlp.activations(inputs, tile)
        return tile.multiply(inputs, self._last, torch.float32)
