"""Packed weights on disk. The workers of a machine map one copy, and a second start packs nothing.

A file has the arrays of all records, then an index of them in msgpack, then the index's length and a checksum of all.
Its name covers everything that decides its bytes, so it is never out of date: a changed model or Baton has another.
"""

import errno
import os
import re
import shutil
import struct
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from baton.engine.cpu.kernels.base.jit import FEATURES
from baton.engine.cpu.memory import map_file, round_up
from baton.models.formats.dtypes import numpy_dtype
from baton.storage.cache import cache_folder, drop_old_files, replacing, source_digest

FORMAT_VERSION = 1
_ALIGNMENT = 4096
_WRITE_BYTES = 2**21  # the page cache takes huge pages for writes of that size
_TRAILER = struct.Struct("<QQ")
_MODELS_KEPT = 4
_SPARED_BYTES = 2**29  # of the disk, for other programs
_CODE = source_digest("engine/cpu", "models")  # now, since an upgrade may replace the files under this process


class Record(NamedTuple):
    arrays: list[np.ndarray]
    notes: dict[str, Any]


def path_of(folder: str | None, num_ranks: int, *what: object) -> Path:
    """Name the file of one of a worker's `num_ranks`, by default in the cache folder.

    `what` says which weights are packed, and with which options.
    """
    name = xxhash.xxh3_128_hexdigest(repr((what, sorted(FEATURES), _CODE)).encode())
    return (Path(folder) if folder else cache_folder("weights")) / f"{name}-1of{num_ranks}.v{FORMAT_VERSION}"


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


def write(path: Path, records: list[Record]) -> None:
    _make_room(path)
    num_bytes = sum(array.nbytes for record in records for array in record.arrays)
    if shutil.disk_usage(path.parent).free < num_bytes + _SPARED_BYTES:
        raise OSError(errno.ENOSPC, f"they need {num_bytes / 1e9:.1f} GB, which would fill the disk")
    checksum = xxhash.xxh3_64()
    with replacing(path) as file:
        pending = bytearray()

        def append(data: memoryview) -> None:
            checksum.update(data)
            for at in range(0, len(data), _WRITE_BYTES):
                pending.extend(data[at : at + _WRITE_BYTES])
                if len(pending) >= _WRITE_BYTES:
                    file.write(pending[:_WRITE_BYTES])
                    del pending[:_WRITE_BYTES]

        index = []
        for arrays, notes in records:
            index.append(([(array.dtype.name, array.shape) for array in arrays], notes))
            for array in arrays:
                append(array.reshape(-1).view(np.uint8).data)
                append(memoryview(bytes(-array.nbytes % _ALIGNMENT)))
        append(packed := memoryview(msgpack.packb(index)))
        file.write(pending + _TRAILER.pack(len(packed), checksum.intdigest()))


def read(path: Path) -> list[Record] | None:
    """None if the file is missing or damaged. Checking it also brings every page in before the first step."""
    try:
        memory = map_file(path)
        num_bytes, checksum = _TRAILER.unpack(memory[-_TRAILER.size :].data)
    except (OSError, ValueError, struct.error):
        return None
    body = memory[: -_TRAILER.size]
    if xxhash.xxh3_64_intdigest(body.data) != checksum or not 0 < num_bytes <= len(body):
        return None
    with suppress(OSError):
        os.utime(path)
    records = []
    for specs, notes in msgpack.unpackb(body[-num_bytes:].data):
        arrays = []
        for dtype, shape in specs:
            arrays.append(np.ndarray(shape, numpy_dtype(dtype), body))
            body = body[round_up(arrays[-1].nbytes, _ALIGNMENT) :]
        records.append(Record(arrays, notes))
    return records
