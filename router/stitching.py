"""One reply from the workers' streams, joined by (choice, position).

A worker that takes a request over starts each choice from its first token again. What the client already has is
dropped here, after a check that the new worker agrees with it.
"""

from array import array
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from baton.errors import BatonError
from baton.outputs import ChoiceDelta, Finish, FinishReason, LogitRows, Piece, RoutedExperts, Usage, WeightsChange
from baton.requests.builder import Request


class KnownTokens(NamedTuple):
    choice: int
    token_ids: "array[int]"
    logprobs: "array[float]"  # one for each token, or none


@dataclass(slots=True)
class _Choice:
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    num_chars: int = 0
    num_rows: int = 0  # of logits
    score: float | None = None  # set once it has finished
    held: ChoiceDelta | None = None  # of a ranked choice: its deltas so far, as one
    held_texts: list[str] = field(default_factory=list)  # the text of `held`, which is joined at the end
    routed: set[int] = field(default_factory=set)  # the positions of its parts of routed experts
    # How far the current worker has come:
    at_token: int = 0
    at_char: int = 0


def _extend(delta: ChoiceDelta, later: ChoiceDelta) -> None:
    """Add all of a later delta but its text."""
    delta.token_ids += later.token_ids
    delta.logprobs += later.logprobs
    delta.top_logprobs += later.top_logprobs
    delta.finish = later.finish
    delta.score = later.score
    delta.weights_changes = later.weights_changes


