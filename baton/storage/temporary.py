"""Temporary folders. Each one's owner holds a lock in it, so that a later process can tell what a killed one left."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "baton-"
_LOCK = "launcher-v1.lock"  # every release uses this name, and so clears the folders of the others


@contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    """Make a folder in `parent` that only this user can read, and clear those there whose owners are dead."""
    _clear_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as folder, Path(folder, "new.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(lock.name, Path(folder, _LOCK))  # only now can another process find it
        with _kept_from_ageing(folder):
            yield Path(folder)


@contextmanager
def _kept_from_ageing(folder: str) -> Iterator[None]:
    """systemd deletes what has lain in /tmp for ten days, except in a folder that is locked."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def _clear_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or is not one of these folders
            if folder.lstat().st_uid == os.getuid():
                with (folder / _LOCK).open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
