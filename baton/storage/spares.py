"""The files of an update that is no longer needed, kept so that a later update can be written over them.

Writing into a file's cached pages is several times quicker than into new memory, above all in a virtual machine. A
trainer sends the same shapes each time, so its files have the same sizes.

The readers of these files take no locks. Linux is asked whether a file is still open or mapped, and where it cannot
tell, the file is not used again.
"""

import os
import shutil
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_NAME = "spare-v1"
_LEAST_BYTES = 2**20  # less is written in a moment
_NUM_KEPT = 4  # folders: the weights, an adapter as it was sent and as it was stored, and one more
_EXTRA_BYTES = 2**29  # that the spares may take beyond the largest folder


def retire(folder: Path) -> None:
    """Make a folder's files spares for the folders beside it, or else remove it.

    It takes the place of an earlier folder of its size, and the oldest spares go if there are too many.
    """
    with suppress(OSError):  # as when another thread is doing the same
        if (num_bytes := sum(path.lstat().st_size for path in folder.iterdir())) >= _LEAST_BYTES:
            kept = folder.with_name(_NAME) / str(num_bytes)
            kept.parent.mkdir(exist_ok=True)
            shutil.rmtree(kept, ignore_errors=True)
            os.utime(folder)
            folder.rename(kept)
            _drop_oldest(kept.parent)
    shutil.rmtree(folder, ignore_errors=True)


def _drop_oldest(spare_folder: Path) -> None:
    sizes: list[int] = []
    for folder in sorted(spare_folder.glob("[0-9]*"), key=os.path.getmtime, reverse=True):
        with_it = [*sizes, int(folder.name)]
        if len(with_it) <= _NUM_KEPT and sum(with_it) <= max(with_it) + _EXTRA_BYTES:
            sizes = with_it
        else:
            shutil.rmtree(folder, ignore_errors=True)


class Spares:
    """Writes the files of a new `folder`. Other processes may be taking spares at the same time."""

    def __init__(self, folder: Path) -> None:
        self._spare_folder = folder.with_name(_NAME)
        self._by_size: dict[int, list[Path]] = {}
        with suppress(OSError):
            for path in self._spare_folder.glob("*/*.safetensors"):
                self._by_size.setdefault(path.lstat().st_size, []).append(path)

    def write(self, path: Path, pieces: list[memoryview]) -> None:
        """Write the pieces over a spare of their size, or else into a new file."""
        try:
            _write(path, pieces, is_spare=self._take(path, sum(piece.nbytes for piece in pieces)))
        except OSError:
            if not self._spare_folder.exists():
                raise
            shutil.rmtree(self._spare_folder, ignore_errors=True)  # spares that do not fit may have filled the disk
            _write(path, pieces, is_spare=False)

    def _take(self, path: Path, num_bytes: int) -> bool:
        """Move a spare to `path`, and tell whether it may be overwritten."""
        fitting = self._by_size.get(num_bytes, [])
        while fitting:
            with suppress(OSError):  # another writer was quicker
                fitting.pop().rename(path)
                return _is_unused(path)
        return False


def _write(path: Path, pieces: Iterable[memoryview], is_spare: bool) -> None:
    if not is_spare:
        path.unlink(missing_ok=True)  # whoever still reads that file keeps it
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.writelines(pieces)
        file.truncate()


def _is_unused(path: Path) -> bool:
    """Tell whether a file has no other name, and no process has it open or mapped. Only then does Linux lease it."""
    if sys.platform != "linux":
        return False
    import fcntl  # a client may run where there is none

    try:
        with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # for a broken lease. The default would end this process
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return os.fstat(file.fileno()).st_nlink == 1
    except OSError:
        return False
