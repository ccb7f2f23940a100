"""A prompt's images, as the scheduler and the step see them."""

from collections.abc import Callable, Iterable
from itertools import accumulate

import numpy as np

from baton.engine.runner import Chunk, ChunkImages
from baton.models.architecture import Architecture
from baton.requests.images import ImageSpan, tiles_in

# A prompt asks for the tiles of this many steps ahead, so that the encoder works while the model does. It holds only
# those tiles' embeddings, however many images it has.
_STEPS_AHEAD = 2
_MIN_TILES_AHEAD = 4


class PromptImages:
    """Owns the embeddings that one job is about to compute. Only the engine's thread calls it.

    A tile is named by the index of its span. `on_wanted` hears all tiles that are wanted, each time that they change.
    """

    def __init__(
        self,
        spans: tuple[ImageSpan, ...],
        model: Architecture,
        token_budget: int,
        on_wanted: Callable[[frozenset[int]], object],
    ) -> None:
        self.spans = spans
        self.wanted: frozenset[int] = frozenset()
        self._on_wanted = on_wanted
        self._tokens_ahead = _STEPS_AHEAD * token_budget
        self._embeddings: dict[int, np.ndarray] = {}  # of the wanted tiles that have come
        self._keeps_tiles_whole = model.sees_whole_tiles
        # A chunk may have to be this long, whatever the step's budget is.
        self.longest_whole = max(span.num_tokens for span in spans) if model.sees_whole_tiles else 1
        # On a rope with axes, a tile of 2 by 3 tokens takes 3 positions. So it shifts all later tokens by 3 - 6.
        changes = (max(span.num_rows, span.num_columns) - span.num_tokens for span in spans)
        self._shifts = [0, *accumulate(changes)] if model.has_rope_axes else [0] * (len(spans) + 1)  # before each tile

    def want_from(self, positions: Iterable[int]) -> None:
        """Ask for the tiles that lie just ahead of these positions, and let go of all others."""
        wanted = frozenset(tile for position in positions for tile in self._tiles_ahead(position))
        if wanted != self.wanted:
            self.wanted = wanted
            self._embeddings = {tile: each for tile, each in self._embeddings.items() if tile in wanted}
            self._on_wanted(wanted)

    def give(self, tile: int, embeddings: np.ndarray) -> None:
        if tile in self.wanted:
            self._embeddings[tile] = embeddings

    def computable(self, start: int, stop: int) -> int:
        """Return how far from `start` towards `stop` the tokens can be computed, with the tiles that have come."""
        for tile in tiles_in(self.spans, start, stop):
            if tile not in self._embeddings:
                return max(self.spans[tile].start, start)
        return stop

    def chunk_ends_around(self, stop: int) -> tuple[int, int]:
        """Return the nearest lengths below and above `stop` at which a chunk may end. Usually both are `stop`."""
        if self._keeps_tiles_whole and (tiles := tiles_in(self.spans, stop, stop)):
            span = self.spans[tiles.start]
            return span.start, span.stop
        return stop, stop

    def add_to(self, chunk: Chunk) -> Chunk:
        """Give a chunk its tiles' embeddings, or its shift if it has only text."""
        start = chunk.start
        stop = start + len(chunk.token_ids)
        tiles = tiles_in(self.spans, start, stop)
        if not tiles:
            return chunk._replace(rope_shift=self._shifts[tiles.start])

        positions = np.arange(start, stop)
        rope_positions = np.repeat(positions[:, None], 3, axis=1) + self._shifts[tiles.start]
        last_seen = positions.copy()
        places = []
        embeddings = []
        for tile in tiles:
            span = self.spans[tile]
            first = max(start, span.start) - span.start
            in_tile = np.arange(first, min(stop, span.stop) - span.start)
            in_chunk = in_tile + span.start - start
            rows, columns = np.divmod(in_tile, span.num_columns)
            corner = span.start + self._shifts[tile]
            rope_positions[in_chunk] = corner + np.stack([np.zeros_like(rows), rows, columns], axis=1)
            rope_positions[span.stop - start :] += self._shifts[tile + 1] - self._shifts[tile]
            last_seen[in_chunk] = span.stop - 1
            places.append(in_chunk)
            embeddings.append(self._embeddings[tile][first : first + len(in_tile)])
        images = ChunkImages(np.concatenate(places), np.concatenate(embeddings), rope_positions, last_seen)
        return chunk._replace(images=images)

    def _tiles_ahead(self, position: int) -> range:
        near = tiles_in(self.spans, position, position + self._tokens_ahead)
        return range(near.start, min(max(near.stop, near.start + _MIN_TILES_AHEAD), len(self.spans)))
