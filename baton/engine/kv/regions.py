"""Where a cache's pool lies in memory, and the copies that take blocks from one degree's ranks to another's."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from baton.models.tensors.sharding import Shard, overlaps

Copy = tuple[int, int, int]  # target address, source address, bytes
RANK_LAYOUT = "heads-layers-kv-positions"


class Regions(NamedTuple):
    """Each rank has [blocks, runs, its heads, head_bytes]. A pool that cannot be divided counts as one head."""

    layout: str
    addresses: list[int]  # by rank
    gpus: list[int]  # none in the host's memory
    num_blocks: int
    num_heads: int
    head_bytes: int
    num_runs: int = 1  # on a CPU, a block has a run of heads for each page and layer

    @property
    def block_bytes(self) -> int:
        """The size of a block with all its heads."""
        return self.num_runs * self.num_heads * self.head_bytes

    @property
    def rank_bytes(self) -> int:
        num_heads = Shard(0, len(self.addresses)).count(self.num_heads)
        return self.num_blocks * self.num_runs * num_heads * self.head_bytes

    def copies(self, rank: int, sources: Mapping[int, int], degree: int, pairs: list[tuple[int, int]]) -> list[Copy]:
        """Return the copies that give a rank its heads of some blocks. Each pair is a source block and its target.

        The source has `degree` ranks, and `sources` has the address of each one's pool. With 4 heads, rank 1 of 2 gets
        heads 2 and 3. From a source of degree 4, that is one copy from rank 2 and one from rank 3 for each block.
        """
        shard = Shard(rank, len(self.addresses))
        ours = shard.count(self.num_heads)
        theirs = Shard(0, degree).count(self.num_heads)
        size = self.head_bytes
        runs = self.num_runs
        if ours == theirs:  # a rank's blocks are then equal at both ends, and need not be copied run by run
            size *= runs
            runs = 1
        return _joined(
            (
                self.addresses[rank] + ((target * runs + run) * ours + here) * size,
                sources[source_rank] + ((source * runs + run) * theirs + there) * size,
                count * size,
            )
            for source_rank, there, here, count in overlaps(self.num_heads, shard, degree)
            if source_rank in sources
            for source, target in pairs
            for run in range(runs)
        )


def _joined(copies: Iterable[Copy]) -> list[Copy]:
    """Make one copy of those that continue each other at both ends."""
    joined: list[Copy] = []
    for target, source, size in copies:
        if joined and (last := joined[-1])[0] + last[2] == target and last[1] + last[2] == source:
            joined[-1] = last[0], last[1], last[2] + size
        else:
            joined.append((target, source, size))
    return joined
