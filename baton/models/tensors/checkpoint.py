"""The tensors in safetensors files, as views that read only the bytes that are used."""

import json
import mmap
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from baton.errors import StartupError
from baton.models.formats.dtypes import FLOAT8, FLOATS, POWER_OF_TWO, numpy_dtype

_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": FLOAT8,
    "F8_E8M0": POWER_OF_TWO,
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
}
_STORED_AS = {name: stored for stored, name in _DTYPES.items()}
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


def views_of(entries: Iterable[Entry]) -> Iterator[np.ndarray]:
    """Yield each entry's `view`. Neighbours in one file share a mapping, which is quicker for many small tensors."""
    for name, of_file in groupby(entries, lambda entry: entry.file):
        with open(name, "rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for entry in of_file:
            yield np.ndarray(entry.shape, numpy_dtype(entry.dtype), np.frombuffer(memory, np.uint8), entry.start)


def file_pieces(tensors: Mapping[str, np.ndarray]) -> list[memoryview]:
    """Return the bytes of a safetensors file, as views of the tensors where they are contiguous.

    The library can write only a new file, or else a copy of all bytes. So it writes only files with an unusual dtype.
    """
    if not all(_stored_as(each.dtype) for each in tensors.values()):
        return [memoryview(save({name: np.ascontiguousarray(each) for name, each in tensors.items()}))]
    header = {}
    pieces = []
    start = 0
    for name, tensor in sorted(tensors.items(), key=lambda named: -named[1].itemsize):  # so that each is aligned
        stop = start + tensor.nbytes
        header[name] = {"dtype": _stored_as(tensor.dtype), "shape": tensor.shape, "data_offsets": (start, stop)}
        pieces.append(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
        start = stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *pieces]


@cache
def _stored_as(dtype: np.dtype) -> str | None:
    return _STORED_AS.get(dtype.name) if dtype.isnative else None


def all_finite(tensor: np.ndarray) -> bool:
    """By its bits, which takes no memory and is quick for the types that NumPy lacks too."""
    if (infinities := _infinities(tensor.dtype)) is None or not tensor.size:
        return bool(np.isfinite(tensor).all())
    return all(tensor.view(bits.dtype).max() < bits for bits in infinities)


@cache
def _infinities(dtype: np.dtype) -> tuple[np.integer, np.integer] | None:
    """Return the bits of infinity as a signed number, and those of minus infinity as an unsigned one."""
    if dtype.name not in FLOATS:
        return None
    both = np.array([np.inf, -np.inf], dtype)
    return both.view(f"i{dtype.itemsize}")[0], both.view(f"u{dtype.itemsize}")[1]


def holds_same_values(first: np.ndarray, second: np.ndarray, dtype: np.dtype) -> bool:
    """Tell whether two tensors are equal, once both are converted to `dtype`."""
    if first.shape != second.shape:
        return False
    first, second = np.atleast_1d(first, second)
    parts = (slice(row, row + _COMPARED_ROWS) for row in range(0, len(first), _COMPARED_ROWS))
    return all(np.array_equal(first[rows].astype(dtype), second[rows].astype(dtype)) for rows in parts)
