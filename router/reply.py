"""A request's reply: how the workers' output is stitched into one, and where a front door reads it."""

import asyncio
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from baton.concurrency import Mailbox
from baton.errors import BatonError
from baton.outputs import (
    ChoiceDelta,
    Finish,
    FinishReason,
    LogitRows,
    Piece,
    RoutedExperts,
    Usage,
    WeightsChange,
    join_deltas,
)
from baton.requests.builder import Request
from baton.transport.members import FIRST_VERSION
from baton.transport.transcript import ChoiceTranscript, Transcript, score_of

MAX_BACKLOG_BYTES = 32 * 2**20
# About what Python takes for a piece, and for each number in it.
_PIECE_BYTES = 400
_NUMBER_BYTES = 80


class KnownTokens(NamedTuple):
    """The tokens that one choice has so far."""

    choice: int
    token_ids: "array[int]"
    logprobs: "array[float]"  # one for each token, or none

    def as_delta(self) -> ChoiceDelta:
        return ChoiceDelta(self.choice, 0, self.token_ids.tolist(), logprobs=self.logprobs.tolist())


@dataclass
class Pins:
    """What a reply is tied to once it has begun. A client that resumes the reply at another router sends it back."""

    adapter: str = ""  # its digest
    weights_id: str | None = None  # of the weights that draw the next token; None until the request is admitted
    weights_version: str = FIRST_VERSION  # the name of the weights that drew the first token
    # If an update kept the reply running: for each choice and position, the version that drew from there on.
    weights_changes: dict[int, dict[int, str]] = field(default_factory=dict)
    reply_key: int = 0  # of the arithmetic; 0 allows any worker


class Reply(Mailbox[tuple[int, Piece]]):
    """The pieces of one call's requests, each with the index of its request. A front door reads them."""

    def __init__(self, num_requests: int, call_id: str = "", traceparent: str = "") -> None:
        super().__init__()
        self.call_id = call_id  # its x-request-id
        self.traceparent = traceparent
        self.pins = [Pins() for _ in range(num_requests)]
        self.weights_versions = [FIRST_VERSION] * num_requests  # each is final before its request's first piece
        self.caught_up = asyncio.Event()  # it is clear while the reader is so far behind that the requests should wait
        self.caught_up.set()
        self._backlog_bytes = 0

    def add(self, index: int, pieces: list[Piece]) -> None:
        if self._items:  # the reader has not taken the last ones yet
            self._backlog_bytes += sum(map(_num_bytes, pieces))
            if self._backlog_bytes > MAX_BACKLOG_BYTES:
                self.caught_up.clear()
        self.put([(index, piece) for piece in pieces])

    async def __anext__(self) -> list[tuple[int, Piece]]:
        batch = await super().__anext__()
        self._backlog_bytes = 0
        self.caught_up.set()
        return batch


def _num_bytes(piece: Piece) -> int:
    if isinstance(piece, ChoiceDelta):
        return _PIECE_BYTES + _NUMBER_BYTES * (len(piece.token_ids) + sum(map(len, piece.top_logprobs)))
    if isinstance(piece, LogitRows):
        return _PIECE_BYTES + piece.rows.nbytes
    return _PIECE_BYTES


def _padded_logprobs(choice: ChoiceTranscript) -> "array[float]":
    """Return a logprob for each token, or none.

    A client may resume without its logprobs. Zeros stand in for those, so that the later ones keep their sum.
    """
    num_missing = len(choice.token_ids) - len(choice.logprobs) if choice.logprobs else 0
    return array("d", [0.0]) * num_missing + choice.logprobs


