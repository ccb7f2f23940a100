"""A LoRA adapter as the runners take it: for some modules, output += B (A input).

Runners join, reorder, pad and shard a model's matrices. Each feature remembers the module and row that it came from, so
an adapter is laid out like any such matrix without knowing how that was made.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from baton.models.architecture import (
    EXPERT,
    Architecture,
    CompressedAttention,
    ExpertLatent,
    LatentAttention,
    Linear,
    Mlp,
    parts_of,
)
from baton.models.formats.matrix import take
from baton.models.tensors.checkpoint import read_entries, views_of

_ROWS = 2**32  # an origin is a module's number times this, plus a row, plus one; 0 is padding


class Factors(NamedTuple):
    """Both are float32."""

    down: np.ndarray  # [rank, depth]: PEFT's A
    up: np.ndarray  # [features, rank]: its B, times the scale


class Site(NamedTuple):
    """A matrix as a runner holds it."""

    origins: np.ndarray  # [features]
    columns: np.ndarray  # [depth]: each one's place in the modules' inputs, or -1

    @property
    def modules(self) -> list[int]:
        return np.flatnonzero(np.bincount(self.origins[self.origins > 0] // _ROWS)).tolist()


class Block(NamedTuple):
    """One module's part in a site."""

    features: np.ndarray  # of the site
    down: np.ndarray  # [rank, the site's depth]
    up: np.ndarray  # [those features, rank]


def origins_of(module: int, first_row: int, count: int) -> np.ndarray:
    return module * _ROWS + first_row + 1 + np.arange(count)


def adaptable_linears(model: Architecture) -> list[Linear]:
    """Those of mixers and MLPs, but not the experts' own, or one that is cut by heads or groups."""
    by_heads = {each.expand for each in parts_of(model, LatentAttention)}
    by_heads |= {each.out_down for each in parts_of(model, CompressedAttention)}
    linears = parts_of((model.mixers, *parts_of(model, Mlp), *parts_of(model, ExpertLatent)), Linear)
    return [linear for linear in linears if linear not in by_heads and EXPERT not in linear.module]


@lru_cache(4)
def adaptable_modules(model: Architecture) -> dict[str, int]:
    """Each with its number."""
    return {module: number for number, module in enumerate(sorted({each.module for each in adaptable_linears(model)}))}


def values_per_rank(model: Architecture) -> int:
    """At most, for each of an adapter's ranks, where up to three modules share one dense pair of factors."""
    return sum(linear.depth + 3 * linear.features for linear in adaptable_linears(model))


def as_tensors(factors: dict[str, Factors]) -> dict[str, np.ndarray]:
    return {f"{module}.{name}": each for module, pair in factors.items() for name, each in pair._asdict().items()}


class Adapter:
    def __init__(self, factors: dict[int, Factors]) -> None:
        """`factors` are by the numbers that `adaptable_modules` gives."""
        self._factors = factors

    @classmethod
    def read(cls, model: Architecture, files: tuple[str, ...]) -> "Adapter":
        """The files have `as_tensors` of its factors."""
        entries = read_entries(files)
        tensors = dict(zip(entries, views_of(entries.values()), strict=True))
        return cls(
            {
                number: Factors(tensors[f"{module}.down"], tensors[f"{module}.up"])
                for module, number in adaptable_modules(model).items()
                if f"{module}.up" in tensors
            }
        )

    def blocks(self, site: Site) -> Iterator[Block]:
        modules, rows = np.divmod(site.origins - 1, _ROWS)
        for module in site.modules:
            if factors := self._factors.get(module):
                features = np.flatnonzero(modules == module)
                is_whole = np.array_equal(site.columns, np.arange(factors.down.shape[1]))
                down = factors.down if is_whole else take(factors.down.T, site.columns).T
                yield Block(features, down, factors.up.take(rows[features], axis=0))
