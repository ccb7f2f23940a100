"""One reply from the workers' streams, joined by (choice, position)."""

from dataclasses import replace

from baton.errors import BatonError
from baton.outputs import ChoiceDelta, LogitRows, Piece, Usage
from baton.requests import Request


class Stitcher:
    """Nothing leaves before the first token, so that a refusal by either worker is still a clean error."""

    def __init__(self, request: Request) -> None:
        self._request, self._params = request, request.params
        self._lengths: dict[int, int] = {}
        self._scores: dict[int, float] = {}  # of the finished choices
        self._held: list[Piece] = []
        self._ranked = self._params.picks_best or self._params.use_beam_search  # known only at the end
        self._num_cached = len(request.prompt_ids)

    def prompt_computed(self, num_cached: int) -> None:
        """A worker computed all but `num_cached` of the prompt's tokens. After a failed transfer, both have."""
        self._num_cached = min(self._num_cached, num_cached)

    def add(self, pieces: list[Piece]) -> list[Piece]:
        """Returns what can be sent now."""
        for piece in pieces:
            if isinstance(piece, ChoiceDelta):
                self._follow(piece)
        self._held += pieces
        if not self._lengths or self._ranked:
            return []
        ready, self._held = self._held, []
        return ready

    def finish(self) -> list[Piece]:
        """What was held back, and then the usage."""
        params = self._params
        # A grammar can leave fewer beams than were asked for.
        expected = max(len(self._lengths), 1) if params.use_beam_search else params.width
        if len(self._scores) != expected:
            raise BatonError("the generation worker ended the reply before every choice had finished")
        returned = sorted(self._scores, key=lambda index: (-self._scores[index], index))[: params.n]
        pieces = self._renumber(returned) if self._ranked else []
        assert params.seed is not None
        num_tokens = sum(self._lengths[index] for index in returned)
        return [*pieces, Usage(len(self._request.prompt_ids), num_tokens, self._num_cached, params.seed)]

    def _follow(self, delta: ChoiceDelta) -> None:
        if delta.position != self._lengths.get(delta.index, 0) or delta.index in self._scores:
            raise BatonError(f"choice {delta.index} got a token out of turn, at position {delta.position}")
        self._lengths[delta.index] = delta.position + len(delta.token_ids)
        if delta.position == 0:
            delta.text = self._request.echo + delta.text
        if delta.finish:
            self._scores[delta.index] = delta.score or 0.0

    def _renumber(self, best: list[int]) -> list[Piece]:
        """Keep the `best` choices, numbered in that order."""
        ranks = {index: rank for rank, index in enumerate(best)}
        pieces: list[Piece] = []
        for piece in self._held:
            if isinstance(piece, ChoiceDelta):
                logprobs = [] if self._params.logprobs is None else piece.logprobs
                pieces += [replace(piece, index=ranks[piece.index], logprobs=logprobs)] if piece.index in ranks else []
            elif isinstance(piece, LogitRows) and piece.choice is not None:
                pieces += [replace(piece, choice=ranks[piece.choice])] if piece.choice in ranks else []
            else:
                pieces.append(piece)
        return pieces
