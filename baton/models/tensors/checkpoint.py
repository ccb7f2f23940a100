"""The tensors in safetensors files, as views that read only the bytes that are used."""

import json
import mmap
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from baton.errors import StartupError
from baton.models.formats.dtypes import FLOAT8, FLOATS, numpy_dtype

_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": FLOAT8,
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
}
_COMPARED_ROWS = 4096  # at a time, to keep the copies small


class Entry(NamedTuple):
    file: str
    dtype: str  # as NumPy calls it, or else as the file does
    shape: tuple[int, ...]
    start: int
    stop: int

    def view(self) -> np.ndarray:
        """Its pages count as this process's memory only for as long as the view lives."""
        skipped = self.start % mmap.ALLOCATIONGRANULARITY
        with open(self.file, "rb") as file:
            first = self.start - skipped
            memory = mmap.mmap(file.fileno(), self.stop - first, offset=first, access=mmap.ACCESS_READ)
        return np.frombuffer(memory, numpy_dtype(self.dtype), offset=skipped).reshape(self.shape)

    def is_zero(self) -> bool:
        """Tell whether every byte is zero, which needs no knowledge of the type."""
        return not np.fromfile(self.file, np.uint8, self.stop - self.start, offset=self.start).any()

    def read(self) -> np.ndarray:
        """A copy, for a file that someone else may be writing: a view of one that shrinks would end this process."""
        return (
            np.fromfile(self.file, np.uint8, self.stop - self.start, offset=self.start)
            .view(numpy_dtype(self.dtype))
            .reshape(self.shape)
        )


def read_entries(files: Iterable[str]) -> dict[str, Entry]:
    """A later file's tensor replaces an earlier one's, and comes later.

    The library checks each file. It cannot hand FP8 to NumPy, so the offsets are read here.
    """
    entries: dict[str, Entry] = {}
    for file in files:
        try:
            with safe_open(file, "numpy") as tensors, open(file, "rb") as raw:
                header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
                for name in tensors.keys():  # noqa: SIM118
                    dtype = header[name]["dtype"]
                    start, stop = (raw.tell() + offset for offset in header[name]["data_offsets"])
                    entries.pop(name, None)
                    entries[name] = Entry(file, _DTYPES.get(dtype, dtype), tuple(header[name]["shape"]), start, stop)
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read {file}: {error}") from error
    return entries


def all_finite(tensor: np.ndarray) -> bool:
    """By its bits, which takes no memory and is quick for the types that NumPy lacks too."""
    if tensor.dtype.name not in FLOATS or not tensor.size:
        return bool(np.isfinite(tensor).all())
    signed, unsigned = (np.dtype(f"{kind}{tensor.itemsize}") for kind in "iu")
    high, low = np.array([np.inf, -np.inf], tensor.dtype).view(unsigned)
    return bool(tensor.view(signed).max() < high and tensor.view(unsigned).max() < low)


def holds_same_values(first: np.ndarray, second: np.ndarray, dtype: np.dtype) -> bool:
    """Tell whether two tensors are equal, once both are converted to `dtype`."""
    if first.shape != second.shape:
        return False
    first, second = np.atleast_1d(first, second)
    parts = (slice(row, row + _COMPARED_ROWS) for row in range(0, len(first), _COMPARED_ROWS))
    return all(np.array_equal(first[rows].astype(dtype), second[rows].astype(dtype)) for rows in parts)
