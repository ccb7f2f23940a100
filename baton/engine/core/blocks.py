"""The pool of one cache's blocks: who holds each, and which of them can be found by their content."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

# Blocks that are unlikely to be found may fill this share of the free ones. With no room at all, none of them would
# last until a second request shows that it is worth keeping.
_UNLIKELY_SHARE = 0.25


@dataclass(eq=False, slots=True)
class CachedBlock:
    """A block that can be found. Any thread may copy its bytes, and the copy is good if it `is_intact` afterwards."""

    id: int
    hash: bytes
    is_intact: bool = True


class BlockPool:
    """Owns the ids of one cache's blocks, and none of their bytes. Only `Tables` changes who holds them.

    A block is held, or it is free. A free block that is cached keeps its content until the pool has no empty block
    left. The least recently used one is then evicted, and those that are unlikely to be found go before the others.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_touched = 0  # blocks from this id on have never been used
        self.on_worth_keeping: Callable[[CachedBlock], object] = lambda _: None  # the tiers listen here
        self._holders: dict[int, int] = {}  # how many sequences hold each block
        self._empty: list[int] = []  # the last one freed is used first, while its memory is warm
        # These two have the free blocks that are cached, with the least recently used first.
        self._likely: OrderedDict[int, None] = OrderedDict()
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._cached: dict[int, CachedBlock] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def num_in_use(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    def num_holders(self, block_id: int) -> int:
        return self._holders.get(block_id, 0)

    def allocate(self) -> int:
        """Take a free block. The caller has checked that there is one."""
        if self._empty:
            block_id = self._empty.pop()
        elif self.num_touched < self.num_blocks:
            block_id = self.num_touched
            self.num_touched += 1
        else:
            has_too_many = len(self._unlikely) > _UNLIKELY_SHARE * self.num_free
            block_id, _ = (self._unlikely if has_too_many else self._likely).popitem(last=False)
            self.forget(block_id)
        self._holders[block_id] = 1
        return block_id

    def hold(self, block_ids: Sequence[int]) -> None:
        for block_id in block_ids:
            self._likely.pop(block_id, None)
            self._unlikely.pop(block_id, None)
            self._holders[block_id] = self._holders.get(block_id, 0) + 1

    def release(self, block_ids: Sequence[int], is_likely: bool = True) -> None:
        """Let go of blocks. `is_likely` says whether a later request is likely to look for them."""
        # This goes backwards, so that a sequence's end is evicted before its start, without which it cannot be found.
        for block_id in reversed(block_ids):
            self._holders[block_id] -= 1
            if self._holders[block_id]:
                continue
            del self._holders[block_id]
            if block_id not in self._cached:
                self._empty.append(block_id)
            elif is_likely:
                self._likely[block_id] = None
                self.on_worth_keeping(self._cached[block_id])
            else:
                self._unlikely[block_id] = None

    def mark_unlikely(self, block_hash: bytes) -> None:
        """Count a free block among those that are unlikely to be found."""
        block_id = self._by_hash.get(block_hash)
        if block_id is not None and block_id in self._likely:
            del self._likely[block_id]
            self._unlikely[block_id] = None

    def cache(self, block_id: int, block_hash: bytes, is_worth_keeping: bool = True) -> None:
        """Let a full block be found by its hash. It is never written again.

        A block that is not yet known to be worth keeping is judged when it is released. If another block has the same
        hash, this one stays uncached. Swapping it for the other would change a table that a step may be reading.
        """
        if block_hash in self._by_hash:
            return
        self._by_hash[block_hash] = block_id
        self._cached[block_id] = CachedBlock(block_id, block_hash)
        self._changes[block_hash] = True
        if is_worth_keeping:
            self.on_worth_keeping(self._cached[block_id])

    def forget(self, block_id: int) -> None:
        """Stop a block from being found, so that it may be written."""
        if block := self._cached.pop(block_id, None):
            block.is_intact = False
            del self._by_hash[block.hash]
            self._changes[block.hash] = False

    def forget_all(self) -> None:
        for block_id in list(self._cached):
            self.forget(block_id)
        self._empty += [*self._likely, *self._unlikely]
        self._likely.clear()
        self._unlikely.clear()

    def has(self, block_hash: bytes) -> bool:
        return block_hash in self._by_hash

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks of these hashes, up to the first that is not cached."""
        found = []
        for block_hash in hashes:
            if block_hash not in self._by_hash:
                break
            found.append(self._by_hash[block_hash])
        return found

    def take_changes(self) -> dict[bytes, bool]:
        """Return each hash that came or went since the last call, and whether it is cached now."""
        changes = self._changes
        self._changes = {}
        return changes
