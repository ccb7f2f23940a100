"""What a request has generated so far: independent choices, or a beam search.

A search takes samples, judges them and says which sequences live on. It knows no model, so the
generation worker runs it on a handoff before the engine hears of the request.
"""

from copy import copy
from dataclasses import dataclass, field, replace

from baton.models.tokenizer import Tokenizer
from baton.outputs import ChoiceDelta, Finish, Sample
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.requests.stopping import StopCriteria
from baton.requests.text import TextStream


@dataclass
class Choice:
    index: int
    text: TextStream
    token_ids: list[int] = field(default_factory=list)
    score: float = 0.0
    finish: Finish | None = None

    def accept(self, sample: Sample, criteria: StopCriteria) -> ChoiceDelta:
        self.token_ids.append(sample.token_id)
        self.finish = criteria.judge(self.token_ids, self.text)
        text = self.text.take(final=self.finish is not None)
        delta = ChoiceDelta(self.index, len(self.token_ids) - 1, [sample.token_id], text, finish=self.finish)
        if sample.logprob is not None:
            self.score += sample.logprob
            delta.logprobs.append(sample.logprob)
            delta.score = self.score if self.finish else None
        if sample.top_logprobs is not None:
            delta.top_logprobs.append(sample.top_logprobs)
        return delta

    def replay(self, token_ids: list[int], logprobs: list[float], criteria: StopCriteria) -> ChoiceDelta:
        """As `accept` on each token, up to one that finishes the choice."""
        position = len(self.token_ids)
        for token_id in token_ids:
            self.token_ids.append(token_id)
            if finish := criteria.judge(self.token_ids, self.text):
                self.finish = finish
                break
        logprobs = logprobs[: len(self.token_ids) - position]
        for logprob in logprobs:  # `sum` rounds otherwise from Python 3.12 on
            self.score += logprob
        return ChoiceDelta(
            self.index,
            position,
            token_ids=self.token_ids[position:],
            text=self.text.take(final=self.finish is not None),
            logprobs=logprobs,
            finish=self.finish,
            score=self.score if self.finish and logprobs else None,
        )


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


class Choices:
    def __init__(self, params: SamplingParams, criteria: StopCriteria, text: TextStream) -> None:
        self.criteria = criteria
        self.choices = [Choice(index, copy(text)) for index in range(params.width)]

    @property
    def live(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.finish is None]

    @property
    def started(self) -> bool:
        return any(choice.token_ids for choice in self.choices)

    def advance(self, samples: list[Sample]) -> list[ChoiceDelta]:
        deltas = []
        for sample in samples:
            if (choice := self.choices[sample.choice]).finish is None:
                deltas.append(choice.accept(sample, self.criteria))
        return deltas


class BeamSearch:
    """Beam search as transformers defines it. It has deltas only once it is over."""

    def __init__(self, params: SamplingParams, criteria: StopCriteria, text: TextStream) -> None:
        self._params = params
        self._criteria = criteria
        self.live = [Beam(0, text)]
        self.finished: list[Beam] = []  # best first; their scores include the length penalty
        self.started = False

    def advance(self, candidates: list[Sample]) -> list[ChoiceDelta]:
        """Take one step's candidates, best first."""
        self.started = True
        parents = self.live
        self.live = []
        width = self._params.width
        for rank, candidate in enumerate(candidates):
            if len(self.live) == width:
                break
            beam = parents[candidate.choice].extended(candidate, self._criteria)
            if beam.finish is None:
                beam.index = len(self.live)
                self.live.append(beam)
            elif rank < width:  # the candidates past these are spares, only there to keep `width` alive
                beam.score /= len(beam.token_ids) ** self._params.length_penalty
                self.finished.append(beam)
        self.finished = sorted(self.finished, key=lambda beam: -beam.score)[:width]
        if self.live and self._can_improve():
            return []
        self.live = []
        self.finished = self.finished[: self._params.n]
        return [
            replace(delta, index=index, score=beam.score if delta.finish else None)
            for index, beam in enumerate(self.finished)
            for delta in beam.deltas
        ]

    def _can_improve(self) -> bool:
        params = self._params
        best = self.live[0]
        if len(self.finished) < params.width:
            return True
        if params.early_stopping is True:
            return False
        length = len(best.token_ids)
        if params.early_stopping == "never" and params.length_penalty > 0:
            if self._criteria.max_tokens is None:
                return True
            length = self._criteria.max_tokens
        return bool(best.score / length**params.length_penalty > self.finished[-1].score)


Search = Choices | BeamSearch


def start_search(request: Request, criteria: StopCriteria, tokenizer: Tokenizer) -> Search:
    params = request.params
    text = TextStream(
        tokenizer,
        stops=params.stop,
        include_stop=params.include_stop_str_in_output,
        skip_special=params.skip_special_tokens,
        markup=request.markup,
    )
    return (BeamSearch if params.use_beam_search else Choices)(params, criteria, text)


def num_candidates(params: SamplingParams, criteria: StopCriteria) -> int:
    """Enough that `width` beams live on even if every beam's likeliest tokens are end ids."""
    return max(2, 1 + len(criteria.end_ids)) * params.width
