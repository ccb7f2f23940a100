"""Which layers each stage of a pipeline computes.

The first stage embeds the tokens, and the last has the head. Between two stages goes the residual stream, in float32 as
it is within a stage. So stages change no bit.
"""

from dataclasses import dataclass, replace

from baton.config.options import OptionError
from baton.models.architecture import Architecture, LatentAttention, Mixer, Tap
from baton.models.caches import Cache


@dataclass(frozen=True)
class Stage:
    index: int = 0
    count: int = 1

    @classmethod
    def all(cls, count: int) -> list["Stage"]:
        return [cls(index, count) for index in range(count)]

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def branches(self, model: Architecture) -> range:
        """Return the indices of its branches. A layer is a mixer, with the branches up to the next one.

        The first stages take the layers that are left over, because the last one has the head too. So 61 layers
        become 16, 15, 15 and 15.
        """
        edges = [0, *_starts(model)[1:], len(model.branches)]
        each, left_over = divmod(len(edges) - 1, self.count)
        first, stop = (index * each + min(index, left_over) for index in (self.index, self.index + 1))
        return range(edges[first], edges[stop])

    def deep_levels(self, model: Architecture) -> dict[int, int]:
        """Return the levels of images' embeddings that it adds, by the branch before which each is added.

        A tap before that branch does not have the level yet, as transformers' hidden state there does not. So a level
        lies with the branch that follows it, or with the head.
        """
        features = model.tower.deep_features if model.tower else ()
        levels = {feature.after_model_branch + 1: level for level, feature in enumerate(features, 1)}
        branches = self.branches(model)
        return {branch: level for branch, level in levels.items() if min(branch, len(model.branches) - 1) in branches}

    def image_levels(self, model: Architecture) -> list[int]:
        """Return all levels of images' embeddings that it needs. Level 0 is the first stage's."""
        own = [0] if model.tower and self.is_first else []
        return own + list(self.deep_levels(model).values())

    def layers(self, model: Architecture, cache: Cache) -> list[int]:
        """Return which of a cache's layers it keeps. A tap lies with the branch that follows it, or with the head."""
        branches = self.branches(model)
        places = [
            min(layer.branch, len(model.branches) - 1) if isinstance(layer, Tap) else model.branch_indices[layer]
            for layer in cache.layers
        ]
        return [index for index, place in enumerate(places) if place in branches]

    def cache_indices(self, model: Architecture, caches: tuple[Cache, ...]) -> list[int]:
        """Return which of the model's caches it has any layer of."""
        return [index for index, cache in enumerate(caches) if self.layers(model, cache)]

    def caches(self, model: Architecture, caches: tuple[Cache, ...]) -> tuple[Cache, ...]:
        """Return its part of each cache in `cache_indices`. A part has the blocks of the whole, with fewer layers."""
        parts = [(cache, self.layers(model, cache)) for cache in caches]
        return tuple(replace(cache, layers=tuple(cache.layers[at] for at in own)) for cache, own in parts if own)


def _starts(model: Architecture) -> list[int]:
    """Return the branches with which a stage can start. A layer that shares a choice stays with its indexer."""
    return [
        index
        for index, body in enumerate(branch.body for branch in model.branches)
        if isinstance(body, Mixer) and not (isinstance(body, LatentAttention) and body.shares_choice)
    ]


def check_stages(model: Architecture, count: int) -> None:
    if count > len(model.mixers):
        raise OptionError("pipeline_parallel_size", f"is {count}, but the model has only {len(model.mixers)} layers")
    if count > (most := len(_starts(model))):
        raise OptionError("pipeline_parallel_size", f"is {count}, but only {most} layers have an indexer of their own")