class Stitcher:
    """Nothing leaves before the first token, so that a refusal by either worker is still a clean error."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._params = request.params
        self.is_ranked = self._params.picks_best or self._params.use_beam_search  # known only at the end
        self.weights_changes: dict[int, dict[int, str]] = {}  # by choice and position, the version from there on
        self._start_over()

    def _start_over(self) -> None:
        self._choices: dict[int, _Choice] = {}
        self._held: list[Piece] = []
        self._num_cached = len(self._request.prompt_ids)
        self.num_tokens = 0  # of all choices
        self.longest = 0

    def prompt_computed(self, num_cached: int) -> None:
        """A worker computed all but `num_cached` of the prompt's tokens. After a failed transfer, both have."""
        self._num_cached = min(self._num_cached, num_cached)

    def add(self, pieces: list[Piece]) -> list[Piece]:
        """Returns what can be sent now."""
        for piece in pieces:
            if isinstance(piece, ChoiceDelta):
                self._follow(piece)
            elif isinstance(piece, LogitRows) and piece.choice is not None:
                self._follow_rows(piece, self._choice(piece.choice))
            elif isinstance(piece, RoutedExperts) and piece.choice is not None:
                routed = self._choice(piece.choice).routed
                self._held += [] if piece.position in routed else [piece]
                routed.add(piece.position)
            else:
                self._held.append(piece)
        if not self.num_tokens or self.is_ranked:
            return []
        ready = self._held
        self._held = []
        return ready

    def rewind(self) -> list[KnownTokens]:
        """Get ready for another worker. Returns the tokens that it should go on from."""
        if self._params.use_beam_search or not self.num_tokens:
            self._start_over()
        known = []
        for index, choice in self._choices.items():
            choice.at_token = choice.at_char = 0
            count = len(choice.token_ids)
            if self._params.return_generation_logits:  # rows travel in chunks, and the last died with its worker
                count = min(count, choice.num_rows)
            if count:
                known.append(KnownTokens(index, choice.token_ids[:count], choice.logprobs[:count]))
        return known

    def change_weights(self, version: str) -> None:
        """Every choice's next token is drawn by this version."""
        for index in range(self._params.width):
            self.weights_changes.setdefault(index, {})[len(self._choice(index).token_ids)] = version

    def _changes_of(self, index: int) -> tuple[WeightsChange, ...]:
        changes = self.weights_changes.get(index, {}).items()
        return tuple(WeightsChange(*each) for each in changes if each[0] < len(self._choice(index).token_ids))

    def abort(self) -> list[Piece]:
        """End every choice where it stands. Returns what can be sent now."""
        self.rewind()
        for index in range(self._params.n if self._params.use_beam_search else self._params.width):
            if (choice := self._choice(index)).score is None:
                choice.score = sum(choice.logprobs)
                finish = Finish(FinishReason.ABORT)
                score = choice.score if choice.logprobs else None
                last = ChoiceDelta(index, len(choice.token_ids), finish=finish, score=score)
                self._held.append(replace(last, weights_changes=self._changes_of(index)))
        if self.is_ranked:
            return []
        ready = self._held
        self._held = []
        return ready

    def finish(self) -> tuple[list[Piece], Usage]:
        """What was held back, and the usage."""
        params = self._params
        scores = {index: choice.score for index, choice in self._choices.items() if choice.score is not None}
        # A grammar can leave fewer beams than were asked for.
        begun = sum(bool(choice.token_ids) or index in scores for index, choice in self._choices.items())
        if len(scores) != (max(begun, 1) if params.use_beam_search else params.width):
            raise BatonError("the generation worker ended the reply before every choice had finished")
        returned = sorted(scores, key=lambda index: (-scores[index], index))[: params.n]
        assert params.seed is not None
        num_tokens = sum(len(self._choices[index].token_ids) for index in returned)
        usage = Usage(len(self._request.prompt_ids), num_tokens, self._num_cached if num_tokens else 0, params.seed)
        return self._renumber(returned) if self.is_ranked else [], usage

    def _choice(self, index: int) -> _Choice:
        return self._choices.get(index) or self._choices.setdefault(index, _Choice())

    def _follow(self, delta: ChoiceDelta) -> None:
        choice = self._choice(delta.index)
        num_known = len(choice.token_ids)
        stop = delta.position + len(delta.token_ids)
        if delta.position != choice.at_token or (choice.score is not None and stop > num_known):
            raise BatonError(f"choice {delta.index} got a token out of turn, at position {delta.position}")
        num_old_chars = choice.num_chars - choice.at_char
        choice.at_token = stop
        choice.at_char += len(delta.text)
        if num_old := num_known - delta.position:
            if delta.token_ids[:num_old] != choice.token_ids[delta.position : stop].tolist():
                raise BatonError(f"choice {delta.index} cannot be recovered: the new worker drew other tokens")
            if stop < num_known or choice.score is not None:
                return
            lists = {name: getattr(delta, name)[num_old:] for name in ("token_ids", "logprobs", "top_logprobs")}
            delta = replace(delta, position=num_known, **lists)
        delta.text = delta.text[num_old_chars:]
        if not (delta.token_ids or delta.text or delta.finish):
            return
        choice.token_ids.extend(delta.token_ids)
        choice.logprobs.extend(delta.logprobs)
        choice.num_chars += len(delta.text)
        self.num_tokens += len(delta.token_ids)
        self.longest = max(self.longest, stop)
        if delta.position == 0:
            delta.text = self._request.echo + delta.text
        if delta.finish:
            choice.score = delta.score or 0.0
            delta.weights_changes = self._changes_of(delta.index)
        if self.is_ranked:
            choice.held_texts.append(delta.text)
            if choice.held:
                _extend(choice.held, delta)
                return
            choice.held = delta
        self._held.append(delta)

    def _follow_rows(self, piece: LogitRows, choice: _Choice) -> None:
        rows = piece.rows[choice.num_rows - piece.position :]
        if len(rows):
            self._held.append(LogitRows(piece.choice, choice.num_rows, rows))
            choice.num_rows += len(rows)

    def _renumber(self, best: list[int]) -> list[Piece]:
        """Keep the `best` choices, numbered in that order."""
        ranks = {index: rank for rank, index in enumerate(best)}
        for choice in self._choices.values():
            if choice.held:
                choice.held.text = "".join(choice.held_texts)
        pieces: list[Piece] = []
        for piece in self._held:
            if isinstance(piece, ChoiceDelta):
                logprobs = [] if self._params.logprobs is None else piece.logprobs
                pieces += [replace(piece, index=ranks[piece.index], logprobs=logprobs)] if piece.index in ranks else []
            elif isinstance(piece, LogitRows | RoutedExperts) and piece.choice is not None:
                pieces += [replace(piece, choice=ranks[piece.choice])] if piece.choice in ranks else []
            else:
                pieces.append(piece)
        return pieces
