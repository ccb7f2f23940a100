"""The tensors in which each published format keeps a matrix [features, depth], and how to read a part of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from baton.errors import StartupError
from baton.models.formats.dtypes import FLOAT4, FLOAT8, FLOATS, numpy_dtype
from baton.models.formats.matrix import Matrix

Shape = tuple[int, int]
Tensors = Mapping[str, np.ndarray]  # a module's, by the end of their names; views that read only what is used

_PER_WORD = 8  # codes in an int32
_WORDS = ("int32",)
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the features in a word, from its lowest bits up
_TILE = 128  # rows that are handled at a time, so that the temporary arrays stay in the processor's cache


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS
    optional: bool = False
    run_length: int = 0  # if it has one, its values must count the runs of that length
    is_kv_scale: bool = False  # then it is positive, and may have one value in place of all
    # Of random weights:
    mean: float = 0.0
    spread: float = 1.0

    @classmethod
    def near_one(cls, *shape: int) -> "TensorSpec":
        return cls(shape, mean=1.0, spread=0.1)

    def check_order(self, tensor: np.ndarray) -> None:
        if self.run_length and (tensor != np.arange(len(tensor)) // self.run_length).any():
            raise StartupError("has its groups out of order (desc_act), which is not supported")

    def check_values(self, tensor: np.ndarray) -> None:
        self.check_order(tensor)
        if self.is_kv_scale and not (np.isfinite(tensor).all() and (tensor > 0).all()):
            raise StartupError("is a scale for an FP8 cache, but is no positive number")

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.is_kv_scale:  # compressed-tensors stores [heads, 1, 1]
            return math.prod(shape[1:]) == 1 and shape[:1] in ((), (1,), self.shape)
        return shape == self.shape or (shape == () and self.shape == (1,))


@dataclass(frozen=True)
class Encoding:
    """Floats as they are, and the base of the quantized formats."""

    stackable: ClassVar[tuple[str, ...]] = ("weight",)  # the tensors that may come for all experts at once
    has_four_bits: ClassVar[bool] = False

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        """By the end of their names. The first holds the weights, and the second the scales."""
        return {"weight": TensorSpec(shape, spread=2 * shape[1] ** -0.5)}

    def read(self, tensors: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        return Matrix(tensors["weight"][rows, columns])

    def held_bytes(self, shape: Shape, float_bytes: float, num_slices: int = 1) -> float:
        """Of what `read` gives for equal slices of the columns, if a plain weight takes `float_bytes`."""
        return math.prod(shape) * float_bytes


@dataclass(frozen=True)
class Float8(Encoding):
    """FP8 e4m3, with a scale for each block. A block's side of 0 is the whole of that side."""

    stackable: ClassVar[tuple[str, ...]] = ()

    block: Shape
    scale_name: str

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        num_blocks = [_count(size, side) for size, side in zip(shape, self.block, strict=True)]
        return {
            "weight": super().tensors(shape)["weight"]._replace(dtypes=(FLOAT8,)),
            self.scale_name: TensorSpec.near_one(*(num_blocks if any(self.block) else [1])),
        }

    def read(self, tensors: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        height, width = (side or size for size, side in zip(shape, self.block, strict=True))
        scales = np.atleast_2d(tensors[self.scale_name])[np.arange(shape[0])[rows] // height]
        matrix = Matrix(tensors["weight"][rows], scales.astype(np.float32), group_size=width).columns(columns)
        if (matrix.values.view(np.uint8) & 0x7F == 0x7F).any():  # the kernels would take it for 480
            raise StartupError("has weights that are not numbers")
        return matrix

    def held_bytes(self, shape: Shape, float_bytes: float, num_slices: int = 1) -> float:
        return math.prod(shape) + 4 * _num_scales(shape, self.block[1], num_slices)


@dataclass(frozen=True)
class _FourBits(Encoding):
    """Codes from 0 to 15, eight in an int32. A `group_size` of 0 is the whole depth."""

    stackable: ClassVar[tuple[str, ...]] = ()
    has_four_bits: ClassVar[bool] = True

    group_size: int

    def read(self, tensors: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        scales, zeros = self._groups(tensors, shape, rows)
        unread = np.broadcast_to(np.uint8(0), (len(scales), shape[1]))
        part = Matrix(unread, scales, zeros, self.group_size or shape[1]).columns(columns)
        return Matrix(self._codes(tensors, rows, columns), part.scales, part.zeros, part.group_size)

    def held_bytes(self, shape: Shape, float_bytes: float, num_slices: int = 1) -> float:
        has_zeros = any("zero" in name for name in self.tensors(shape))
        return math.prod(shape) / 2 + (2 + has_zeros) * _num_scales(shape, self.group_size, num_slices)

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        raise NotImplementedError

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """The scales and the zeros, each [rows, groups]."""
        raise NotImplementedError

    @staticmethod
    def _scales(shape: Shape, depth: int) -> TensorSpec:
        return TensorSpec(shape, spread=0.3 * depth**-0.5)


@dataclass(frozen=True)
class CompressedTensors(_FourBits):
    """`pack-quantized`: a word has eight columns of the weights, or eight features of the zeros."""

    symmetric: bool

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        num_groups = _count(depth, self.group_size)
        zeros = {"weight_zero_point": TensorSpec((_count(features, _PER_WORD), num_groups), _WORDS)}
        return {
            "weight_packed": TensorSpec((features, _count(depth, _PER_WORD)), _WORDS),
            "weight_scale": self._scales((features, num_groups), depth),
            "weight_shape": TensorSpec((2,), ("int64", "int32"), optional=True),
        } | ({} if self.symmetric else zeros)

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        return _unpack(tensors["weight_packed"][rows], columns)

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        zeros = None if self.symmetric else _unpack(tensors["weight_zero_point"].T, rows).T
        return tensors["weight_scale"][rows], zeros


@dataclass(frozen=True)
class Awq(_FourBits):
    """The GEMM layout: transposed, and a word has eight features, the even ones first."""

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        num_groups = _count(depth, self.group_size)
        return {
            "qweight": TensorSpec((depth, _count(features, _PER_WORD)), _WORDS),
            "scales": self._scales((num_groups, features), depth),
            "qzeros": TensorSpec((num_groups, _count(features, _PER_WORD)), _WORDS),
        }

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        return _unpack_features(_transposed(tensors["qweight"][columns, _words_of(rows)]), rows)

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        return tensors["scales"].T[rows], _unpack_features(tensors["qzeros"][:, _words_of(rows)].T, rows)


@dataclass(frozen=True)
class Gptq(_FourBits):
    """Transposed: a word has eight columns of the weights, or eight features of the zeros."""

    zero_offset: int  # the first version stores each zero less one

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        num_groups = _count(depth, self.group_size)
        return {
            "qweight": TensorSpec((_count(depth, _PER_WORD), features), _WORDS),
            "scales": self._scales((num_groups, features), depth),
            "qzeros": TensorSpec((num_groups, _count(features, _PER_WORD)), _WORDS),
            "g_idx": TensorSpec((depth,), ("int32", "int64"), optional=True, run_length=self.group_size or depth),
        }

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        words = _transposed(tensors["qweight"][_words_of(columns), rows])
        return _unpack_words(words)[:, _within_words(columns)]

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        return tensors["scales"].T[rows], (_unpack(tensors["qzeros"], rows).T + self.zero_offset) & 0xF


@dataclass(frozen=True)
class Mxfp4(_FourBits):
    """Floats of four bits (e2m1), two in a byte. Each 32 of them share a power of two."""

    stackable = ("blocks", "scales")

    group_size: int = 32

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        groups = features, _count(depth, self.group_size)
        return {
            "blocks": TensorSpec((*groups, self.group_size // 2), ("uint8",), mean=128, spread=40),
            "scales": TensorSpec(groups, ("uint8",), mean=127 - math.log2(depth) / 2, spread=0.3),
        }

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        blocks = tensors["blocks"][rows]
        return _unpack(blocks.reshape(len(blocks), -1).view(np.int32), columns).view(numpy_dtype(FLOAT4))

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        exponents = tensors["scales"][rows].astype(np.uint16)
        return (exponents << 7).view(numpy_dtype("bfloat16")), None


def _count(size: int, each: int) -> int:
    return -(-size // each) if each else 1


def _num_scales(shape: Shape, group_size: int, num_slices: int) -> int:
    """Every feature gets its own. A slice that starts inside a group makes the groups smaller."""
    features, depth = shape
    starts = (depth * index // num_slices for index in range(num_slices))
    return features * (_count(depth, math.gcd(group_size, *starts)) if group_size else num_slices)


def _words_of(codes: slice) -> slice:
    """Return the words that hold these codes. Codes 10 up to 20 lie in words 1 up to 3."""
    return slice(codes.start // _PER_WORD, _count(codes.stop, _PER_WORD))


def _within_words(codes: slice) -> slice:
    """Return the places of these codes among those of `_words_of` them. Codes 10 up to 20 are at 2 up to 12."""
    first = codes.start % _PER_WORD
    return slice(first, first + codes.stop - codes.start)


def _transposed(words: np.ndarray) -> np.ndarray:
    """Copy a matrix into its transpose, a tile at a time. NumPy's own copy would miss the cache with every word."""
    result = np.empty(words.shape[::-1], words.dtype)
    for row in range(0, words.shape[0], _TILE):
        for column in range(0, words.shape[1], _TILE):
            tile = words[row : row + _TILE, column : column + _TILE].copy()
            result[column : column + _TILE, row : row + _TILE] = tile.T
    return result


def _unpack(words: np.ndarray, chosen: slice) -> np.ndarray:
    """Return the `chosen` codes of each row of words."""
    return _unpack_words(words[:, _words_of(chosen)])[:, _within_words(chosen)]


def _unpack_words(words: np.ndarray) -> np.ndarray:
    """Turn each word into eight bytes of one code each. A word's first code is in its lowest bits."""
    pairs = np.empty((len(words), words.shape[1] * _PER_WORD // 2), "<u2")
    for row in range(0, len(words), _TILE):
        part = pairs[row : row + _TILE]
        part[:] = np.ascontiguousarray(words[row : row + _TILE]).view(np.uint8)
        part |= part << 4
        part &= 0x0F0F
    return pairs.view(np.uint8)


def _unpack_features(words: np.ndarray, chosen: slice) -> np.ndarray:
    """Turn each row of AWQ's words into eight rows of codes. The words are `_words_of` the `chosen` features."""
    codes = np.empty((len(words), _PER_WORD, words.shape[1]), np.uint8)
    step = _TILE // _PER_WORD
    for row in range(0, len(words), step):
        for place, feature in enumerate(_AWQ_ORDER):
            codes[row : row + step, feature] = words[row : row + step] >> 4 * place  # which keeps the lowest byte
        codes[row : row + step] &= 0xF
    return codes.reshape(-1, words.shape[1])[_within_words(chosen)]
