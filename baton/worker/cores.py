"""How the workers of one machine lend each other their cores.

A worker's image encoder runs beside its engine, so it has a flag of its own. The encoders' flags follow all engines'.
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MAX_WORKERS_PER_NODE = 64
_NUM_FLAGS = 2 * MAX_WORKERS_PER_NODE
_MOST_HELD_STEPS = 3  # so that the first reply of a large burst still starts soon


@dataclass(frozen=True)
class BusyFlag:
    """A worker's place in the file of flags where a machine's workers say whether they are busy."""

    path: str
    index: int

    @classmethod
    def take(cls, path: Path, index: int) -> "BusyFlag":
        """The worker's flags are down now, even if the last process that had them died while it was busy."""
        _flags_in(path)[index::MAX_WORKERS_PER_NODE] = 0
        return cls(str(path), index)


def _flags_in(path: Path) -> np.ndarray:
    """Map a file that has a number for each worker of this machine, and one for each worker's encoder."""
    with path.open("ab") as file:
        file.truncate(_NUM_FLAGS * np.dtype(np.int64).itemsize)
    return np.asarray(np.memmap(path, np.int64, "r+"))


class Cores:
    """With a flag, the busy workers divide `num_cores`. Without one, they are all this worker's."""

    def __init__(self, num_cores: int, busy_flag: BusyFlag | None = None) -> None:
        self.num_cores = num_cores
        self.are_shared = busy_flag is not None
        self.worker = busy_flag.index if busy_flag else 0
        self.busy = _flags_in(Path(busy_flag.path)) if busy_flag else np.zeros(2, np.int64)
        self.set_busy(False)

    def set_busy(self, busy: bool) -> None:
        self.busy[self.worker] = busy

    def of_all_ranks(self, degree: int) -> "Cores":
        """Return the cores of `degree` ranks together, under the same flag."""
        together = copy.copy(self)
        together.num_cores *= degree
        return together

    def share_with_encoder(self, degree: int) -> "Cores":
        """Return the cores of the worker's image encoder. The engine shares with it even if there is no file."""
        self.are_shared = True
        encoder = self.of_all_ranks(degree)
        encoder.worker += len(self.busy) // 2
        encoder.set_busy(False)
        return encoder


class BurstHold:
    """Decides when a context worker keeps finished prompts back, so that it reads the rest of a burst on all cores.

    A handoff wakes a generation worker, and one on this machine takes half of the cores. So to hold the finished
    prompts for one more step delays each by that step, and brings each waiting prompt forward by as much. That pays
    while more are waiting than finished.
    """

    def __init__(self, busy_flag: BusyFlag, is_generation_worker: bool) -> None:
        self._busy = _flags_in(Path(busy_flag.path))
        self._generates = _flags_in(Path(f"{busy_flag.path}-generates"))
        self._generates[busy_flag.index] = is_generation_worker
        self._others = np.arange(_NUM_FLAGS) != busy_flag.index
        self._num_steps = 0  # for which it has held them so far

    def holds(self, num_finished: int, num_waiting: int) -> bool:
        """Tell whether the finished prompts wait for the next step. Call it once before each step."""
        is_held = 0 < num_finished < num_waiting and self._num_steps < _MOST_HELD_STEPS and self._would_lose_cores()
        self._num_steps = self._num_steps + 1 if is_held else 0
        return is_held

    def _would_lose_cores(self) -> bool:
        return bool(self._generates[self._others].any() and not self._busy[self._others].any())
