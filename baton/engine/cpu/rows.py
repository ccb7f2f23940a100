"""Arrange a step's chunks as the rows that the kernels read."""

from collections.abc import Mapping
from itertools import accumulate, chain

import numpy as np

from baton.engine.cpu.adapters import PackedAdapter
from baton.engine.cpu.kernels import step
from baton.engine.cpu.kernels.mixers.attention import PAGE, PAGES_AHEAD
from baton.engine.cpu.layout import pages_per_block
from baton.engine.runner import Chunk, slot_copies
from baton.models.caches import NO_BLOCK, Cache

_NO_ROWS = np.zeros(0, np.int64)
_NO_COPIES = np.zeros((1, 0, 4), np.int64)


class RowArranger:
    def __init__(self, caches: tuple[Cache, ...], span_tokens: int) -> None:
        self._caches = caches
        self._span_tokens = span_tokens
        self._pages_per_block = [pages_per_block(cache) for cache in caches]

    def arrange(self, chunks: list[Chunk], adapters: Mapping[str, PackedAdapter]) -> tuple[list[int], step.StepRows]:
        """Give each token a row: first all that need logits, then the others."""
        token_ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []  # each row's chunk
        spans: list[tuple[int, int]] = []
        runs = [[chunk.num_drafts] for chunk in chunks]
        counts = []
        for outputs in (True, False):
            for index, (tokens, start, _, num_outputs, *_) in enumerate(chunks):
                split = len(tokens) - num_outputs
                first, stop = (split, len(tokens)) if outputs else (0, split)
                for at in range(first, stop, self._span_tokens):
                    spans.append((len(token_ids) + at - first, min(self._span_tokens, stop - at)))
                runs[index][:0] = len(token_ids), stop - first
                token_ids += tokens[first:stop]
                positions += range(start + first, start + stop)
                owners += [index] * (stop - first)
            counts.append((len(token_ids), len(spans)))
        pages, firsts = self._pages(chunks)
        tables = np.array([[each[owner] for owner in owners] for each in firsts])
        (num_output_rows, num_output_spans), (num_rows, num_spans) = counts
        copies = self._copies(chunks)
        addresses, adapted = _adapted(chunks, owners, adapters)
        sizes = num_rows, num_output_rows, num_spans, num_output_spans, len(chunks), copies.shape[1], 0, len(adapted), 1
        return token_ids, step.StepRows(
            np.array(positions),
            tables,
            pages,
            np.array(spans),
            np.array(runs),
            copies,
            addresses,
            adapted,
            np.array((*sizes, 0)),  # the runner counts the tokens of images
        )

    def _copies(self, chunks: list[Chunk]) -> np.ndarray:
        """`slot_copies` by pages. Only caches whose blocks have one size have trees, so each has equally many."""
        if all(chunk.parent is None for chunk in chunks):
            return _NO_COPIES
        span = self._caches[0].span
        per_block = span // PAGE
        return np.array(
            [
                [
                    (source * per_block + page, target * per_block + page, max(first - at, 0), min(stop - at, PAGE))
                    for source, target, first, stop in slot_copies(chunks, index, span)
                    for page, at in enumerate(range(0, stop, PAGE))
                    if first < at + PAGE
                ]
                for index in range(len(self._caches))
            ],
            np.int64,
        ).reshape(len(self._caches), -1, 4)

    def _pages(self, chunks: list[Chunk]) -> tuple[np.ndarray, list[list[int]]]:
        """All tables as pages, and by cache and chunk where each starts. A block of state is one page."""
        pages: list[np.ndarray] = []
        firsts = []
        for index, cache in enumerate(self._caches):
            per_block = self._pages_per_block[index]
            tables = [chunk.tables[index] for chunk in chunks]
            firsts.append(list(accumulate((len(table) * per_block for table in tables), initial=sum(map(len, pages)))))
            blocks = np.fromiter(chain(*tables, [0] * PAGES_AHEAD), np.int64)
            if cache.policy.gives_blocks_back:  # attention reads whole panels, and drops what lies before a window
                blocks[blocks == NO_BLOCK] = 0
            pages.append((blocks[:, None] * per_block + np.arange(per_block)).ravel() if per_block > 1 else blocks)
        return np.concatenate(pages), firsts


def _adapted(
    chunks: list[Chunk], owners: list[int], adapters: Mapping[str, PackedAdapter]
) -> tuple[np.ndarray, np.ndarray]:
    if not any(chunk.adapter for chunk in chunks):
        return _NO_ROWS, _NO_ROWS
    addresses = np.array([adapters[chunk.adapter].address if chunk.adapter else 0 for chunk in chunks])[owners]
    return addresses, np.argsort(addresses, kind="stable")[np.count_nonzero(addresses == 0) :]
