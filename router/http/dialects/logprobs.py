"""Logprobs, in the forms that OpenAI's completions and chat completions have them, and vLLM's for a prompt.

A reply can have millions of them. So the long lists here are generators, which the encoder reads as the reply leaves.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from baton.errors import InvalidRequestError
from baton.models.tokenizer import TextCursor, Tokenizer
from baton.outputs import LOWEST_LOGPROB, ChoiceDelta, PromptScores, TopLogprobs
from baton.requests.builder import Request
from baton.router.http.replies import Json

MAX_PROMPT_LOGPROBS = 2**22  # in one reply


class _ScoredToken(NamedTuple):
    token_id: int
    logprob: float | None  # None for a prompt's first token, which the model does not predict
    top: TopLogprobs


def token_name(tokenizer: Tokenizer, token_id: int) -> str:
    """Return a token's text. A token that has no text, or only a part of a character, gets a name as in vLLM."""
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def check_prompt_logprobs(requests: Sequence[Request], num_copies: int) -> None:
    """Refuse a reply that would be too large, if it has each prompt's logprobs `num_copies` times."""
    params = requests[0].params
    num_tokens = sum(len(request.prompt_ids) for request in requests)
    per_token = 1 + max(params.prompt_logprobs or 0, params.logprobs or 0)
    num_logprobs = num_tokens * num_copies * per_token
    if num_logprobs > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"the reply would have {num_logprobs} prompt logprobs, and the limit is {MAX_PROMPT_LOGPROBS}"
        )


class LogprobWriter:
    """Writes the logprobs of one reply. A `number` says which of the reply's requests is meant."""

    def __init__(self, requests: Sequence[Request], tokenizer: Tokenizer, names_tokens_by_id: bool) -> None:
        self._requests = requests
        self._tokenizer = tokenizer
        self._names_tokens_by_id = names_tokens_by_id
        self._prompt_scores: list[list[PromptScores]] = [[] for _ in requests]
        self._cursors: dict[tuple[int, int], TextCursor] = {}  # by request and choice

    def add_prompt_scores(self, number: int, scores: PromptScores) -> None:
        self._prompt_scores[number].append(scores)

    def for_prompt(self, number: int) -> Iterator[Json | None]:
        """Return vLLM's `prompt_logprobs`: each token of the prompt, with the likeliest tokens at its position."""
        return (self._ranked(token) for token in self._prompt_tokens(number))

    def for_completion(self, number: int, delta: ChoiceDelta, is_first: bool) -> Json:
        """Return a completion's `logprobs`. With `echo`, a choice's first delta has those of the prompt too."""
        request = self._requests[number]
        echoed = list(self._prompt_tokens(number)) if is_first and request.params.echo else []
        tokens = [*echoed, *_scored(delta.token_ids, delta.logprobs, delta.top_logprobs)]
        if (number, delta.index) not in self._cursors:
            self._cursors[number, delta.index] = TextCursor(self._tokenizer, start=len(request.echo))
        hidden_ids = self._tokenizer.special_ids if request.params.skip_special_tokens else set()
        offsets = self._cursors[number, delta.index].advance(delta.token_ids, hidden_ids)
        return {
            "tokens": [self._name(token.token_id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": (self._by_name(token) for token in tokens),
            "text_offset": [*request.echo_offsets[: len(echoed)], *offsets],
        }

    def for_chat(self, delta: ChoiceDelta) -> Json:
        """Return a chat completion's `logprobs`."""
        tokens = _scored(delta.token_ids, delta.logprobs, delta.top_logprobs)
        return {"content": (self._chat_entry(token) for token in tokens)}

    def _prompt_tokens(self, number: int) -> Iterator[_ScoredToken]:
        prompt_ids = self._requests[number].prompt_ids
        yield _ScoredToken(prompt_ids[0], None, {})
        for scores in self._prompt_scores[number]:
            token_ids = prompt_ids[scores.position : scores.position + len(scores.logprobs)]
            yield from _scored(token_ids, scores.logprobs, scores.top_logprobs)

    def _ranked(self, token: _ScoredToken) -> Json | None:
        if token.logprob is None:
            return None
        ranks = {token_id: rank for rank, token_id in enumerate(token.top, start=1)}
        return {
            str(token_id): {"logprob": logprob, "rank": ranks.get(token_id), "decoded_token": self._name(token_id)}
            for token_id, logprob in ({token.token_id: token.logprob} | token.top).items()
        }

    def _by_name(self, token: _ScoredToken) -> Json | None:
        if token.logprob is None:
            return None
        logprobs = token.top | {token.token_id: token.logprob}
        return {self._name(token_id): logprob for token_id, logprob in logprobs.items()}

    def _chat_entry(self, token: _ScoredToken) -> Json:
        entry = self._with_bytes(token.token_id, token.logprob)
        entry["top_logprobs"] = [self._with_bytes(token_id, logprob) for token_id, logprob in token.top.items()]
        return entry

    def _with_bytes(self, token_id: int, logprob: float | None) -> Json:
        return {"token": self._name(token_id), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token_id))}

    def _name(self, token_id: int) -> str:
        if self._names_tokens_by_id:
            return f"token_id:{token_id}"
        return token_name(self._tokenizer, token_id)


def _scored(token_ids: Iterable[int], logprobs: list[float], tops: list[TopLogprobs]) -> Iterator[_ScoredToken]:
    """`tops` is empty if the request asked for no alternatives."""
    for token_id, logprob, top in zip(token_ids, logprobs, tops or repeat({}), strict=False):
        yield _ScoredToken(token_id, max(logprob, LOWEST_LOGPROB), top)
