"""Write a reply's pieces as the JSON of OpenAI's completions."""

import base64
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from baton.outputs import ChoiceDelta, LogitRows, Piece, PromptScores, TopLogprobs, Usage, join_deltas
from baton.requests import Request
from baton.text import Tokenizer
from router.http.parsing import CompletionCall

Json = dict[str, Any]
Scored = tuple[int, float | None, TopLogprobs]  # a token, its logprob and its rivals

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def _tensor(parts: list[np.ndarray]) -> Json:
    rows = np.concatenate(parts)
    return {"dtype": "float32", "shape": rows.shape, "data": base64.b64encode(rows.data).decode()}


class CompletionRenderer:
    """Renders one reply, whole or a chunk at a time."""

    def __init__(self, call: CompletionCall, requests: Sequence[Request], model: str, tokenizer: Tokenizer) -> None:
        self._call, self._requests, self._tokenizer = call, requests, tokenizer
        self._head = {
            "id": f"cmpl-{requests[0].id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_scores: list[list[PromptScores]] = [[] for _ in requests]
        self._offsets: dict[int, int] = {}  # by choice: where its next token's text starts
        self._num_generated = 0
        self._num_cached = 0

    def envelope(self, choices: list[Json], with_usage: bool) -> Json:
        body = self._head | {"choices": choices}
        if with_usage:
            num_prompt = sum(len(request.prompt_ids) for request in self._requests)
            body["usage"] = {
                "prompt_tokens": num_prompt,
                "completion_tokens": self._num_generated,
                "total_tokens": num_prompt + self._num_generated,
                "prompt_tokens_details": {"cached_tokens": self._num_cached},
            }
        return body

    def choices(self, batch: list[tuple[int, Piece]]) -> list[Json]:
        """One entry for each choice that these pieces say something about."""
        by_prompt: dict[int, list[Piece]] = {}
        for number, piece in batch:
            by_prompt.setdefault(number, []).append(piece)
        return [choice for number in sorted(by_prompt) for choice in self._render(number, by_prompt[number])]

    def _render(self, number: int, pieces: list[Piece]) -> list[Json]:
        deltas: dict[int, ChoiceDelta] = {}
        logits: dict[int | None, list[np.ndarray]] = {}
        for piece in join_deltas(pieces) if len(pieces) > 1 else pieces:
            if isinstance(piece, ChoiceDelta):
                deltas[piece.index] = piece
            elif isinstance(piece, LogitRows):
                logits.setdefault(piece.choice, []).append(piece.rows)
            elif isinstance(piece, Usage):
                self._num_cached += piece.cached_tokens
            else:
                self._prompt_scores[number].append(piece)
        choices = {index: self._choice(number, delta) for index, delta in deltas.items()}
        for index, parts in logits.items():
            choice = choices.get(index or 0) or self._choice(number, ChoiceDelta(index or 0, 0))
            choices[index or 0] = choice | {"context_logits" if index is None else "generation_logits": _tensor(parts)}
        return [choices[index] for index in sorted(choices)]

    def _choice(self, number: int, delta: ChoiceDelta) -> Json:
        request, first = self._requests[number], delta.position == 0 and bool(delta.token_ids)
        params, index = request.params, number * request.params.n + delta.index
        self._num_generated += len(delta.token_ids)
        choice: Json = {"index": index, "text": delta.text, "logprobs": None, "finish_reason": None}
        if params.logprobs is not None:
            tokens = self._scored(delta.token_ids, delta.logprobs, delta.top_logprobs)
            echoed = self._prompt(number) if first and params.echo else []
            choice["logprobs"] = self._logprobs(echoed + tokens, params.logprobs > 0)
            hidden = self._tokenizer.special_ids if params.skip_special_tokens else set()
            offsets = self._advance(index, [each[0] for each in echoed], set())
            choice["logprobs"]["text_offset"] = offsets + self._advance(index, delta.token_ids, hidden)
        if first and self._call.params.prompt_logprobs is not None:
            choice["prompt_logprobs"] = [self._alternatives(*token) for token in self._prompt(number)]
        if self._call.return_token_ids:
            choice |= {"token_ids": delta.token_ids} | ({"prompt_token_ids": request.prompt_ids} if first else {})
        if finish := delta.finish:
            choice |= {"finish_reason": finish.label, "stop_reason": finish.stop_reason, "seed": params.seed}
            if delta.score is not None:
                choice["score"] = delta.score
        return choice

    @staticmethod
    def _scored(token_ids: Iterable[int], logprobs: list[float], tops: list[TopLogprobs]) -> list[Scored]:
        finite = [max(logprob, _LOWEST_LOGPROB) for logprob in logprobs]
        return list(zip(token_ids, finite, tops or [{}] * len(finite), strict=False))

    def _prompt(self, number: int) -> list[Scored]:
        prompt_ids = self._requests[number].prompt_ids
        tokens: list[Scored] = [(prompt_ids[0], None, {})]
        for part in self._prompt_scores[number]:
            tokens += self._scored(prompt_ids[part.position :], part.logprobs, part.top_logprobs)
        return tokens

    def _advance(self, index: int, token_ids: list[int], hidden: set[int]) -> list[int]:
        """Where each token starts in its choice's text. A character counts in the token that has its first byte."""
        offsets = [self._offsets.get(index, 0)]
        for token_id in token_ids:
            data = b"" if token_id in hidden else self._tokenizer.token_bytes(token_id)
            offsets.append(offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in data))
        self._offsets[index] = offsets.pop()
        return offsets

    def _logprobs(self, tokens: list[Scored], with_top: bool) -> Json:
        tops = [
            None if logprob is None else {self._name(i): value for i, value in (top | {token_id: logprob}).items()}
            for token_id, logprob, top in (tokens if with_top else ())
        ]
        return {
            "tokens": [self._name(token_id) for token_id, _, _ in tokens],
            "token_logprobs": [logprob for _, logprob, _ in tokens],
            "top_logprobs": tops if with_top else None,
        }

    def _alternatives(self, token_id: int, logprob: float | None, top: TopLogprobs) -> Json | None:
        """A prompt token and its likeliest rivals, in vLLM's form."""
        if logprob is None:
            return None
        ranks = {each: rank for rank, each in enumerate(top, 1)}
        return {
            str(each): {"logprob": value, "rank": ranks.get(each), "decoded_token": self._name(each)}
            for each, value in ({token_id: logprob} | top).items()
        }

    def _name(self, token_id: int) -> str:
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
