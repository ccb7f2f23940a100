"""The engine's part in a beam search: it finds each step's candidates. `BeamSearch` then says which of them live on."""

import numpy as np

from baton.engine.core.collectors import LogitsBuffer, LogitsBuffers
from baton.engine.core.tables import Sequence
from baton.engine.runner import Rows
from baton.engine.sampling.constraints import Constraints
from baton.engine.sampling.sampler import Draw, Sampler
from baton.outputs import LogitRows, Piece, Sample
from baton.requests.beams import BeamSearch, num_candidates
from baton.requests.builder import Request
from baton.requests.choices import StopCriteria


class BeamCollector:
    """Owns the constraints of one job's beams, and their logits if it asks for those. The step calls it."""

    def __init__(
        self,
        request: Request,
        criteria: StopCriteria,
        constraints: Constraints | None,
        sampler: Sampler,
        buffers: LogitsBuffers,
    ) -> None:
        assert criteria.max_tokens is not None
        self._request = request
        self._sampler = sampler
        self._num_candidates = num_candidates(request.params, criteria)
        self._constraints = constraints  # as they are after the prompt
        self._forks: list[Constraints] = []  # by beam
        self._buffers = buffers
        self._chunk_size = min(request.params.logits_chunk_size or 1, criteria.max_tokens)
        self._buffer: LogitsBuffer | None = None
        self._steps: list[np.ndarray] = []  # the logits of each step after the first: [beams, vocabulary]

    def first_candidates(self, logits: Rows, row: int) -> list[Sample]:
        draws = [Draw(row, self._request.params, choice=0, position=0)]
        if self._constraints:
            self._constraints.constrain_first(draws, self._request.prompt_ids)
        return self._sampler.candidates(logits, draws, [0.0], self._num_candidates)

    def advance(self, search: BeamSearch, beams: list[Sequence], logits: Rows, rows: range) -> list[Piece]:
        """Move the search on by one token. Return the reply if the search is over, and else nothing."""
        scores = [beam.score for beam in search.live]
        draws = self._draws(beams, rows)
        candidates = self._sampler.candidates(logits, draws, scores, self._num_candidates, bool(search.finished))
        deltas = search.advance(candidates)
        if self._request.params.return_generation_logits:
            self._keep(logits[rows.start : rows.stop], is_last=not search.live)
        if search.live:
            if self._forks:
                self._forks = [self._forks[beam.parents[-1]].fork() for beam in search.live]
            return []
        pieces: list[Piece] = []
        for index, beam in enumerate(search.finished):
            if path := [step[parent] for step, parent in zip(self._steps, beam.parents[1:], strict=False)]:
                pieces.append(LogitRows(index, 1, np.stack(path)))
        return [*pieces, *deltas]

    def _draws(self, beams: list[Sequence], rows: range) -> list[Draw]:
        position = len(beams[0].token_ids) - len(self._request.prompt_ids)
        draws = [Draw(row, self._request.params, beam.choice, position) for beam, row in zip(beams, rows, strict=True)]
        if self._constraints:
            self._forks = self._forks or [self._constraints.fork() for _ in beams]
            for constraints, draw, beam in zip(self._forks, draws, beams, strict=True):
                constraints.constrain(draw, beam.token_ids)
        return draws

    def _keep(self, rows: Rows, is_last: bool) -> None:
        """Keep every beam's logits, because it shows only at the end which beams the reply came through."""
        self._buffer = self._buffer or self._buffers.new(self._chunk_size, self._request.params.width)
        self._buffer.add(rows)
        if self._buffer.is_full or is_last:
            self._steps.extend(self._buffer.flush())
