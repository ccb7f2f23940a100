"""Memory for the CPU kernels, and the zeros that pad every dimension, so that no kernel has a remainder loop."""

import mmap
from contextlib import suppress
from typing import IO, Any

import numpy as np

_ARENA_BYTES = 2**28
_ALIGNMENT = 4096


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(array: np.ndarray, *shape: int) -> np.ndarray:
    if array.shape == shape:
        return array
    result = np.zeros(shape, array.dtype)
    result[tuple(slice(size) for size in array.shape)] = array
    return result


def allocate(shape: tuple[int, ...], dtype: Any, file: int = -1) -> np.ndarray:
    """Zeros that start on a page boundary and take no memory until they are touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = _mapped(file, size, mmap.MAP_PRIVATE if file < 0 else mmap.MAP_SHARED)
    return np.frombuffer(memory, dtype).reshape(shape)


def map_file(file: IO[bytes]) -> np.ndarray:
    """Return its bytes, in pages that all readers share. A write would never reach the file, or another process.

    The mapping keeps the file open, and so keeps any lock on it.
    """
    return np.frombuffer(_mapped(file.fileno(), 0, mmap.MAP_PRIVATE), np.uint8)


def _mapped(file: int, size: int, flags: int) -> mmap.mmap:
    memory = mmap.mmap(file, size, flags=flags)
    with suppress(AttributeError, OSError):  # only some Linux systems have huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Arena:
    """Lays matrices one after another, so that small ones get huge pages too."""

    def __init__(self) -> None:
        self._block = np.zeros(0, np.uint8)
        self._free = self._block  # the end of the block, which nothing has taken yet

    def take(self, num_bytes: int) -> np.ndarray:
        if num_bytes > len(self._free):
            self._block = allocate((max(num_bytes, _ARENA_BYTES),), np.uint8)
            self._free = self._block
        taken = self._free[:num_bytes]
        self._free = self._free[round_up(num_bytes, _ALIGNMENT) :]
        return taken

    def rewind(self) -> None:
        """Hand out the latest block again, with the bytes that it has. Nothing that was taken may still be read."""
        self._free = self._block
