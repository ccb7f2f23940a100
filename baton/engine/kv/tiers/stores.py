"""Where a tier keeps its blocks. Every method blocks, and any thread may call it."""

import os
import re
import stat
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash
from filelock import FileLock

from baton.errors import StartupError
from baton.storage.cache import replacing

FORMAT_VERSION = 1
_MAGIC = b"batonkv%d" % FORMAT_VERSION
_HEADER_BYTES = len(_MAGIC) + 16
_BLOCK_FILE = re.compile(r"([0-9a-f]{2}){16,17}")
_OWN_FILE = re.compile(rf"{_BLOCK_FILE.pattern}(\w+\.part)?")
_KEPT_SHARE = 0.9  # an eviction goes down to this share of the limit, since it has to list the whole folder
_LOCK_S = 10

Changed = Callable[[dict[bytes, bool]], None]  # takes names, each with whether the store has it now


class Store(Protocol):
    kind: str

    def announce(self) -> None:
        """Report the blocks that the store has from earlier runs."""

    def has(self, name: bytes) -> bool: ...

    def touch(self, name: bytes) -> None:
        """Mark a block as used. The least recently used block is evicted first."""

    def read(self, name: bytes, target: np.ndarray) -> bool:
        """Copy a block into `target`. Return whether it was there and undamaged."""

    def write(self, blocks: dict[bytes, np.ndarray]) -> int:
        """Store blocks, and return how many were new. The store may keep the arrays themselves."""


def _bytes_of(block: np.ndarray) -> np.ndarray:
    return block.reshape(-1).view(np.uint8)


class HostStore:
    """Keeps blocks in this process's memory."""

    kind = "host"

    def __init__(self, limit_bytes: int, changed: Changed) -> None:
        self._room_bytes = limit_bytes
        self._changed = changed
        self._blocks: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()

    def announce(self) -> None:
        """Report nothing, since this store starts empty."""

    def has(self, name: bytes) -> bool:
        return name in self._blocks

    def touch(self, name: bytes) -> None:
        with self._lock, suppress(KeyError):
            self._blocks.move_to_end(name)

    def read(self, name: bytes, target: np.ndarray) -> bool:
        if (block := self._blocks.get(name)) is not None:
            _bytes_of(target)[:] = block
        return block is not None

    def write(self, blocks: dict[bytes, np.ndarray]) -> int:
        with self._lock:
            new = {name: _bytes_of(block) for name, block in blocks.items() if name not in self._blocks}
            self._blocks |= new
            self._room_bytes -= sum(block.nbytes for block in new.values())
            changes = dict.fromkeys(new, True)
            while self._room_bytes < 0:
                oldest, dropped = self._blocks.popitem(last=False)
                self._room_bytes += dropped.nbytes
                changes[oldest] = False
        self._changed(changes)
        return sum(changes.values())


