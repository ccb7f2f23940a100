"""Which part of a model each rank holds."""

from dataclasses import dataclass

from baton.config import EngineConfig
from baton.config.options import OptionError
from baton.models.description import Architecture


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    degree: int = 1

    def of(self, size: int, unit: int = 1) -> slice:
        """This rank's share of `size` things, each `unit` wide. With fewer things than ranks, neighbours share one."""
        first = size * self.rank // self.degree
        return slice(first * unit, max(size * (self.rank + 1) // self.degree, first + 1) * unit)

    def count(self, size: int) -> int:
        return len(range(size)[self.of(size)])


def check_degree(model: Architecture, degree: int) -> None:
    heads = model.num_heads
    kv_heads = model.num_kv_heads
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if degree not in fitting:
        problem = f"is {degree}, but {heads} heads and {kv_heads} KV heads allow only {', '.join(map(str, fitting))}"
        raise OptionError("tensor_parallel_size", problem)


def rank_block_bytes(model: Architecture, config: EngineConfig, degree: int) -> int:
    values = Shard(0, degree).count(model.num_kv_heads) * model.num_layers * 2 * config.block_size * model.head_dim
    return values * (4 if config.kv_dtype == "float32" else 2)


def overlaps(num_kv_heads: int, target: Shard, source_degree: int) -> list[tuple[int, int, int, int]]:
    """Where a rank finds its KV heads among the ranks of another degree.

    Each entry is (source rank, first head there, first head here, heads).
    """
    wanted = target.of(num_kv_heads)
    found = []
    head = wanted.start
    for rank in range(source_degree):
        held = Shard(rank, source_degree).of(num_kv_heads)
        if (count := min(held.stop, wanted.stop) - head) > 0:
            found.append((rank, head - held.start, head - wanted.start, count))
            head += count
    return found
