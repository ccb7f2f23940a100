"""Packed weights on disk. The workers of a machine map one copy, and a second start packs nothing.

A file has the arrays of all records, then an index of them in msgpack, then the index's length and a checksum of all.
Its name covers everything that decides its bytes, so it is never out of date: a changed model or Baton has another.

A model's own weights lie in the cache folder. Those of updates lie in a pool (`baton/storage/pool.py`), where each is
written over an earlier one that no process maps any more.
"""

import errno
import os
import re
import shutil
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from fractions import Fraction
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgpack
import numpy as np
import xxhash
from filelock import FileLock

from baton.engine.cpu.kernels.base.jit import FEATURES
from baton.engine.cpu.memory import map_file, round_up
from baton.models.formats.dtypes import numpy_dtype
from baton.storage import pool
from baton.storage.cache import cache_folder, drop_old_files, replacing, source_digest

FORMAT_VERSION = 1
_ALIGNMENT = 4096
_WRITE_BYTES = 2**21  # the page cache takes huge pages for writes of that size
_TRAILER = struct.Struct("<QQ")
_POLL_S = 0.005  # for another worker's lock. The default would add up to 50 ms to an update
_MODELS_KEPT = 4
_SPARED_BYTES = 2**29  # of the disk, for other programs
_CODE = source_digest("engine/cpu", "models")  # now, since an upgrade may replace the files under this process


class Record(NamedTuple):
    arrays: list[np.ndarray]
    notes: dict[str, Any]


class Writer:
    """Writes records as they are packed, so that no process needs memory of its own for them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._checksum = xxhash.xxh3_64()
        self._pending = np.empty(_WRITE_BYTES, np.uint8)
        self._num_bytes = 0
        self._index: list[object] = []

    def append(self, array: np.ndarray) -> None:
        """Add the next piece of a record's first array."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        while len(data):
            start = self._num_bytes % _WRITE_BYTES
            count = min(len(data), _WRITE_BYTES - start)
            self._pending[start : start + count] = data[:count]
            self._num_bytes += count
            data = data[count:]
            if start + count == _WRITE_BYTES:
                self._write(_WRITE_BYTES)

    def end_record(self, record: Record) -> None:
        """Add the rest of a record whose first array has been appended."""
        self._align()
        for array in record.arrays[1:]:
            self.append(array)
            self._align()
        self._index.append(([(array.dtype.name, array.shape) for array in record.arrays], record.notes))

    def finish(self) -> None:
        index = msgpack.packb(self._index)
        self.append(np.frombuffer(index, np.uint8))
        self._write(self._num_bytes % _WRITE_BYTES)
        self._file.write(_TRAILER.pack(len(index), self._checksum.intdigest()))

    def _align(self) -> None:
        self.append(np.zeros(-self._num_bytes % _ALIGNMENT, np.uint8))

    def _write(self, num_bytes: int) -> None:
        self._checksum.update(self._pending[:num_bytes].data)
        self._file.write(self._pending[:num_bytes].data)


class PackedFile:
    """The file of one of a worker's `num_ranks`, in the cache folder or else in the pool `updates_folder`.

    `place` tells the rank from the worker's others. `what` says which weights are packed, and with which options.
    """

    def __init__(self, updates_folder: str | None, num_ranks: int, place: object, *what: object) -> None:
        self._is_in_pool = updates_folder is not None
        folder = Path(updates_folder) if updates_folder else cache_folder("weights")
        self.path = folder / f"{_digest(what, place, sorted(FEATURES), _CODE)}-1of{num_ranks}.v{FORMAT_VERSION}"
        # A lock's file stays, so all updates use the same one.
        self._lock = folder / f"{_digest(place)}.lock" if self._is_in_pool else self.path.with_suffix(".lock")

    def read_or_write(self, num_bytes: int, pack: Callable[[Writer], object]) -> list[Record]:
        """Map the file. If it is missing, one worker packs about `num_bytes` while the others wait.

        If that worker dies, its lock goes with it, and the next one packs.
        """
        if (records := self.read()) is not None:
            return records
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with ExitStack() as until_mapped:
            with FileLock(self._lock).acquire(poll_interval=_POLL_S):
                if (records := self.read()) is not None:
                    return records
                write = partial(self._write, num_bytes, pack)
                if self._is_in_pool:
                    until_mapped.enter_context(pool.rewrite(self.path, num_bytes, write))
                else:
                    _make_room(self.path)
                    with replacing(self.path) as file:
                        write(file)
            if (records := self.read()) is None:
                raise FileNotFoundError(errno.ENOENT, "the file was gone as soon as it was written")
        return records

    def read(self) -> list[Record] | None:
        """Return None if the file is missing or damaged. Checking it also brings every page in before a step."""
        try:
            with pool.open_to_read(self.path) if self._is_in_pool else self.path.open("rb") as file:
                memory = map_file(file)
            num_bytes, checksum = _TRAILER.unpack(memory[-_TRAILER.size :].data)
        except (OSError, ValueError, struct.error):
            return None
        body = memory[: -_TRAILER.size]
        if xxhash.xxh3_64_intdigest(body.data) != checksum or not 0 < num_bytes <= len(body):
            return None
        with suppress(OSError):
            os.utime(self.path)
        return _records_in(body, msgpack.unpackb(body[-num_bytes:].data))

    def _write(self, num_bytes: int, pack: Callable[[Writer], object], file: IO[bytes]) -> None:
        room = shutil.disk_usage(self.path.parent).free + os.fstat(file.fileno()).st_size
        if room < num_bytes + _SPARED_BYTES:
            raise OSError(errno.ENOSPC, f"they need {num_bytes / 1e9:.1f} GB, which would fill the disk")
        writer = Writer(file)
        pack(writer)
        writer.finish()


def _digest(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(values).encode())


def _records_in(body: np.ndarray, index: list[Any]) -> list[Record]:
    records = []
    for specs, notes in index:
        arrays = []
        for dtype, shape in specs:
            arrays.append(np.ndarray(shape, numpy_dtype(dtype), body))
            body = body[round_up(arrays[-1].nbytes, _ALIGNMENT) :]
        records.append(Record(arrays, notes))
    return records


def _share_of(path: Path) -> Fraction:
    """Return how much of a model a file has."""
    found = re.search(r"-1of([1-9]\d*)$", path.stem)
    return Fraction(1, int(found[1]) if found else 1)


def _make_room(path: Path) -> None:
    """Keep as many of the files that were used last as make `_MODELS_KEPT` models with the new one."""
    with suppress(FileNotFoundError):  # another process is doing the same
        newest_first = sorted(path.parent.glob("*.v*"), key=os.path.getmtime, reverse=True)
        totals = accumulate(map(_share_of, newest_first))
        drop_old_files(path.parent, "*.v*", sum(total + _share_of(path) <= _MODELS_KEPT for total in totals))
