"""Has image files measured and cut, and remembers the results.

A chat sends all its images again with every turn. So a file's layout, which is all that a prompt needs, is kept for
thousands of files. Pixels are kept only for the latest, since a worker asks for them only if it has to encode a tile.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from baton.images.messages import ImageError, Layout, Measure, Setup, Task, Tile
from baton.router.images.process import PreparingProcess, ProcessLost

T = TypeVar("T")
Key = tuple[str, bool, bytes]  # the cache salt, whether the source is a data URL, and the source's SHA-256

MAX_KNOWN_FILES = 8192  # each takes up to about 4 KB
MAX_PIXEL_BYTES = 256 * 2**20

# An image past one of these sizes takes seconds. It goes to a second process, so that ordinary ones never wait for it.
_LARGE_PIXELS = 64_000_000
_LARGE_BYTES = 32 * 2**20
_ORDINARY_TIMEOUT_S = 30
_LARGE_TIMEOUT_S = 120


@dataclass(frozen=True, eq=False)
class ImageFile:
    """An image's file, or the data URL that holds the file."""

    source: bytes = field(repr=False)
    is_data_url: bool
    key: Key
    may_be_kept: bool

    @classmethod
    def of(cls, source: str | bytes, salt: str | None) -> "ImageFile":
        """Hash a source. Without a salt, it is looked up like one whose salt is empty, but nothing of it is kept."""
        is_data_url = isinstance(source, str)
        data = source.encode(errors="replace") if isinstance(source, str) else source
        key = salt or "", is_data_url, hashlib.sha256(data).digest()
        return cls(data, is_data_url, key, may_be_kept=salt is not None)


class _Recent(Generic[T]):
    """Keeps the values that were used last, up to a total size. The very last one stays even if it is larger."""

    def __init__(self, capacity: int, size_of: Callable[[T], int] = lambda _: 1) -> None:
        self.capacity = capacity
        self.size = 0
        self._size_of = size_of
        self._values: OrderedDict[Key, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, file: ImageFile) -> T | None:
        with self._lock:
            if file.key in self._values:
                self._values.move_to_end(file.key)
            return self._values.get(file.key)

    def put(self, file: ImageFile, value: T) -> None:
        with self._lock:
            if not file.may_be_kept or file.key in self._values:
                return
            self._values[file.key] = value
            self.size += self._size_of(value)
            while self.size > self.capacity and len(self._values) > 1:
                self.size -= self._size_of(self._values.popitem(last=False)[1])


class TileStore:
    """Owns a router's preparing processes and its cache of their results. Its methods raise `ImageError`s.

    Each method looks in the cache twice: on the event loop, and again when its turn has come. So a file that several
    requests send at once is still prepared only once.
    """

    def __init__(self, setup: Setup) -> None:
        self.ordinary = PreparingProcess(setup, _ORDINARY_TIMEOUT_S)
        self.large = PreparingProcess(setup, _LARGE_TIMEOUT_S)  # it starts with its first image
        self._measures = _Recent[Measure](MAX_KNOWN_FILES)
        self._layouts = _Recent[Layout](MAX_KNOWN_FILES)
        self._refusals = _Recent[str](MAX_KNOWN_FILES)
        self.cuts = _Recent[tuple[Layout, bytes]](MAX_PIXEL_BYTES, lambda cut: len(cut[1]))
        self.num_tasks = 0  # that the processes were given
        self.ordinary.start()

    async def measure(self, file: ImageFile) -> Measure:
        self._check_not_refused(file)
        process = self._process_for(file, num_pixels=0)
        return self._measures.get(file) or await process.in_turn(self._measure, process, file)

    async def layout(self, file: ImageFile, measure: Measure) -> Layout:
        return self._layouts.get(file) or (await self.cut(file, measure))[0]

    async def cut(self, file: ImageFile, measure: Measure) -> tuple[Layout, bytes]:
        """Return a file's layout, and its tiles' pixels one after the other."""
        process = self._process_for(file, measure.num_pixels)
        return self.cuts.get(file) or await process.in_turn(self._cut, process, file)

    async def close(self) -> None:
        await self.ordinary.close()
        await self.large.close()

    def _process_for(self, file: ImageFile, num_pixels: int) -> PreparingProcess:
        return self.large if num_pixels > _LARGE_PIXELS or len(file.source) > _LARGE_BYTES else self.ordinary

    def _measure(self, process: PreparingProcess, file: ImageFile) -> Measure:
        if known := self._measures.get(file):
            return known
        result, _ = self._ask(process, Task("measure", file.is_data_url), file)
        measure = Measure(*result)
        self._measures.put(file, measure)
        return measure

    def _cut(self, process: PreparingProcess, file: ImageFile) -> tuple[Layout, bytes]:
        if known := self.cuts.get(file):
            return known
        (tiles, crops_in_a_row), pixels = self._ask(process, Task("cut", file.is_data_url), file)
        layout = Layout(tuple(Tile(*each) for each in tiles), crops_in_a_row)
        self._layouts.put(file, layout)
        self.cuts.put(file, (layout, pixels))
        return layout, pixels

    def _ask(self, process: PreparingProcess, task: Task, file: ImageFile) -> tuple[Any, bytes]:
        self._check_not_refused(file)
        self.num_tasks += 1
        try:
            return process.ask(task, file.source)
        except ImageError as error:
            if not isinstance(error, ProcessLost):
                self._refusals.put(file, str(error))
            raise

    def _check_not_refused(self, file: ImageFile) -> None:
        if reason := self._refusals.get(file):
            raise ImageError(reason)
