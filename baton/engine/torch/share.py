"""One rank's share of a model's tensors, on its way to the device."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from baton.engine.torch.kernels.interface import Connection, Gains, Slices, Weight
from baton.errors import StartupError
from baton.models.adapters import Site
from baton.models.architecture import Attention, HyperConnection, LatentAttention, Linear, Mixer, Norm
from baton.models.caches import Cache
from baton.models.formats.dtypes import FLOAT4, FLOAT8
from baton.models.formats.matrix import Matrix, MixedMatrix, parts_of_each
from baton.models.rope import Rope
from baton.models.tensors.sharding import Shard
from baton.models.tensors.slices import addends_of, even_edges, num_slices
from baton.models.tensors.weights import Weights

_PACKED_ROWS = 64  # at a time, so that the temporary arrays stay in the processor's cache
_MIXED_DEPTH = 32  # the least that a tile takes
_FP8_GROUP = 128  # as in DeepSeek V3's training
_LEAST_FP8_GROUP = 32  # the terms that one instruction of the tensor cores takes


class Share:
    """Floats of a matrix take the device and dtype of `like`. Quantized ones stay so, and vectors are float32."""

    def __init__(
        self,
        weights: Weights,
        shard: Shard,
        like: Tensor,
        max_positions: int,
        caches: tuple[Cache, ...],
        has_fp8_inputs: bool,
    ) -> None:
        self._has_fp8_inputs = has_fp8_inputs
        self.caches = caches
        self.weights = weights
        self.shard = shard
        self.like = like
        self._max_positions = max_positions
        self._angles: dict[Rope, Tensor] = {}
        self.sites: list[Site] = []
        self.num_slices = num_slices(weights.model.architecture, shard.degree)  # of each sum, in all ranks

    @property
    def num_addends(self) -> int | None:
        """Return how many addends of each sum this rank sends, or None if it is alone."""
        rank, degree = self.shard.rank, self.shard.degree
        return len(addends_of(range(self.num_slices + 1), rank, degree)) if degree > 1 else None

    def own_edges(self, edges: list[int]) -> list[int]:
        """Return the edges of this rank's slices, given those of all slices."""
        own = self.shard.of(self.num_slices)
        return edges[own.start : own.stop + 1]

    def slices(self, edges: list[int], origin: int = 0) -> Slices:
        """Return this rank's slices, with edges that count from `origin`."""
        # A program that adds several slices notices an edge only at the end of a tile, so it would miss an empty slice.
        # If there is one, a multiple of 1 gives each slice programs of its own.
        common = math.gcd(*edges) if len(set(edges)) == len(edges) else 1
        own = np.array(self.own_edges(edges), np.int32) - np.int32(origin)
        return Slices(self.place(own), multiple=common & -common, has_first=self.shard.rank == 0)

    def sliced(self, linear: Linear, edges: list[int]) -> Weight:
        """Return this rank's columns of a branch's last matrix."""
        first, *_, stop = self.own_edges(edges)
        matrix = self.weights.matrix(linear, columns=slice(first, stop))
        first_row = self.weights.matrix(linear, slice(1))  # it has the whole depth, so every rank decides alike
        if matrix.scales is not None and matrix.group_ids is None and first_row.group_size < linear.depth:
            matrix = _regrouped(matrix, math.gcd(matrix.group_size, *edges[:-1]))
        slices = self.slices(edges, origin=first)
        return self.weight(matrix)._replace(slices=slices, input_group=self._input_group(first_row, slices.multiple))

    def out_of(self, part: Mixer) -> Weight:
        """Return this rank's columns of a mixer's last matrix, whose slices are whole heads."""
        return self.sliced(part.out, even_edges(part.num_heads, self.num_slices, part.out.depth // part.num_heads))

    def on_host(self, weights: Weights) -> "Share":
        """For an update's parts on their way to this one's."""
        other = Share(weights, self.shard, self.like.cpu(), self._max_positions, self.caches, self._has_fp8_inputs)
        other._angles = self._angles
        return other

    def place(self, array: np.ndarray) -> Tensor:
        """In the dtype that it has."""
        copy = np.array(array, order="C")  # torch takes no view of a file that is only read
        return torch.from_numpy(copy.view(np.uint8)).view(getattr(torch, array.dtype.name)).to(self.like.device)

    def gains(self, norm: Norm | None) -> Gains | None:
        return Gains(self.place(self.weights.gains(norm)), float(norm.eps)) if norm else None

    def connection(self, part: HyperConnection | None) -> Connection | None:
        if part is None:
            return None
        vectors = part.projection, part.scales, part.biases
        return Connection(part, *(self.place(self.weights.vector(vector)) for vector in vectors))

    def kv_scales(self, part: Attention | LatentAttention) -> Tensor | None:
        """Return the scales of this rank's KV heads, if the cache has any."""
        scales = self.weights.kv_scales(part.kv_scales)
        if scales is None:
            return None
        if isinstance(part, LatentAttention):  # a latent is a key and a value at once
            return self.place(scales[:, [0, 0]])
        return self.place(scales[self.shard.of(part.num_kv_heads)])

    def angles(self, rope: Rope) -> Tensor:
        if rope not in self._angles:
            self._angles[rope] = self.place(rope.table(self._max_positions, len(rope.frequencies)))
        return self._angles[rope]

    def weight(self, matrix: Matrix) -> Weight:
        if isinstance(matrix, MixedMatrix):
            return self._mixed(matrix, [self.weight(part) for part in matrix.parts])
        if matrix.origins is None:
            return self._weight(matrix)
        self.sites.append(Site(matrix.origins, matrix.first_column + np.arange(matrix.values.shape[1])))
        return self._weight(matrix)._replace(site=len(self.sites) - 1)

    def _mixed(self, matrix: MixedMatrix, parts: list[Weight]) -> Weight:
        places = np.where(matrix.places < 0, sum(part.num_features for part in parts), matrix.places)
        zeros = self.like.new_zeros(len(places), _MIXED_DEPTH)
        return Weight(zeros, parts=tuple(parts), places=self.place(places))

    def _weight(self, matrix: Matrix) -> Weight:
        bias = None if matrix.bias is None else self.place(matrix.bias)
        if matrix.scales is None:
            return Weight(self.place(matrix.values).to(self.like.dtype), bias=bias)
        values = matrix.values
        is_float4 = values.dtype.name == FLOAT4
        if matrix.has_codes or is_float4:
            values = _two_in_a_byte(values.view(np.uint8))
        zeros = None if matrix.zeros is None else self.place(matrix.zeros.T)
        weight = Weight(self.place(values), self.place(matrix.scales.T), zeros, matrix.group_size, bias, is_float4)
        return weight._replace(
            input_group=self._input_group(matrix),
            feature_scales=None if matrix.feature_scales is None else self.place(matrix.feature_scales),
            group_ids=None if matrix.group_ids is None else self.place(matrix.group_ids),
        )

    def _input_group(self, matrix: Matrix, edge_multiple: int = _FP8_GROUP) -> int:
        """Return how many columns of FP8 inputs share a scale, or 0 if the matrix takes none.

        Such a group crosses neither a group of the weights nor the edge of a slice.
        """
        if not self._has_fp8_inputs or matrix.values.dtype.name != FLOAT8:
            return 0
        has_groups = matrix.group_size < matrix.values.shape[1]
        size = math.gcd(_FP8_GROUP, edge_multiple, matrix.group_size if has_groups else 0)
        return size if size >= _LEAST_FP8_GROUP else 0

    def stack(self, matrices: Iterable[Matrix], count: int) -> Weight:
        """The experts' matrices, one at a time."""
        forms = set()
        others = iter(matrices)
        first = next(others)
        if isinstance(first, MixedMatrix):
            experts = [first, *others]
            return self._mixed(first, [self.stack(parts_of_each(experts, at), count) for at in range(len(first.parts))])
        for index, matrix in enumerate(chain([first], others)):
            weight = self.weight(matrix)
            forms.add(tuple(each.dtype if isinstance(each, Tensor) else each for each in weight))
            if len(forms) > 1:
                raise StartupError("the experts of one layer are stored in different types")
            tensors = {name: each for name, each in weight._asdict().items() if isinstance(each, Tensor)}
            if not index:
                stacked = {name: each.new_empty(count, *each.shape) for name, each in tensors.items()}
            for name, each in tensors.items():
                stacked[name][index] = each
        return weight._replace(**stacked)  # type: ignore[arg-type]


def _regrouped(matrix: Matrix, size: int) -> Matrix:
    """Return the same weights in smaller groups.

    A rank whose columns start inside a group needs those. All ranks take them, so that they widen in the same way.
    """
    assert matrix.scales is not None
    groups = np.arange(0, matrix.values.shape[1], size) // matrix.group_size
    zeros = None if matrix.zeros is None else matrix.zeros[:, groups]
    return replace(matrix, scales=matrix.scales[:, groups], zeros=zeros, group_size=size)


def _two_in_a_byte(codes: np.ndarray) -> np.ndarray:
    """Pack codes [features, depth] of four bits, with the first of each pair in the low bits."""
    if codes.shape[1] % 2:
        codes = np.pad(codes, ((0, 0), (0, 1)))
    pairs = np.ascontiguousarray(codes).view("<u2")
    packed = np.empty(pairs.shape, np.uint8)
    for row in range(0, len(pairs), _PACKED_ROWS):
        part = pairs[row : row + _PACKED_ROWS]
        packed[row : row + _PACKED_ROWS] = part | part >> 4  # which keeps the lower byte
    return packed


def copy_into(held: object, new: object) -> None:
    """Give one part's tensors the values of another that was built in the same way."""
    for target, source in zip(_tensors_in(held), _tensors_in(new), strict=True):
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise StartupError(f"an update has a tensor of {source.dtype} where the model has {target.dtype}")
        if target is not source:
            target.copy_(source)


def _tensors_in(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple):
        for each in part:
            yield from _tensors_in(each)
    elif type(part).__module__.startswith(__package__):
        yield from _tensors_in(tuple(vars(part).values()))
