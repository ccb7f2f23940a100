"""Find the sequences in a trainer's padded or packed batch, and lay them out as a worker's steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from baton.config.engine import BLOCK_MULTIPLE
from baton.engine.runner import Chunk
from baton.errors import InvalidRequestError
from baton.models.architecture import NO_WINDOW, Architecture, Branch, Experts, Keeper, Tap, keepers_of
from baton.models.caches import ALL, Cache, Kind

ADAPTER = "trained"  # the digest by which every chunk names the trainer's adapter
# A step's rows are always arranged for a cache. This one serves the parts that keep nothing, and is never touched.
NO_CACHE = Cache("taps", BLOCK_MULTIPLE, ALL, 1, (Tap(branch=0, size=1),))
_LEAST_POSITIONS = 512


@dataclass(frozen=True, eq=False)
class Sequences:
    """The tokens of a batch that are not padding. Each is one row of the operations, in the order of the batch."""

    places: Tensor  # [rows]: each token's index in the flattened batch
    positions: Tensor  # [rows]: each token's position in its sequence
    lengths: tuple[int, ...]
    token_ids: list[int]  # by row. Some experts are chosen by them

    @classmethod
    def of(cls, input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> "Sequences":
        """A sequence starts with each row of the batch, and wherever `position_ids` return to 0."""
        if input_ids.ndim != 2:
            raise InvalidRequestError(f"input_ids must be [batch, length], not {list(input_ids.shape)}")
        width = input_ids.shape[1]
        places = np.flatnonzero(_real_tokens(input_ids, attention_mask))
        if not len(places):
            raise InvalidRequestError("the batch has no token that is not padding")
        starts = np.diff(places // width, prepend=-1) > 0
        if position_ids is not None:
            given = _like_ids(position_ids, input_ids, "position_ids")[places]
            starts |= given == 0
            # Transformers' default counts the padding on the left too, which shifts a sequence and changes nothing.
            if ((given != 0) & (given != places % width))[starts].any():
                raise InvalidRequestError("position_ids must start at 0: the patch needs each sequence whole")
            if (np.diff(given) != 1)[~starts[1:]].any():
                raise InvalidRequestError("position_ids must count up by one, or start a new sequence at 0")
        if (np.diff(places) != 1)[~starts[1:]].any():
            raise InvalidRequestError("attention_mask has padding inside a sequence: pad only before or after one")
        firsts = np.flatnonzero(starts)
        lengths = np.diff(firsts, append=len(places))
        positions = np.arange(len(places)) - firsts.repeat(lengths)
        return cls(
            places=torch.from_numpy(places).to(input_ids.device),
            positions=torch.from_numpy(positions).to(input_ids.device),
            lengths=tuple(lengths.tolist()),
            token_ids=input_ids.flatten().cpu()[places].tolist(),
        )

    @classmethod
    def of_one(cls, num_rows: int) -> "Sequences":
        """Stand for the rows of a part that treats each row alone."""
        return cls(torch.arange(num_rows), torch.arange(num_rows), (num_rows,), [0] * num_rows)

    @property
    def max_positions(self) -> int:
        """A bound on the lengths that seldom changes, so that the tables and buffers of that size can be kept."""
        return max(1 << max(self.lengths).bit_length(), _LEAST_POSITIONS)

    def padded(self, rows: Tensor, num_places: int) -> Tensor:
        """Put the rows back in their places of the flattened batch, with zeros for its padding."""
        return rows.new_zeros(num_places, rows.shape[1]).index_copy(0, self.places, rows)

    def caches_for(self, branch: Branch, model: Architecture) -> tuple[Cache, ...]:
        """Return the caches that hold what one branch keeps of all the sequences. Experts keep their choices."""
        body = branch.body
        if isinstance(body, Experts):
            return (
                Cache("routes", BLOCK_MULTIPLE, ALL, self._first_blocks(BLOCK_MULTIPLE)[-1], (model.routes[body],)),
            )
        return tuple(map(self._cache_for, keepers_of(body))) or (NO_CACHE,)

    def _cache_for(self, keeper: Keeper) -> Cache:
        if keeper.kept.is_state:  # one block spans a whole sequence, since nothing needs snapshots
            return Cache("state", NO_WINDOW, 1, len(self.lengths), (keeper,))
        span = math.lcm(BLOCK_MULTIPLE, keeper.kept.stride)
        kind: Kind = "unpooled" if keeper.kept.is_unpooled else "full"  # which decides its dtype
        return Cache(kind, span, ALL, self._first_blocks(span)[-1], (keeper,))

    def steps(self, spans: Sequence[int], max_rows: int, has_adapter: bool) -> list[list[Chunk]]:
        """Cut the rows into steps of `max_rows`, in order. Each sequence has its own run of blocks in each cache."""
        steps: list[list[Chunk]] = []
        adapter = ADAPTER if has_adapter else ""
        room = 0
        token_ids = iter(self.token_ids)
        by_cache = [pairwise(self._first_blocks(span)) for span in spans]
        for length, *runs in zip(self.lengths, *by_cache, strict=True):
            tables = [list(range(*blocks)) for blocks in runs]
            start = 0
            while start < length:
                if not room:
                    steps.append([])
                    room = max_rows
                count = min(length - start, room)
                own_ids = list(islice(token_ids, count))
                steps[-1].append(Chunk(own_ids, start, tables, num_outputs=count, adapter=adapter))
                start += count
                room -= count
        return steps

    def slots(self, span: int) -> Tensor:
        """Return each row's slot in the blocks that `steps` gives out."""
        firsts = np.repeat(self._first_blocks(span)[:-1], self.lengths)
        return self.positions + torch.from_numpy(firsts * span).to(self.positions.device)

    def _first_blocks(self, span: int) -> list[int]:
        """Return each sequence's first block, and then the number of all blocks."""
        return list(accumulate((-(-length // span) for length in self.lengths), initial=0))


def _real_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> np.ndarray:
    if attention_mask is None:
        return np.ones(input_ids.numel(), bool)
    mask = _like_ids(attention_mask, input_ids, "attention_mask")
    if not np.isin(mask, (0, 1)).all():
        raise InvalidRequestError("attention_mask must hold only 0 and 1: mark packed sequences by position_ids")
    return mask.astype(bool)


def _like_ids(given: Tensor, input_ids: Tensor, name: str) -> np.ndarray:
    """Return a value for each token of the flattened batch. One row may stand for all, as in transformers."""
    if not isinstance(given, Tensor) or given.shape not in (input_ids.shape, input_ids[:1].shape):
        raise InvalidRequestError(f"{name} must be a tensor in the shape of input_ids, {list(input_ids.shape)}")
    return given.expand_as(input_ids).flatten().double().cpu().numpy()
