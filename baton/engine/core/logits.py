"""Generation logits stay on the device, and move to the host a chunk at a time."""

from collections import Counter

import numpy as np

from baton.engine.runner import Rows, Runner
from baton.errors import BatonError


class LogitsBuffer:
    """Holds up to `chunk_size` steps of `width` rows each."""

    def __init__(self, runner: Runner, chunk_size: int, width: int, counters: Counter[str]) -> None:
        self._runner = runner
        self._chunk_size = chunk_size
        self._width = width
        self._counters = counters
        self._rows = runner.new_rows(chunk_size * width)
        self.num_pending = 0

    @property
    def full(self) -> bool:
        return self.num_pending == self._chunk_size

    def add(self, rows: Rows) -> None:
        if self.full or len(rows) > self._width:
            raise BatonError("generation logits overflowed their buffer")
        start = self.num_pending * self._width
        self._rows[start : start + len(rows)] = rows
        self.num_pending += 1

    def flush(self) -> np.ndarray:
        """The pending steps, as [steps, width, vocabulary], in one copy."""
        num_steps = self.num_pending
        self.num_pending = 0
        self._counters["logits_copies"] += 1
        return self._runner.to_host(self._rows[: num_steps * self._width]).reshape(num_steps, self._width, -1)