class Stitcher:
    """Makes one request's reply from the output of all the workers that it runs on.

    Nothing leaves before the first token, so that a refusal by either worker is still a clean error. With beams or
    `best_of`, nothing leaves before the end, because only then is it known which choices are the best.
    """

    def __init__(self, request: Request, pins: Pins, resumed: Sequence[KnownTokens] = ()) -> None:
        """`resumed` holds the tokens that the client already has from another router."""
        self._request = request
        self._resumed = resumed
        self._params = request.params
        self._pins = pins
        self.is_ranked = self._params.picks_best or self._params.use_beam_search
        self._start_over()

    def _start_over(self) -> None:
        self._transcript = Transcript()
        self._scores: dict[int, float] = {}  # of the choices that have finished
        self._held: list[Piece] = []
        self._held_deltas: dict[int, list[ChoiceDelta]] = {}  # by choice, in a ranked reply
        self._num_cached = 0 if self._resumed else len(self._request.prompt_ids)
        self.num_tokens = 0  # of all choices together
        self.longest = 0  # the tokens of the longest choice

    def prompt_computed(self, num_cached: int) -> None:
        """Note that a worker computed all but `num_cached` of the prompt's tokens. After a failed transfer, two do."""
        self._num_cached = min(self._num_cached, num_cached)

    def add(self, pieces: list[Piece]) -> list[Piece]:
        """Take a worker's output, and return what can be sent now."""
        for piece in pieces:
            new = self._transcript.add(piece)
            if isinstance(new, ChoiceDelta):
                self._add_delta(new)
            elif new is not None:
                self._held.append(new)
        return self._take_held() if self.num_tokens else []

    def rewind(self) -> list[KnownTokens]:
        """Get ready for another worker, and return the tokens that it should go on from."""
        if self._params.use_beam_search or not self.num_tokens:
            self._start_over()
            return list(self._resumed)
        self._transcript.restart()
        known = {each.choice: each for each in self._resumed}
        for index, choice in self._transcript.choices.items():
            count = len(choice.token_ids)
            if self._params.return_generation_logits:  # rows travel in chunks, and the last chunk died with its worker
                count = min(count, choice.num_logit_rows)
            num_resumed = len(known[index].token_ids) if index in known else 0
            # The client's tokens stand until a worker has gone past them, because one may die while it replays them.
            if count > num_resumed:
                known[index] = KnownTokens(index, choice.token_ids[:count], _padded_logprobs(choice)[:count])
        return list(known.values())

    def change_weights(self, version: str) -> None:
        """Note that this version of the weights draws every choice's next token."""
        for index in range(self._params.width):
            position = len(self._transcript.choices[index].token_ids)
            self._pins.weights_changes.setdefault(index, {})[position] = version

    def abort(self) -> list[Piece]:
        """End every choice where it stands, and return what can be sent now."""
        self.rewind()
        # No worker will replay the client's tokens now. The score, the usage, the changes of weights and a chat's
        # token ids must still count them, whichever gRPC client asks.
        replayed = self.add([known.as_delta() for known in self._resumed])
        num_choices = self._params.n if self._params.use_beam_search else self._params.width
        for index in range(num_choices):
            choice = self._transcript.choices[index]
            if index not in self._scores:
                score = score_of(choice.logprobs)
                last = ChoiceDelta(index, len(choice.token_ids), finish=Finish(FinishReason.ABORT), score=score)
                self._hold(last)
        return replayed + self._take_held()

    def finish(self) -> tuple[list[Piece], Usage]:
        """Return what was held back until the end, and the usage."""
        params = self._params
        choices = self._transcript.choices
        num_expected = params.width
        if params.use_beam_search:  # a grammar can leave fewer beams than were asked for
            begun = {index for index, choice in choices.items() if choice.token_ids}
            num_expected = max(len(begun | self._scores.keys()), 1)
        if len(self._scores) != num_expected:
            raise BatonError("the generation worker ended the reply before every choice had finished")
        best = sorted(self._scores, key=lambda index: (-self._scores[index], index))[: params.n]
        num_tokens = sum(len(choices[index].token_ids) for index in best)
        assert params.seed is not None
        usage = Usage(len(self._request.prompt_ids), num_tokens, self._num_cached if num_tokens else 0, params.seed)
        return self._ranked(best) if self.is_ranked else [], usage

    def _add_delta(self, delta: ChoiceDelta) -> None:
        self.num_tokens += len(delta.token_ids)
        self.longest = max(self.longest, delta.position + len(delta.token_ids))
        if delta.position == 0:
            delta.text = self._request.echo + delta.text
        self._hold(delta)

    def _hold(self, delta: ChoiceDelta) -> None:
        if delta.finish:
            self._scores[delta.index] = delta.score or 0.0
            length = delta.position + len(delta.token_ids)
            changes = self._pins.weights_changes.get(delta.index, {})
            delta.weights_changes = tuple(WeightsChange(at, version) for at, version in changes.items() if at < length)
        if self.is_ranked:
            _add_compactly(self._held_deltas.setdefault(delta.index, []), delta)
        else:
            self._held.append(delta)

    def _take_held(self) -> list[Piece]:
        if self.is_ranked:
            return []
        ready = self._held
        self._held = []
        return ready

    def _ranked(self, best: list[int]) -> list[Piece]:
        """Return the pieces of the `best` choices, numbered in that order."""
        ranks = {index: rank for rank, index in enumerate(best)}
        pieces: list[Piece] = []
        for piece in self._held:
            if not isinstance(piece, LogitRows | RoutedExperts) or piece.choice is None:
                pieces.append(piece)
            elif piece.choice in ranks:
                pieces.append(replace(piece, choice=ranks[piece.choice]))
        for index, rank in ranks.items():
            (whole,) = join_deltas(self._held_deltas[index])
            assert isinstance(whole, ChoiceDelta)
            # The workers send logprobs for the ranking, whether or not the client asked for them.
            logprobs = [] if self._params.logprobs is None else whole.logprobs
            pieces.append(replace(whole, index=rank, logprobs=logprobs))
        return pieces


def _add_compactly(deltas: list[ChoiceDelta], delta: ChoiceDelta) -> None:
    """Join a held choice's deltas a few hundred tokens at a time. A delta for each token would take 400 bytes."""
    if deltas and len(deltas[-1].token_ids) < 256:
        (joined,) = join_deltas([deltas.pop(), delta])
        assert isinstance(joined, ChoiceDelta)
        delta = joined
    deltas.append(delta)
