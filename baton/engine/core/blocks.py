"""The pool of KV blocks: who holds each, and which of them can be found by their content."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """Owns the ids of blocks, and none of their bytes. Only the scheduler changes who holds them."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: dict[int, int] = {}
        self._empty: list[int] = []  # the last one freed is used first, while its memory is warm
        self.num_touched = 0  # blocks from this id on have never been used
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and not held; least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def num_in_use(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    @property
    def num_cached(self) -> int:
        return len(self._hashes)

    def num_holders(self, block_id: int) -> int:
        return self._holders.get(block_id, 0)

    def allocate(self) -> int:
        if self._empty:
            block_id = self._empty.pop()
        elif self.num_touched < self.num_blocks:
            block_id = self.num_touched
            self.num_touched += 1
        else:
            block_id, _ = self._evictable.popitem(last=False)
            block_hash = self._hashes.pop(block_id)
            del self._by_hash[block_hash]
            self._changes[block_hash] = False
        self._holders[block_id] = 1
        return block_id

    def hold(self, block_ids: Sequence[int]) -> None:
        for block_id in block_ids:
            self._evictable.pop(block_id, None)
            self._holders[block_id] = self._holders.get(block_id, 0) + 1

    def release(self, block_ids: Sequence[int]) -> None:
        # Backwards, so that a sequence's end is evicted before its start, without which it cannot be found.
        for block_id in reversed(block_ids):
            self._holders[block_id] -= 1
            if not self._holders[block_id]:
                del self._holders[block_id]
                if block_id in self._hashes:
                    self._evictable[block_id] = None
                else:
                    self._empty.append(block_id)

    def cache(self, block_id: int, block_hash: bytes) -> None:
        """Make a full block findable. It is never written again."""
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block_id
            self._hashes[block_id] = block_hash
            self._changes[block_hash] = True

    def find(self, hashes: Sequence[bytes]) -> list[int]:
        """The blocks of the leading hashes that are cached."""
        found = []
        for block_hash in hashes:
            if block_hash not in self._by_hash:
                break
            found.append(self._by_hash[block_hash])
        return found

    def take_changes(self) -> dict[bytes, bool]:
        """For each hash that came or went since the last call, whether it is cached now."""
        changes = self._changes
        self._changes = {}
        return changes
