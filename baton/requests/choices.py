"""A choice of a reply: its tokens, its text, and what ends it.

`StopCriteria` is the one judge of whether a token ends a choice. A `Search` takes samples, has them judged, and says
which choices live on. None of this knows a model, so a generation worker judges a handoff before its engine hears of
the request.
"""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field

from baton.models.tokenizer import Tokenizer
from baton.outputs import ChoiceDelta, Finish, FinishReason, Sample
from baton.requests.builder import Request
from baton.requests.markers import start_of_piece
from baton.requests.markup import NO_MARKUP, Markup, Masker


@dataclass(slots=True)
class TextStream:
    """One sequence's generated text, cut at the first stop string. A shallow copy forks it."""

    tokenizer: Tokenizer
    stops: Sequence[str] = ()
    include_stop: bool = False
    skip_special: bool = True
    markup: Markup = NO_MARKUP  # stop strings pass it by, except those that have a marker
    _half_character: bytes = field(init=False, default=b"")
    _unsent: str = field(init=False, default="")
    _content: str = field(init=False, default="")  # the start of `_unsent`, with its markup masked
    _num_early: int = field(init=False, default=0)  # letters of `_unsent` that came before `min_tokens`
    _initials: frozenset[str] = field(init=False)  # of the stop strings; a text without these needs no search
    _content_stops: list[str] = field(init=False)  # these are looked for in `_content`
    _other_stops: list[str] = field(init=False)  # and these in `_unsent`
    _masker: Masker | None = field(init=False)

    def __post_init__(self) -> None:
        masker = self.markup.new_masker() if self.stops else None
        self._initials = frozenset(stop[0] for stop in self.stops)
        self._content_stops = [stop for stop in self.stops if masker and not self.markup.has_marker(stop)]
        self._other_stops = [stop for stop in self.stops if stop not in self._content_stops]
        self._masker = masker if self._content_stops else None

    @classmethod
    def of(cls, request: Request, tokenizer: Tokenizer) -> "TextStream":
        params = request.params
        return cls(
            tokenizer,
            stops=params.stop,
            include_stop=params.include_stop_str_in_output,
            skip_special=params.skip_special_tokens,
            markup=request.markup,
        )

    def push(self, token_id: int, may_stop: bool = True) -> str | None:
        """Add a token. Return the stop string that ends the text with it, if any."""
        if self.skip_special and token_id in self.tokenizer.special_ids and token_id not in self.markup.marker_ids:
            return None
        data = self._half_character + self.tokenizer.token_bytes(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._half_character = data[used:]
        if not self.stops:
            self._unsent += text
            return None
        if not may_stop:
            self._num_early = len(self._unsent) + len(text)
        return self._watch(text, final=False)

    def end(self) -> str | None:
        """Say that no more text comes. What might have led up to a marker is content then, and may hold a stop."""
        return self._watch("", final=True) if self._masker else None

    def take(self, final: bool) -> str:
        """Return the text that can be sent: all of it at the end, and until then what can start no stop string."""
        text = self._unsent
        if final:
            text += self._half_character.decode(errors="replace")
            self._half_character = b""
        if not self.stops:
            self._unsent = ""
            return text
        cut = len(text)
        if not final:
            if not self._initials.isdisjoint(text):
                cut = start_of_piece(text, self._other_stops)
            if self._content_stops:
                cut = min(cut, start_of_piece(self._content, self._content_stops))
            self._num_early = max(self._num_early - cut, 0)
        self._unsent = text[cut:]
        self._content = self._content[cut:]
        return text[:cut]

    def _watch(self, text: str, final: bool) -> str | None:
        num_old = len(self._unsent)
        self._unsent += text
        if not self._masker and self._initials.isdisjoint(self._unsent):
            return None
        found = _matches(self._unsent, max(num_old, self._num_early), self._other_stops)
        if self._masker:
            num_old = len(self._content)
            self._masker, masked = self._masker.add(text, final)
            self._content += masked
            found += _matches(self._content, max(num_old, self._num_early), self._content_stops)
        if not found:
            return None
        start, stop = min(found)
        self._half_character = b""
        self._unsent = self._unsent[: start + len(stop) if self.include_stop else start]
        return stop


def _matches(text: str, num_old: int, stops: Sequence[str]) -> list[tuple[int, str]]:
    """Return each stop string that ends after the text's first `num_old` letters, and where it starts."""
    return [(at, stop) for stop in stops if (at := text.find(stop, max(num_old - len(stop) + 1, 0))) >= 0]


@dataclass(frozen=True)
class StopCriteria:
    end_ids: frozenset[int]
    max_tokens: int | None
    min_tokens: int
    stop_sequences: tuple[list[int], ...]

    @classmethod
    def of(cls, request: Request, model_end_ids: frozenset[int], max_model_len: int | None) -> "StopCriteria":
        params = request.params
        return cls(
            end_ids=frozenset(params.stop_token_ids).union(() if params.ignore_eos else model_end_ids),
            max_tokens=params.max_tokens if max_model_len is None else request.max_new_tokens(max_model_len),
            min_tokens=params.min_tokens,
            stop_sequences=tuple(map(list, params.stop_token_sequences)),
        )

    def judge(self, token_ids: list[int], text: TextStream) -> Finish | None:
        """Judge the newest generated token, and add it to the text. A handed-off token is like any other."""
        token_id = token_ids[-1]
        if token_id in self.end_ids:
            if finish := _stop_at_end(text):
                return finish
            if text.include_stop:
                text.push(token_id, may_stop=False)
            return Finish(FinishReason.END_ID, token_id)
        may_stop = len(token_ids) >= self.min_tokens
        # A stop string is cut from the text, so it counts even on the last allowed token.
        if (stop := text.push(token_id, may_stop)) is not None:
            return Finish(FinishReason.STOP_WORDS, stop)
        if self.max_tokens is not None and len(token_ids) >= self.max_tokens:
            return _stop_at_end(text) or Finish(FinishReason.LENGTH)
        for sequence in self.stop_sequences:
            if may_stop and token_ids[-len(sequence) :] == sequence:
                return _stop_at_end(text) or Finish(FinishReason.STOP_WORDS, tuple(sequence))
        return None


def _stop_at_end(text: TextStream) -> Finish | None:
    """A stop string that waited to see whether a call follows takes effect when the text ends."""
    stop = text.end()
    return None if stop is None else Finish(FinishReason.STOP_WORDS, stop)


@dataclass(slots=True)
class Choice:
    index: int
    text: TextStream
    token_ids: list[int] = field(default_factory=list)
    score: float = 0.0
    finish: Finish | None = None

    def add(self, token_id: int, criteria: StopCriteria) -> ChoiceDelta:
        """Judge the next token, and return what can be sent. Every running stream calls this in every step."""
        position = len(self.token_ids)
        self.token_ids.append(token_id)
        self.finish = finish = criteria.judge(self.token_ids, self.text)
        return ChoiceDelta(self.index, position, [token_id], self.text.take(finish is not None), [], [], finish)

    def accept(self, sample: Sample, criteria: StopCriteria) -> ChoiceDelta:
        """Do the same for a token that may have logprobs."""
        delta = self.add(sample.token_id, criteria)
        if sample.logprob is not None:
            self.score += sample.logprob
            delta.logprobs.append(sample.logprob)
            delta.score = self.score if self.finish else None
        if sample.top_logprobs is not None:
            delta.top_logprobs.append(sample.top_logprobs)
        return delta

    def replay(self, token_ids: list[int], logprobs: list[float], criteria: StopCriteria) -> ChoiceDelta:
        """Accept known tokens, up to one that finishes the choice, and return them as one delta."""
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


class Search(ABC):
    """All that a request has generated so far: independent choices, or the beams of `beams.py`."""

    criteria: StopCriteria

    @property
    @abstractmethod
    def live(self) -> Sequence[Choice]:
        """These choices go on."""

    @property
    @abstractmethod
    def started(self) -> bool:
        """This is true once the search has had its first tokens."""

    @abstractmethod
    def advance(self, samples: list[Sample]) -> list[ChoiceDelta]:
        """Judge new tokens, and return what can be sent of them."""


class IndependentChoices(Search):
    """Choices that are each sampled for themselves."""

    def __init__(self, request: Request, criteria: StopCriteria, tokenizer: Tokenizer) -> None:
        text = TextStream.of(request, tokenizer)
        self.criteria = criteria
        self.choices = [Choice(index, copy(text)) for index in range(request.params.width)]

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
