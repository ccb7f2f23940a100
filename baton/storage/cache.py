"""The folder for what Baton can make again: compiled kernels, packed weights and the like."""

import hashlib
import os
import pickle
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

T = TypeVar("T")

_FORMAT_VERSION = 1
_MOST_REMEMBERED = 64
_ABANDONED_S = 3600


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton" / name


def source_digest(*folders: str) -> str:
    """Of some of Baton's own code, for the name of what that code makes."""
    paths = sorted(path for folder in folders for path in (Path(__file__).parents[1] / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def drop_old_files(folder: Path, pattern: str, num_kept: int) -> None:
    """Also what a killed writer has left. A process that has one open keeps it."""
    with suppress(FileNotFoundError):  # another process is doing the same
        newest_first = sorted(folder.glob(pattern), key=os.path.getmtime, reverse=True)
        abandoned = [path for path in folder.glob("*.part") if path.stat().st_mtime < time.time() - _ABANDONED_S]
        for path in newest_first[num_kept:] + abandoned:
            path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that only this user can read, and that takes its name once it is whole. A crash may still damage it."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".part", path.stem, path.parent)
    try:
        with open(descriptor, "w+b") as file:
            yield file
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def remembered(folder: str, inputs: object, make: Callable[[], T]) -> T:
    """What `make` gave for inputs of this `repr`, in this or an earlier process. It is pickled, as kernels are."""
    path = cache_folder(folder) / f"{hashlib.sha256(repr(inputs).encode()).hexdigest():.32}.v{_FORMAT_VERSION}"
    with suppress(OSError, zlib.error):  # zlib also checks it
        found: T = pickle.loads(zlib.decompress(path.read_bytes()))
        with suppress(OSError):  # the cache may be read-only
            path.touch()  # the files that were used longest ago are dropped first
        return found
    made = make()
    with suppress(OSError):
        drop_old_files(path.parent, "*.v*", _MOST_REMEMBERED)
        with replacing(path) as file:
            file.write(zlib.compress(pickle.dumps(made), 1))
    return made
