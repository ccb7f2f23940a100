"""Structured output, through llguidance."""

import json
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import llguidance
from llguidance import LLMatcher, LLTokenizer

from baton.errors import InvalidRequestError
from baton.models.description import ModelDescription
from baton.params import GuidedDecoding
from baton.requests.builder import Request

# llguidance recurses once for each rule or $ref in a chain, which overflows a usual stack within the
# limits on a grammar. Only the part that is used takes memory.
STACK_BYTES = 2**29
_NUM_CACHED = 32
_HOW_TO_RELAX = 'with "strict": false beside a schema, what cannot be enforced of it is skipped'

# With free whitespace, a model can pad a value for ever. A schema's "x-guidance" key overrides this.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class Grammar:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher, end_ids: list[int], num_consumed: int = 0) -> None:
        """The matcher knows only the first end id, as llguidance 0.7 takes no more."""
        self._end_ids = end_ids
        self._matcher = matcher
        self._num_consumed = num_consumed

    def fork(self, more_end_ids: Sequence[int] = ()) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), [*self._end_ids, *more_end_ids], self._num_consumed)

    def allowed(self, token_ids: list[int], num_prompt_tokens: int) -> bytes:
        """Return a bit for each token that may come next. Generated tokens are consumed once, whoever drew them."""
        self._consume(token_ids, num_prompt_tokens)
        mask = self._matcher.compute_bitmask()
        self.check()
        first, *others = self._end_ids
        if not (others and mask[first >> 3] >> (first & 7) & 1):
            return mask
        ending = bytearray(mask)
        for end_id in others:
            ending[end_id >> 3] |= 1 << (end_id & 7)
        return bytes(ending)

    def forced(self, token_ids: list[int], num_prompt_tokens: int) -> list[int]:
        """Return the tokens that the grammar alone decides from here on."""
        self._consume(token_ids, num_prompt_tokens)
        return self._matcher.compute_ff_tokens()

    def _consume(self, token_ids: list[int], num_prompt_tokens: int) -> None:
        if unseen := token_ids[num_prompt_tokens + self._num_consumed :]:
            self._matcher.consume_tokens(unseen)
            self._num_consumed += len(unseen)

    def skip(self, token_ids: list[int]) -> bool:
        """Consume tokens of the prompt. If they do not fit, it returns False and is of no further use."""
        return self._matcher.consume_tokens(token_ids)

    @property
    def complete(self) -> bool:
        """This is true if only an end id may follow."""
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequestError(f"guided_decoding: {self._matcher.get_error().split('<state>')[0].strip()}")


class GrammarCompiler:
    """Compiling can take long. It releases the GIL, so call it from a thread."""

    def __init__(self, model: ModelDescription) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled = lru_cache(_NUM_CACHED)(self._compile)

    def start(self, request: Request) -> Grammar:
        """Return the request's grammar, past the part of the answer that is in the prompt."""
        guide = request.params.guided_decoding
        assert guide
        stop_ids = request.params.stop_token_ids
        if request.begun:
            grammar = self.compile(guide, stop_ids)
            if grammar.skip(self._get_tokenizer().tokenize_str(request.begun)):
                return grammar
            if request.begun_must_fit:
                raise InvalidRequestError("the final message, which the reply continues, does not fit guided_decoding")
        return self.compile(guide, stop_ids)

    def compile(self, guide: GuidedDecoding, stop_ids: Sequence[int] = ()) -> Grammar:
        """Wherever the grammar lets the model end, it may also end on one of `stop_ids`."""
        pristine = self._compiled(guide)
        with self._lock:
            return pristine.fork(stop_ids)

    def _compile(self, guide: GuidedDecoding) -> Grammar:
        try:
            grammar = Grammar(
                LLMatcher(self._get_tokenizer(), _source(guide), log_level=0), sorted(self._model.end_ids)
            )
        except ValueError as error:
            raise InvalidRequestError(f"guided_decoding: {error}") from error
        try:
            grammar.allowed([], 0)  # the first mask is the dearest, and finds what compiling did not
        except InvalidRequestError as error:
            if guide.json or "%json" in (guide.grammar or ""):
                raise InvalidRequestError(f"{error!s:.400}; {_HOW_TO_RELAX}") from None
            raise
        return grammar

    def _get_tokenizer(self) -> LLTokenizer:
        model = self._model
        if not model.end_ids:
            raise ValueError("the model has no end id to finish a grammar with")
        with self._lock:
            if self._tokenizer is None:
                vocab_size = model.architecture.vocab_size
                self._tokenizer = LLTokenizer(model.tokenizer_json, vocab_size, min(model.end_ids))
            return self._tokenizer


def _source(guide: GuidedDecoding) -> str:
    if guide.regex:
        return LLMatcher.grammar_from_regex(guide.regex)
    if guide.choice:
        return LLMatcher.grammar_from_lark(
            "start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in guide.choice)
        )
    if guide.grammar:
        return llguidance.grammar_from("grammar", guide.grammar)
    return LLMatcher.grammar_from_json_schema(guide.json or {"type": "object"}, defaults=_JSON_STYLE)
