"""Beam search, as transformers defines it. The engine finds each step's candidates, and this says which live on."""

from copy import copy
from dataclasses import dataclass, field, replace

from baton.models.tokenizer import Tokenizer
from baton.outputs import ChoiceDelta, Sample
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.requests.choices import Choice, Search, StopCriteria, TextStream


@dataclass
class Beam(Choice):
    deltas: list[ChoiceDelta] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # at each step, the index of the beam that it grew from

    def extended(self, candidate: Sample, criteria: StopCriteria) -> "Beam":
        assert candidate.score is not None
        child = Beam(self.index, copy(self.text), self.token_ids.copy(), parents=[*self.parents, self.index])
        child.deltas = [*self.deltas, child.accept(candidate, criteria)]
        child.score = candidate.score
        return child


class BeamSearch(Search):
    """Owns the living and the finished beams of one request. It has deltas only once it is over."""

    def __init__(self, request: Request, criteria: StopCriteria, tokenizer: Tokenizer) -> None:
        self.criteria = criteria
        self.finished: list[Beam] = []  # best first; their scores include the length penalty
        self._params = request.params
        self._live = [Beam(0, TextStream.of(request, tokenizer))]
        self._has_started = False

    @property
    def live(self) -> list[Beam]:
        return self._live

    @property
    def started(self) -> bool:
        return self._has_started

    def advance(self, samples: list[Sample]) -> list[ChoiceDelta]:
        """Take one step's candidates, best first."""
        self._has_started = True
        parents = self._live
        self._live = []
        width = self._params.width
        for rank, candidate in enumerate(samples):
            if len(self._live) == width:
                break
            beam = parents[candidate.choice].extended(candidate, self.criteria)
            if beam.finish is None:
                beam.index = len(self._live)
                self._live.append(beam)
            elif rank < width:  # the candidates past these are spares, only there to keep `width` alive
                beam.score /= len(beam.token_ids) ** self._params.length_penalty
                self.finished.append(beam)
        self.finished = sorted(self.finished, key=lambda beam: -beam.score)[:width]
        if self._live and self._can_improve():
            return []
        self._live = []
        self.finished = self.finished[: self._params.n]
        return [
            replace(delta, index=index, score=beam.score if delta.finish else None)
            for index, beam in enumerate(self.finished)
            for delta in beam.deltas
        ]

    def _can_improve(self) -> bool:
        """Tell whether the best living beam could still beat the worst finished one."""
        params = self._params
        best = self.live[0]
        if len(self.finished) < params.width:
            return True
        if params.early_stopping is True:
            return False
        length = len(best.token_ids)
        if params.early_stopping == "never" and params.length_penalty > 0:
            if self.criteria.max_tokens is None:
                return True
            length = self.criteria.max_tokens
        return bool(best.score / length**params.length_penalty > self.finished[-1].score)


def num_candidates(params: SamplingParams, criteria: StopCriteria) -> int:
    """Return a count with which `width` beams live on, even if every beam's likeliest tokens are end ids."""
    return max(2, 1 + len(criteria.end_ids)) * params.width
