"""The embeddings of the tiles that a worker has lately used."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np


class EmbeddingCache:
    """Holds at most `max_bytes`, and evicts the least recently used first. Only the event loop changes it.

    `on_change` hears the name of each tile that comes or goes, and whether it is cached now.
    """

    def __init__(self, max_bytes: int, on_change: Callable[[dict[bytes, bool]], object]) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._on_change = on_change
        self._by_name: OrderedDict[bytes, np.ndarray] = OrderedDict()

    def get(self, name: bytes) -> np.ndarray | None:
        if name in self._by_name:
            self._by_name.move_to_end(name)
        return self._by_name.get(name)

    def put(self, name: bytes, embeddings: np.ndarray) -> None:
        """Add a tile, unless it is cached. One that is larger than the whole cache evicts nothing."""
        if name in self._by_name or embeddings.nbytes > self._max_bytes:
            return
        self._shrink_to(self._max_bytes - embeddings.nbytes)
        self._by_name[name] = embeddings
        self.num_bytes += embeddings.nbytes
        self._on_change({name: True})

    def clear(self) -> None:
        self._shrink_to(0)

    def _shrink_to(self, num_bytes: int) -> None:
        while self.num_bytes > num_bytes:
            name, evicted = self._by_name.popitem(last=False)
            self.num_bytes -= evicted.nbytes
            self._on_change({name: False})
