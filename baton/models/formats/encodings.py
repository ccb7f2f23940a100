"""The tensors in which each published format keeps a matrix [features, depth], and how to read a part of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from baton.errors import StartupError
from baton.models.formats.dtypes import FLOAT4, FLOAT8, FLOATS, POWER_OF_TWO, numpy_dtype
from baton.models.formats.matrix import Matrix
from baton.models.formats.words import (
    PER_WORD,
    transposed,
    unpack,
    unpack_bytes,
    unpack_features,
    unpack_words,
    within_words,
    words_of,
)

Shape = tuple[int, int]
Tensors = Mapping[str, np.ndarray]  # a module's, by the end of their names; views that read only what is used

_WORDS = ("int32",)
_NAN_EXPONENT = 255  # in a scale that is a power of two


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS
    optional: bool = False
    run_length: int = 0  # if it has one, its values must count the runs of that length
    is_shuffled: bool = False  # then those values may come in any order
    is_kv_scale: bool = False  # then it is positive, and may have one value in place of all
    num_ids: int = 0  # if it has so many, each of its values is one of them
    forbidden: int | None = None  # a scale of this value would give weights that are not numbers
    # Of random weights:
    mean: float = 0.0
    spread: float = 1.0

    @classmethod
    def near_one(cls, *shape: int) -> "TensorSpec":
        return cls(shape, mean=1.0, spread=0.1)

    def check_order(self, tensor: np.ndarray) -> None:
        if not self.run_length:
            return
        in_order = np.arange(len(tensor)) // self.run_length
        if (np.sort(tensor) != in_order).any():
            raise StartupError(f"does not put {self.run_length} columns into each group")
        if not self.is_shuffled and (tensor != in_order).any():
            raise StartupError("has its groups out of order, but the config does not set desc_act")

    def check_values(self, tensor: np.ndarray) -> None:
        self.check_order(tensor)
        if self.forbidden is not None and (tensor == self.forbidden).any():
            raise StartupError(f"has a scale of {self.forbidden}, which gives weights that are not numbers")
        if self.num_ids and not 0 <= tensor.min() <= tensor.max() < self.num_ids:
            raise StartupError(f"has ids outside of 0 to {self.num_ids - 1}")
        if self.is_kv_scale and not (np.isfinite(tensor).all() and (tensor > 0).all()):
            raise StartupError("is a scale for an FP8 cache, but is no positive number")

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.is_kv_scale:  # compressed-tensors stores [heads, 1, 1]
            return math.prod(shape[1:]) == 1 and shape[:1] in ((), (1,), self.shape)
        return shape == self.shape or (shape == () and self.shape == (1,))


_STORED_SHAPE = TensorSpec((2,), ("int64", "int32"), optional=True)  # compressed-tensors' note beside packed weights


@dataclass(frozen=True)
class Encoding:
    """Floats as they are, and the base of the quantized formats."""

    title: ClassVar[str] = "floats"  # what users call it
    stackable: ClassVar[tuple[str, ...]] = ("weight",)  # the tensors that may come for all experts at once
    takes_int8: ClassVar[bool] = False  # a CPU can multiply it by inputs that are rounded to int8

    def check_shape(self, shape: Shape) -> None:
        """Refuse a matrix that the format cannot hold."""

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

    title: ClassVar[str] = "FP8"
    stackable: ClassVar[tuple[str, ...]] = ()

    block: Shape
    scale_name: str

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        num_blocks = [_count(size, side) for size, side in zip(shape, self.block, strict=True)]
        scales = TensorSpec.near_one(*(num_blocks if any(self.block) else [1]))
        return {
            "weight": super().tensors(shape)["weight"]._replace(dtypes=(FLOAT8,)),
            self.scale_name: scales._replace(dtypes=(*FLOATS, POWER_OF_TWO)),
        }

    def read(self, tensors: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        height, width = (side or size for size, side in zip(shape, self.block, strict=True))
        scales = np.atleast_2d(tensors[self.scale_name])[np.arange(shape[0])[rows] // height]
        if scales.dtype.name == POWER_OF_TWO:
            _check_exponents(scales)
        matrix = Matrix(tensors["weight"][rows], scales.astype(np.float32), group_size=width).columns(columns)
        _check_numbers(matrix.values, "weights")
        return matrix

    def held_bytes(self, shape: Shape, float_bytes: float, num_slices: int = 1) -> float:
        return math.prod(shape) + 4 * _num_scales(shape, self.block[1], num_slices)


@dataclass(frozen=True)
class Int8(Encoding):
    """Signed bytes, with a scale for each block of the shape that `Float8` describes."""

    title: ClassVar[str] = "int8"
    stackable: ClassVar[tuple[str, ...]] = ()
    takes_int8: ClassVar[bool] = True

    block: Shape
    is_packed: bool  # four columns lie in an int32, and each counts from 128

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        num_blocks = tuple(_count(size, side) for size, side in zip(shape, self.block, strict=True))
        scales = TensorSpec(num_blocks if any(self.block) else (1,), spread=0.03 * depth**-0.5)
        if not self.is_packed:
            return {"weight": TensorSpec(shape, ("int8",), spread=25), "weight_scale": scales}
        words = TensorSpec((features, _count(depth, 4)), _WORDS)
        return {"weight_packed": words, "weight_scale": scales, "weight_shape": _STORED_SHAPE}

    def read(self, tensors: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        height, width = (side or size for size, side in zip(shape, self.block, strict=True))
        scales = np.atleast_2d(tensors["weight_scale"])[np.arange(shape[0])[rows] // height]
        if not self.is_packed:
            return Matrix(tensors["weight"][rows], scales, group_size=width).columns(columns)
        unsigned = tensors["weight_packed"][rows].view(np.uint8)[:, : shape[1]]
        part = Matrix(unsigned, scales, group_size=width).columns(columns)
        return replace(part, values=(part.values ^ 0x80).view(np.int8))

    def held_bytes(self, shape: Shape, float_bytes: float, num_slices: int = 1) -> float:
        return math.prod(shape) + 2 * _num_scales(shape, self.block[1], num_slices)


@dataclass(frozen=True)
class _FourBits(Encoding):
    """Codes from 0 to 15, eight in an int32. A `group_size` of 0 is the whole depth."""

    title: ClassVar[str] = "int4"
    stackable: ClassVar[tuple[str, ...]] = ()
    takes_int8: ClassVar[bool] = True
    scale_bytes: ClassVar[int] = 2
    group_ids_name: ClassVar[str] = ""  # of the tensor that has each column's group

    group_size: int
    is_shuffled: bool = field(default=False, kw_only=True)  # a group's columns lie anywhere, as with GPTQ's `desc_act`

    def read(self, tensors: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        scales, zeros = self._groups(tensors, shape, rows)
        unread = np.broadcast_to(np.uint8(0), (len(scales), shape[1]))
        group_ids = tensors[self.group_ids_name].astype(np.int32) if self.is_shuffled else None
        part = Matrix(unread, scales, zeros, self.group_size or shape[1], group_ids=group_ids).columns(columns)
        return replace(part, values=self._codes(tensors, rows, columns))

    def held_bytes(self, shape: Shape, float_bytes: float, num_slices: int = 1) -> float:
        has_zeros = any("zero" in name for name in self.tensors(shape))
        if self.is_shuffled:  # every slice has columns of all groups
            num_scales = num_slices * _num_scales(shape, self.group_size, 1)
            return math.prod(shape) / 2 + (self.scale_bytes + has_zeros) * num_scales + 4 * shape[1]
        return math.prod(shape) / 2 + (self.scale_bytes + has_zeros) * _num_scales(shape, self.group_size, num_slices)

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        raise NotImplementedError

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """The scales and the zeros, each [rows, groups]."""
        raise NotImplementedError

    def _group_ids(self, depth: int) -> dict[str, TensorSpec]:
        spec = TensorSpec((depth,), ("int32", "int64"), run_length=self.group_size or depth)
        return {self.group_ids_name: spec._replace(optional=not self.is_shuffled, is_shuffled=self.is_shuffled)}

    @staticmethod
    def _scales(shape: Shape, depth: int) -> TensorSpec:
        return TensorSpec(shape, spread=0.3 * depth**-0.5)


@dataclass(frozen=True)
class CompressedTensors(_FourBits):
    """`pack-quantized`: a word has eight columns of the weights, or eight features of the zeros."""

    group_ids_name = "weight_g_idx"

    symmetric: bool

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        num_groups = _count(depth, self.group_size)
        zeros = {"weight_zero_point": TensorSpec((_count(features, PER_WORD), num_groups), _WORDS)}
        tensors = {
            "weight_packed": TensorSpec((features, _count(depth, PER_WORD)), _WORDS),
            "weight_scale": self._scales((features, num_groups), depth),
            "weight_shape": _STORED_SHAPE,
        }
        return tensors | ({} if self.symmetric else zeros) | (self._group_ids(depth) if self.is_shuffled else {})

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        return unpack(tensors["weight_packed"][rows], columns)

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        zeros = None if self.symmetric else unpack(tensors["weight_zero_point"].T, rows).T
        return tensors["weight_scale"][rows], zeros


@dataclass(frozen=True)
class Awq(_FourBits):
    """The GEMM layout: transposed, and a word has eight features, the even ones first."""

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        num_groups = _count(depth, self.group_size)
        return {
            "qweight": TensorSpec((depth, _count(features, PER_WORD)), _WORDS),
            "scales": self._scales((num_groups, features), depth),
            "qzeros": TensorSpec((num_groups, _count(features, PER_WORD)), _WORDS),
        }

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        return unpack_features(transposed(tensors["qweight"][columns, words_of(rows)]), rows)

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        return tensors["scales"].T[rows], unpack_features(tensors["qzeros"][:, words_of(rows)].T, rows)


@dataclass(frozen=True)
class Gptq(_FourBits):
    """Transposed: a word has eight columns of the weights, or eight features of the zeros."""

    group_ids_name = "g_idx"

    zero_offset: int  # the first version stores each zero less one

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        num_groups = _count(depth, self.group_size)
        return {
            "qweight": TensorSpec((_count(depth, PER_WORD), features), _WORDS),
            "scales": self._scales((num_groups, features), depth),
            "qzeros": TensorSpec((num_groups, _count(features, PER_WORD)), _WORDS),
        } | self._group_ids(depth)

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        words = transposed(tensors["qweight"][words_of(columns), rows])
        return unpack_words(words)[:, within_words(columns)]

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        return tensors["scales"].T[rows], (unpack(tensors["qzeros"], rows).T + self.zero_offset) & 0xF


@dataclass(frozen=True)
class Mxfp4(_FourBits):
    """Floats of four bits (e2m1), two in a byte. Each 32 of them share a power of two."""

    title: ClassVar[str] = "MXFP4"
    stackable = ("blocks", "scales")
    scale_bytes = 1

    group_size: int = 32

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        groups = features, _count(depth, self.group_size)
        return {
            "blocks": TensorSpec((*groups, self.group_size // 2), ("uint8",), mean=128, spread=40),
            "scales": _exponents(groups, depth, ("uint8",)),
        }

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        blocks = tensors["blocks"][rows]
        return unpack_bytes(blocks.reshape(len(blocks), -1), columns).view(numpy_dtype(FLOAT4))

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        scales = tensors["scales"][rows]
        _check_exponents(scales)
        return scales, None


@dataclass(frozen=True)
class _Float4Rows(_FourBits):
    """Floats of four bits (e2m1), whose rows are bytes with two columns each. Every group is whole."""

    scale_bytes = 1

    weight_name: str

    def check_shape(self, shape: Shape) -> None:
        if shape[1] % self.group_size:
            raise StartupError(f"has {shape[1]} columns, which do not fill groups of {self.group_size}")

    def _codes(self, tensors: Tensors, rows: slice, columns: slice) -> np.ndarray:
        return unpack_bytes(tensors[self.weight_name][rows], columns).view(numpy_dtype(FLOAT4))

    def _pairs(self, shape: Shape) -> dict[str, TensorSpec]:
        return {self.weight_name: TensorSpec((shape[0], shape[1] // 2), ("uint8", "int8"), mean=128, spread=40)}


@dataclass(frozen=True)
class Mxfp4Rows(_Float4Rows):
    """MXFP4 as DeepSeek V4 and compressed-tensors store it."""

    title: ClassVar[str] = "MXFP4"

    scale_name: str

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        groups = features, depth // self.group_size
        return self._pairs(shape) | {self.scale_name: _exponents(groups, depth, ("uint8", POWER_OF_TWO))}

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        scales = tensors[self.scale_name][rows].view(np.uint8)
        _check_exponents(scales)
        return scales, None


@dataclass(frozen=True)
class Nvfp4(_Float4Rows):
    """Each 16 values share a scale in FP8, and the tensor has one more scale in float32."""

    title: ClassVar[str] = "NVFP4"

    tensor_scale_name: str
    divides: bool = False  # compressed-tensors stores the inverse of the tensor's scale

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        features, depth = shape
        typical = depth**0.5 if self.divides else depth**-0.5
        forbidden = 0 if self.divides else None
        return self._pairs(shape) | {
            "weight_scale": TensorSpec.near_one(features, depth // self.group_size)._replace(dtypes=(FLOAT8,)),
            self.tensor_scale_name: TensorSpec((1,), mean=typical, spread=typical / 10, forbidden=forbidden),
        }

    def read(self, tensors: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        matrix = super().read(tensors, shape, rows, columns)
        stored = tensors[self.tensor_scale_name].astype(np.float32).reshape(())
        with np.errstate(divide="ignore"):
            scale = 1 / stored if self.divides else stored
        if not np.isfinite(scale):
            raise StartupError(f"has a {self.tensor_scale_name} of {stored}")
        return replace(matrix, feature_scales=np.full(len(matrix.values), scale, np.float32))

    def held_bytes(self, shape: Shape, float_bytes: float, num_slices: int = 1) -> float:
        return super().held_bytes(shape, float_bytes, num_slices) + 4 * shape[0] * num_slices

    def _groups(self, tensors: Tensors, shape: Shape, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        scales = tensors["weight_scale"][rows]
        _check_numbers(scales, "scales")
        return scales, None


def _check_numbers(float8s: np.ndarray, what: str) -> None:
    if (float8s.view(np.uint8) & 0x7F == 0x7F).any():  # the kernels would take it for 480
        raise StartupError(f"has {what} that are not numbers")


def _exponents(shape: Shape, depth: int, dtypes: tuple[str, ...]) -> TensorSpec:
    return TensorSpec(shape, dtypes, forbidden=_NAN_EXPONENT, mean=127 - math.log2(depth) / 2, spread=0.3)


def _check_exponents(scales: np.ndarray) -> None:
    if scales.view(np.uint8).max(initial=0) == _NAN_EXPONENT:  # the kernels would take it for infinity
        raise StartupError("has scales that are not numbers")


def _count(size: int, each: int) -> int:
    return -(-size // each) if each else 1


def _num_scales(shape: Shape, group_size: int, num_slices: int) -> int:
    """Every feature gets its own. A slice that starts inside a group makes the groups smaller."""
    features, depth = shape
    starts = (depth * index // num_slices for index in range(num_slices))
    return features * (_count(depth, math.gcd(group_size, *starts)) if group_size else num_slices)
