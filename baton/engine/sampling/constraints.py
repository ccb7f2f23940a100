"""What a request's settings do to one sequence's next row of logits: bias, penalties, bans and grammar."""

from collections.abc import Iterable, Sequence
from copy import copy

import numpy as np

from baton.engine.sampling.grammar import GrammarCompiler
from baton.engine.sampling.penalties import Penalties
from baton.engine.sampling.routines import Edits
from baton.engine.sampling.sampler import Draw
from baton.models.tokenizer import Tokenizer
from baton.requests.builder import Request


class Constraints:
    """Owns one sequence's penalties and its place in a grammar. Each of a request's sequences has its own fork.

    Everything follows from the sequence's tokens alone, so a handoff or a recovery has no state to carry. A request
    that sets none of these has no `Constraints`: see `_constraints_of` in `baton/engine/backend.py`.
    """

    def __init__(
        self, request: Request, end_ids: frozenset[int], tokenizer: Tokenizer, grammars: GrammarCompiler
    ) -> None:
        params = request.params
        strengths = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        self.penalties = Penalties(request.prompt_ids, *strengths) if strengths != (1, 0, 0) else None
        self.grammar = grammars.start(request) if params.guided_decoding else None
        self._num_prompt_tokens = len(request.prompt_ids)
        self._tokenizer = tokenizer
        self._thought_limit = request.thought_limit
        self._min_tokens = params.min_tokens
        self._end_ids = _ids(end_ids)
        self._allowed = _mask(params.allowed_token_ids) if params.allowed_token_ids else None
        self._bias = None
        if bias := params.logit_bias:
            self._bias = _ids(bias), np.array(list(bias.values()), np.float32)

        # A word has other tokens after a space than at the start of a line.
        spellings = {form for word in params.bad for form in (word, word.lstrip(), " " + word.lstrip()) if form.strip()}
        words = [tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings | set(params.bad)]
        self._banned_ids = _ids({*params.bad_token_ids, *(word[0] for word in words if len(word) == 1)})
        self._bad_words: dict[int, list[list[int]]] = {}  # those of several tokens, by their last token but one
        for word in words:
            if len(word) > 1:
                self._bad_words.setdefault(word[-2], []).append(word)

        has_bans = words or params.bad_token_ids or self._allowed or self._min_tokens
        self.has_edits = bool(has_bans or self._bias or self.grammar or self._thought_limit)

    def fork(self) -> "Constraints":
        forked = copy(self)
        forked.grammar = self.grammar and self.grammar.fork()
        forked.penalties = self.penalties and self.penalties.fork()
        return forked

    def constrain(self, draw: Draw, token_ids: list[int]) -> None:
        """Give a draw the edits and the penalties for the token that follows `token_ids`."""
        if self.has_edits:
            draw.edits = self.edits(token_ids)
        if self.penalties:
            self.penalties.read(token_ids)
            draw.penalties = self.penalties

    def constrain_first(self, draws: list[Draw], prompt_ids: list[int]) -> None:
        """Do the same for the first token of each choice. They share their edits, so a grammar makes only one mask."""
        edits = self.edits(prompt_ids) if self.has_edits else None
        for draw in draws:
            draw.edits = edits
            draw.penalties = self.penalties and self.penalties.fork()

    def edits(self, token_ids: list[int]) -> Edits:
        """Return the bias, the bans and the mask for the token that follows `token_ids`."""
        num_prompt = self._num_prompt_tokens
        allowed = self._allowed
        by_grammar = None
        if self.grammar:
            by_grammar = self.grammar.allowed(token_ids, num_prompt)
            allowed = _both(allowed, by_grammar) if allowed else by_grammar
        banned = [self._banned_ids]
        if words := self._bad_words.get(token_ids[-1]):
            banned.append(_ids(word[-1] for word in words if token_ids[1 - len(word) :] == word[:-1]))
        is_too_short = len(token_ids) - num_prompt < self._min_tokens
        if is_too_short and not (self.grammar and self.grammar.complete):
            banned.append(self._end_ids)
        if limit := self._thought_limit:
            banned.append(_ids(limit.banned(token_ids, num_prompt)))
            forced = limit.forced(token_ids, num_prompt, self._tokenizer)
            if forced is not None and (by_grammar is None or by_grammar[forced >> 3] >> (forced & 7) & 1):
                allowed = _mask([forced])
                banned = []
        return Edits(self._bias, banned, allowed)


def _ids(token_ids: Iterable[int]) -> np.ndarray:
    return np.fromiter(token_ids, np.int64)


def _mask(token_ids: Sequence[int]) -> bytes:
    """Return one bit for each token, up to the highest of these."""
    return np.packbits(np.bincount(_ids(token_ids)) > 0, bitorder="little").tobytes()


def _both(mask: bytes, other: bytes) -> bytes:
    """Return the tokens that both masks allow. A token past a mask's end is not allowed."""
    size = min(len(mask), len(other))
    return (np.frombuffer(mask, np.uint8, size) & np.frombuffer(other, np.uint8, size)).tobytes()
