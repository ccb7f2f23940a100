"""How the workers of one machine lend each other their cores."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

MAX_WORKERS_PER_NODE = 64


@dataclass(frozen=True)
class BusyFlag:
    """A worker's place in the file of flags where a machine's workers say whether they are busy."""

    path: str
    index: int

    @classmethod
    def take(cls, path: Path, index: int) -> "BusyFlag":
        """The flag is down now, even if the last process that had it died while it was busy."""
        with path.open("ab") as file:
            file.truncate(MAX_WORKERS_PER_NODE * np.dtype(np.int64).itemsize)
        np.memmap(path, np.int64, "r+")[index] = 0
        return cls(str(path), index)


class Cores:
    """With a flag, the busy workers divide `num_cores`. Without one, they are all this worker's."""

    def __init__(self, num_cores: int, busy_flag: BusyFlag | None = None) -> None:
        self.num_cores = num_cores
        self.are_shared = busy_flag is not None
        self.worker = busy_flag.index if busy_flag else 0
        self.busy = np.asarray(np.memmap(busy_flag.path, np.int64, "r+")) if busy_flag else np.zeros(1, np.int64)
        self.set_busy(False)

    def set_busy(self, busy: bool) -> None:
        self.busy[self.worker] = busy
