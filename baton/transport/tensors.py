"""Tensors on the wire: a msgpack header and raw bytes, in bounded frames."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import numpy as np
import xxhash

from baton.errors import TransferError
from baton.v1.admin_pb2 import WeightFrame
from baton.v1.inference_pb2 import TensorFrame

FRAME_BYTES = 2**20
ROW_MAJOR = "row-major"


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _describe(array: np.ndarray, layout: str) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape), "layout": layout}


def to_frames(array: np.ndarray, layout: str = ROW_MAJOR) -> Iterator[tuple[bytes, bytes]]:
    """Each frame's header and data."""
    data = _bytes_of(np.ascontiguousarray(array))
    header = msgpack.packb(_describe(array, layout) | {"checksum": xxhash.xxh3_64_intdigest(data)})
    for start in range(0, len(data), FRAME_BYTES):
        yield b"" if start else header, bytes(data[start : start + FRAME_BYTES])


def weight_frames(name: str, array: np.ndarray) -> Iterator[WeightFrame]:
    return (WeightFrame(name=name, frame=TensorFrame(header=header, data=data)) for header, data in to_frames(array))


def new_floats(max_bytes: int) -> Callable[[list[int]], np.ndarray]:
    """A target for `TensorReader`: a new float32 array of the announced shape."""

    def allocate(shape: list[int]) -> np.ndarray:
        if not 0 < 4 * math.prod(shape) <= max_bytes:
            raise TransferError(f"a tensor's shape is out of bounds: {shape}")
        return np.empty(shape, np.float32)

    return allocate


class TensorReader:
    """Writes a series of tensors into the arrays that `target(shape)` provides, and checks each."""

    def __init__(self, target: Callable[[list[int]], np.ndarray], layout: str = ROW_MAJOR) -> None:
        self._target = target
        self._layout = layout
        self._array: np.ndarray | None = None
        self._filled = 0
        self._checksum = 0

    def add(self, frame: TensorFrame) -> np.ndarray | None:
        """Returns the tensor that this frame completes, if any."""
        if frame.header:
            self._begin(frame.header)
        array = self._array
        data = frame.data
        if array is None or self._filled + len(data) > array.nbytes:
            raise TransferError("a frame's bytes belong to no tensor")
        memory = _bytes_of(array)
        memory[self._filled : self._filled + len(data)] = data
        self._filled += len(data)
        if self._filled < array.nbytes:
            return None
        self._array = None
        if xxhash.xxh3_64_intdigest(memory) != self._checksum:
            raise TransferError("a tensor's checksum does not match")
        return array

    def close(self) -> None:
        if self._array is not None:
            raise TransferError("a tensor is missing its last frame")

    def _begin(self, packed: bytes) -> None:
        self.close()
        try:
            header = msgpack.unpackb(packed)
            shape = header["shape"]
            if not (isinstance(shape, list) and len(shape) <= 8 and all(type(n) is int and n > 0 for n in shape)):
                raise ValueError("its shape is no short list of sizes")
            self._checksum = header.pop("checksum")
            array = self._target(shape)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise TransferError(f"a tensor's header is malformed: {error!r}") from error
        if header != (expected := _describe(array, self._layout)):
            raise TransferError(f"expected a tensor {expected}, and got {header}")
        self._array = array
        self._filled = 0
