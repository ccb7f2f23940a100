"""The order of every sum that ranks divide. The model fixes it, so the bits are the same at any degree.

The last matrix of a branch sums over a depth that the ranks share out: the heads of a mixer, or the inner features of
an MLP. That depth is cut into slices, usually eight. Each slice is summed in float32, and one tree adds the slices:

    ((s0 + s1) + (s2 + s3)) + ((s4 + s5) + (s6 + s7))

One rank computes the whole tree. Of two ranks, each computes one half of it, which is its addend. Every rank then adds
all the addends by the top of the same tree. Nothing is rounded below float32 on the way.

A layer's experts are sliced by their ids, so an expert lies whole on one rank. A slice is the weighted sum of those of
its experts that a token has chosen, in the order of their ids. A shared expert is an MLP, with a sum of its own.

A bias, and what an adapter adds, belong to the first slice. An adapter's narrowed inputs are a sliced sum too.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, TypeVar

from baton.models.architecture import Architecture

Addend = TypeVar("Addend", bound=Any)

# The degrees that a model's slices should serve, the most wanted first. No machine of today has more than 8 GPUs.
_DEGREES = (8, 4, 2, 3, 6, 5, 7)
_MOST_SLICES = 12  # each slice costs one more pass over a matmul's results
# (the multiple that a slice's edges take, the least size of a slice for it). Checkpoints are quantized in groups of 128
# or 32 columns, and a group that is cut needs its scales twice.
_EDGE_MULTIPLES = ((128, 512), (32, 32), (1, 0))


def fitting_degrees(model: Architecture) -> list[int]:
    """Return the degrees that divide the heads. They divide those of keys and values, or several ranks hold each."""
    counts = {(mixer.num_heads, mixer.kept.num_heads) for mixer in model.mixers}
    return [
        degree
        for degree in range(1, max(counts, default=(1, 1))[0] + 1)
        if all(heads % degree == 0 and (kv_heads % degree == 0 or degree % kv_heads == 0) for heads, kv_heads in counts)
    ]


def model_slices(model: Architecture) -> int:
    """Return the model's own number of slices. It is 8 with 32 heads, and 3 with 9 heads over 3 KV heads."""
    fitting = fitting_degrees(model)
    count = 1
    for degree in _DEGREES:
        if degree in fitting and math.lcm(count, degree) <= _MOST_SLICES:
            count = math.lcm(count, degree)
    return count


def is_exact(model: Architecture, degree: int) -> bool:
    """Tell whether so many ranks compute the bits of one."""
    return model_slices(model) % degree == 0


def num_slices(model: Architecture, degree: int) -> int:
    """Return the slices of a worker's sums. A degree that cannot share out the model's has one for each rank."""
    return model_slices(model) if is_exact(model, degree) else degree


def even_edges(size: int, count: int, unit: int = 1) -> list[int]:
    """Return the edges of `count` slices of `size` things, each `unit` wide. Some may be empty."""
    return [size * index // count * unit for index in range(count + 1)]


def inner_edges(size: int, count: int) -> list[int]:
    """Return the edges of `count` slices of an MLP's inner features. Those of 11,008 are 0, 1,280, 2,688 and so on."""
    multiple = next(multiple for multiple, least in _EDGE_MULTIPLES if size >= least * count)
    return [min(edge, size) for edge in even_edges(-(-size // multiple), count, multiple)]


def addends_of(edges: Sequence[int], rank: int, degree: int) -> list[list[int]]:
    """Return the edges of the slices in each addend of a rank, given the edges of all slices.

    If the degree is a power of two, a rank's slices are one branch of the tree, and so one addend. Otherwise each is an
    addend: rank 1 of 3 has [[2, 3], [3, 4]] of the edges 0 to 6.
    """
    count = (len(edges) - 1) // degree
    own = list(edges[rank * count : (rank + 1) * count + 1])
    return [own] if degree.bit_count() == 1 else [list(pair) for pair in pairwise(own)]


def tree_sum(addends: Sequence[Addend]) -> Addend:
    """Add by the tree: an even count is the sum of its halves, and an odd count is added from first to last."""
    if len(addends) % 2:
        return reduce(operator.add, addends)
    half = len(addends) // 2
    total: Addend = tree_sum(addends[:half]) + tree_sum(addends[half:])
    return total
