"""A folder of files that the processes of a machine map, and that are written again once none of them does.

Writing into a file's cached pages is several times quicker than into new memory, above all in a virtual machine.

A reader holds a shared lock on a file for as long as it maps the file, and a writer needs the exclusive one. So the
kernel keeps the count of readers, and a process that is killed leaves nothing to repair. A new file is made only when
all others are in use, so the folder never has more files than were once in use together.
"""

import fcntl
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

_UNFINISHED = ".part"
_NO_MEMBER = ".lock"  # a file with this suffix lies in the folder, and does not belong to the pool
_ALONE = fcntl.LOCK_EX | fcntl.LOCK_NB


def open_to_read(path: Path) -> IO[bytes]:
    """Open a file that nobody writes until it is closed, and every mapping of it is gone."""
    return _locked(path, "rb", fcntl.LOCK_SH)


def rewrite(path: Path, num_bytes: int, write: Callable[[IO[bytes]], None]) -> IO[bytes]:
    """Write over the unused file whose size is nearest to `num_bytes`, or else into a new one.

    The file then ends where the writing has stopped, and becomes `path`. After a failure it is removed. It is returned
    with a reader's lock, so that no other writer takes it before the caller has mapped it.
    """
    part = path.with_name(uuid.uuid4().hex + _UNFINISHED)
    hidden = part.with_suffix(_NO_MEMBER)
    with ExitStack() as on_failure:
        for each in (part, hidden):
            on_failure.callback(each.unlink, missing_ok=True)
        file = on_failure.enter_context(_take_unused(part, num_bytes) or _create(part))
        write(file)
        file.truncate()
        part.rename(hidden)  # the file may have no lock for a moment, while its lock changes
        fcntl.flock(file, fcntl.LOCK_SH)
        hidden.rename(path)
        on_failure.pop_all()
    return file


def remove_unused(folder: Path) -> None:
    for path in _sizes_in(folder):
        with suppress(OSError), _locked(path, "r+b", _ALONE):
            path.unlink()


def _take_unused(part: Path, num_bytes: int) -> IO[bytes] | None:
    sizes = _sizes_in(part.parent)
    for path in sorted(sizes, key=lambda path: abs(sizes[path] - num_bytes)):
        with suppress(OSError):  # it is in use, or another writer was quicker
            return _locked(path, "r+b", _ALONE, new_name=part)
    return None


def _create(part: Path) -> IO[bytes]:
    """Make a file. Until it is locked, it has a name that other writers pass over."""
    new = part.with_suffix(_NO_MEMBER)
    new.touch(0o600)
    try:
        return _locked(new, "r+b", _ALONE, new_name=part)
    finally:
        new.unlink(missing_ok=True)


def _locked(path: Path, mode: str, lock: int, new_name: Path | None = None) -> IO[bytes]:
    with ExitStack() as on_failure:
        file = on_failure.enter_context(path.open(mode))
        fcntl.flock(file, lock)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # a writer took it before it was locked
            raise FileNotFoundError(f"{path} has been replaced")
        if new_name:
            path.rename(new_name)
        on_failure.pop_all()
    return file


def _sizes_in(folder: Path) -> dict[Path, int]:
    """List the pool's files, with any that a killed writer has left unfinished."""
    sizes = {}
    for path in folder.glob("*"):
        if path.suffix != _NO_MEMBER:
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
    return sizes
