"""Generation logits stay on the device, and move to the host a chunk at a time."""

from collections import Counter
from weakref import WeakSet

import numpy as np

from baton.engine.runner import Rows, Runner
from baton.errors import BatonError

MAX_DEVICE_ROWS = 1024  # in all of an engine's buffers; a GPU's pool leaves room for them


class LogitsBuffer:
    """Holds up to `chunk_size` steps of `width` rows each. Off the device, each step is copied as it comes."""

    def __init__(self, runner: Runner, counters: Counter[str], *, chunk_size: int, width: int, on_device: bool) -> None:
        self._runner = runner
        self._counters = counters
        self._chunk_size = chunk_size
        self._width = width
        self.num_device_rows = chunk_size * width * on_device
        self._rows = runner.new_rows(self.num_device_rows) if on_device else None
        self._on_host: list[np.ndarray] = []
        self.num_pending = 0

    @property
    def full(self) -> bool:
        return self.num_pending == self._chunk_size

    def add(self, rows: Rows) -> None:
        if self.full or len(rows) > self._width:
            raise BatonError("generation logits overflowed their buffer")
        if self._rows is None:
            self._on_host.append(np.pad(self._copy(rows), [(0, self._width - len(rows)), (0, 0)]))
        else:
            start = self.num_pending * self._width
            self._rows[start : start + len(rows)] = rows
        self.num_pending += 1

    def flush(self) -> np.ndarray:
        """The pending steps, as [steps, width, vocabulary]."""
        num_steps = self.num_pending
        self.num_pending = 0
        if self._rows is not None:
            return self._copy(self._rows[: num_steps * self._width]).reshape(num_steps, self._width, -1)
        steps = np.stack(self._on_host)
        self._on_host = []
        return steps

    def _copy(self, rows: Rows) -> np.ndarray:
        self._counters["logits_copies"] += 1
        return self._runner.to_host(rows)


class LogitsBuffers:
    """Hands out an engine's room for logits. A buffer's share comes back once nothing refers to it."""

    def __init__(self, runner: Runner, counters: Counter[str]) -> None:
        self._runner = runner
        self._counters = counters
        self._open: WeakSet[LogitsBuffer] = WeakSet()

    def new(self, chunk_size: int, width: int) -> LogitsBuffer:
        fits = sum(each.num_device_rows for each in self._open) + chunk_size * width <= MAX_DEVICE_ROWS
        buffer = LogitsBuffer(self._runner, self._counters, chunk_size=chunk_size, width=width, on_device=fits)
        if fits:
            self._open.add(buffer)
        return buffer
