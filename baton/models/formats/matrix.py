"""A linear layer's numbers on their way from a checkpoint to a runner, still in their stored type."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from baton.errors import StartupError
from baton.models.formats.dtypes import POWER_OF_TWO, numpy_dtype

MIDDLE_CODE = 8  # the zero point of four bits that are symmetric
_BY_FEATURE = ("values", "scales", "zeros", "feature_scales", "bias", "origins")  # the arrays with a row for each


@dataclass(frozen=True)
class Matrix:
    """A weight is (value - zero) * scale, with a zero and a scale for each feature and `group_size` columns."""

    values: np.ndarray  # [features, depth]: floats of 32 down to 4 bits, int8, or codes of four bits in a uint8 each
    scales: np.ndarray | None = None  # [features, groups] of floats; or of uint8, which stand for 2 ** (scale - 127)
    zeros: np.ndarray | None = None  # [features, groups] of uint8; only codes have them, and only if asymmetric
    group_size: int = 0
    bias: np.ndarray | None = None  # [features]
    # Where an adapter can change it: the module and row that each feature came from, and its first column there.
    origins: np.ndarray | None = None
    first_column: int = 0
    feature_scales: np.ndarray | None = None  # [features] of float32: NVFP4's second factor of every scale
    group_ids: np.ndarray | None = None  # [depth] of int32: each column's group, if a group's columns lie apart

    @property
    def has_codes(self) -> bool:
        return bool(self.values.dtype == np.uint8)

    @property
    def form(self) -> tuple[object, ...]:
        """Matrices of one form can share a kernel's call."""
        arrays = self.values, self.scales, self.zeros, self.feature_scales, self.group_ids
        return self.group_size, *(None if array is None else array.dtype for array in arrays)

    @classmethod
    def join(cls, matrices: list["Matrix"]) -> "Matrix":
        """Their features, one after another."""
        orders = {each.group_ids.tobytes() for each in matrices if each.group_ids is not None}
        if len({matrix.form for matrix in matrices}) > 1 or len(orders) > 1:
            if any(matrix.scales is not None for matrix in matrices):
                return MixedMatrix.of(tuple(matrices), np.arange(sum(len(each.values) for each in matrices)))
            matrices = [matrix.widened() for matrix in matrices]
        first = matrices[0]
        return first._each(lambda name: first.concatenate([getattr(each, name) for each in matrices]))

    @staticmethod
    def concatenate(arrays: list[np.ndarray]) -> np.ndarray:
        """A trainer's matrices stay on its GPU, so they have another way to do this."""
        return np.concatenate(arrays)

    def rows(self, features: np.ndarray) -> "Matrix":
        """These features in this order. An index of -1 gives a feature that is all zeros."""
        return self._each(lambda name: take(getattr(self, name), features))

    def columns(self, chosen: slice) -> "Matrix":
        """A slice that starts inside a group makes the groups smaller."""
        values = self.values[:, chosen]
        if self.scales is None:
            return replace(self, values=values)
        if self.group_ids is not None:
            return replace(self, values=values, group_ids=self.group_ids[chosen])
        start, stop, _ = chosen.indices(self.values.shape[1])
        size = stop - start if self.scales.shape[1] == 1 else math.gcd(self.group_size, start)
        groups = np.arange(start, stop, size) // self.group_size
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return Matrix(values, self.scales[:, groups], zeros, size, self.bias, feature_scales=self.feature_scales)

    def widened(self) -> "Matrix":
        """The same weights in float32."""
        weights = self.values.astype(np.float32)
        if self.scales is not None:
            groups = np.arange(weights.shape[1]) // self.group_size if self.group_ids is None else self.group_ids
            if self.has_codes:
                weights -= MIDDLE_CODE if self.zeros is None else self.zeros[:, groups]
            are_exponents = self.scales.dtype == np.uint8
            scales = (self.scales.view(numpy_dtype(POWER_OF_TWO)) if are_exponents else self.scales).astype(np.float32)
            if self.feature_scales is not None:
                scales *= self.feature_scales[:, None]
            weights *= scales[:, groups]
        return Matrix(weights, bias=self.bias, origins=self.origins, first_column=self.first_column)

    def _each(self, make: Callable[[str], np.ndarray]) -> "Matrix":
        """With a new array for each that it has, made from its name."""
        names = [name for name in _BY_FEATURE if getattr(self, name) is not None]
        arrays: dict[str, Any] = {name: make(name) for name in names}
        return replace(self, **arrays)


@dataclass(frozen=True, kw_only=True)
class MixedMatrix(Matrix):
    """Joined matrices that no one kernel can read. Runners multiply by each part, and then gather the products.

    Its own `values` only give its shape. Each part has its own bias and origins.
    """

    parts: tuple[Matrix, ...]
    places: np.ndarray  # [features]: where each is among the features of all parts, or -1 for zeros

    @classmethod
    def of(cls, parts: tuple[Matrix, ...], places: np.ndarray) -> "MixedMatrix":
        unread = np.broadcast_to(np.float32(0), (len(places), parts[0].values.shape[1]))
        return cls(unread, parts=parts, places=places)

    @property
    def form(self) -> tuple[object, ...]:
        return tuple(part.form for part in self.parts)

    def rows(self, features: np.ndarray) -> "MixedMatrix":
        return self.of(self.parts, np.where(features < 0, -1, self.places[features]))

    def widened(self) -> Matrix:
        return Matrix.join([part.widened() for part in self.parts]).rows(self.places)


def parts_of_each(experts: Sequence[Matrix], index: int) -> list[Matrix]:
    """Return the same part of each expert's mixed matrix."""
    parts = [each.parts[index] for each in experts if isinstance(each, MixedMatrix)]
    if len(parts) < len(experts):
        raise StartupError("the experts of one layer are stored in different types")
    return parts


def take(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """A copy of these rows, with zeros where an index is -1."""
    taken: np.ndarray = array[indices]
    taken[indices < 0] = 0
    return taken