class DiskStore:
    """Keeps each block in a file, `FOLDER/v1/ARITHMETIC/NAME`. Several workers can share the folder.

    A file has a magic word, a checksum and the block. The checksum covers the block, ARITHMETIC and NAME.

    The workers count the folder's bytes in one file, under a lock, and each eviction counts them afresh. Until then
    the count may be off: it is too high after a crash, and it lacks what others were writing during the last eviction.
    """

    kind = "disk"

    def __init__(self, folder: Path, arithmetic: str, limit_bytes: int, changed: Changed) -> None:
        self._root = private_folder(folder)
        self._folder = self._root / arithmetic
        self._limit_bytes = limit_bytes
        self._changed = changed
        self._known: set[bytes] = set()

    def announce(self) -> None:
        with suppress(FileNotFoundError):
            self._report(
                {bytes.fromhex(each) for each in os.listdir(self._folder) if _BLOCK_FILE.fullmatch(each)}, True
            )

    def has(self, name: bytes) -> bool:
        is_there = os.path.exists(self._path(name))
        self._report({name}, is_there)
        return is_there

    def touch(self, name: bytes) -> None:
        now = time.time_ns()  # the file system's own clock is too coarse to keep a prompt's blocks in order
        with suppress(OSError):
            os.utime(self._path(name), ns=(now, now))

    def read(self, name: bytes, target: np.ndarray) -> bool:
        data = _bytes_of(target).data
        with suppress(OSError), open(self._path(name), "rb") as file:
            header = file.read(_HEADER_BYTES)
            if file.readinto(data) == len(data) and header == self._header(name, data):
                return True
            os.unlink(self._path(name))
        self._report({name}, False)
        return False

    def write(self, blocks: dict[bytes, np.ndarray]) -> int:
        new = {name: _bytes_of(block).data for name, block in blocks.items() if not self.has(name)}
        num_bytes = sum(_HEADER_BYTES + len(data) for data in new.values())
        if not 0 < num_bytes <= self._limit_bytes:
            return 0
        self._make_room(num_bytes)
        written = set()
        try:
            for name, data in new.items():
                with replacing(Path(self._path(name))) as file:
                    file.write(self._header(name, data))
                    file.write(data)
                written.add(name)
        finally:  # the disk may have filled up on the way
            self._report(written, True)
        return len(new)

    def _path(self, name: bytes) -> str:
        return f"{self._folder}/{name.hex()}"

    def _header(self, name: bytes, data: memoryview) -> bytes:
        checksum = xxhash.xxh3_128(self._folder.name.encode() + name)
        checksum.update(data)
        return _MAGIC + checksum.digest()

    def _report(self, names: set[bytes], is_there: bool) -> None:
        """Pass on that blocks are there or gone, unless that is known already."""
        if is_there:
            news = names - self._known
            self._known |= news
        else:
            news = names & self._known
            self._known -= news
        if news:
            self._changed(dict.fromkeys(news, is_there))

    def _make_room(self, num_bytes: int) -> None:
        """Add bytes to the shared count, and evict if it passes the limit. A missing count forces an eviction."""
        private_folder(self._root.parent)  # it may have been deleted, and made again by anyone
        with FileLock(self._root / "lock", _LOCK_S, mode=0o600):
            usage = os.open(self._root / "usage", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                used_bytes = int.from_bytes(os.read(usage, 8)) or self._limit_bytes
                if used_bytes + num_bytes > self._limit_bytes:
                    used_bytes = self._evict(int(_KEPT_SHARE * self._limit_bytes) - num_bytes)
                os.pwrite(usage, (used_bytes + num_bytes).to_bytes(8), 0)
            finally:
                os.close(usage)

    def _evict(self, most_bytes: int) -> int:
        """Delete the least recently used files, of any model, until `most_bytes` hold the rest. Return its size."""
        files = []
        for path in self._root.glob("*/*"):
            with suppress(FileNotFoundError):
                if _OWN_FILE.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    files.append((status.st_mtime_ns, status.st_size, path))
        files.sort(reverse=True)
        used_bytes = sum(size for _, size, _ in files)
        while files and used_bytes > most_bytes:
            _, size, path = files.pop()
            path.unlink(missing_ok=True)
            used_bytes -= size
        own = [path.name for _, _, path in files if path.parent == self._folder]
        left = {bytes.fromhex(name) for name in own if _BLOCK_FILE.fullmatch(name)}
        self._report(self._known - left, False)
        self._report(left, True)
        return used_bytes


def private_folder(folder: Path) -> Path:
    """Make the blocks' folder, and refuse one that is open to others, who could learn prompts or change answers."""
    root = folder / f"v{FORMAT_VERSION}"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        status = root.stat()
    except OSError as error:
        raise StartupError(f"--kv-cache-dir: cannot make {root}: {error.strerror}") from error
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise StartupError(f"--kv-cache-dir: {root} must belong to this user, and be closed to others (chmod 700)")
    return root
