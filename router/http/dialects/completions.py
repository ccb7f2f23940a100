"""OpenAI's completions: the body of a request, and the JSON of its reply.

Chat completions have the same sampling fields and the same list of choices, so `chat_completions.py` builds on this.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from baton import checks, params
from baton.checks import MAX_PROMPT_LENGTH, Check, allowing, boolean, ignored, integer, one_of, record, text
from baton.errors import BatonError, InvalidRequestError
from baton.outputs import (
    ChoiceDelta,
    Finish,
    FinishReason,
    LogitRows,
    NumberedPieces,
    Piece,
    RoutedExperts,
    Usage,
    join_deltas,
)
from baton.params import GuidedDecoding, SamplingParams
from baton.requests.builder import Request
from baton.router.http.dialects.logprobs import LogprobWriter, check_prompt_logprobs
from baton.router.http.replies import Json, encode, error_body, tensor_json
from baton.router.intake.intake import Intake

MAX_SEQUENCES = 1024  # in one call: its prompts times their choices

_GUIDE_KINDS = ("json", "regex", "choice", "grammar")  # vLLM's older fields, such as guided_json, are named for these
# Other servers' names for the fields of `SamplingParams`.
_ALIASES = {
    "bad_words": "bad",
    "max_completion_tokens": "max_tokens",
    "structured_outputs": "guided_decoding",
    "response_format": "guided_decoding",
    **{f"guided_{kind}": "guided_decoding" for kind in _GUIDE_KINDS},
}
# These fields cannot change the answer, so they are accepted and ignored.
HINTS = (
    "prediction",
    "verbosity",
    "prompt_cache_options",
    "request_id",
    "guided_decoding_backend",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)

_json_schema = record(
    {"name": ignored, "description": ignored, "schema": params.JSON_SCHEMA, "strict": boolean}, ("schema",)
)
_format_fields = record({"type": one_of("text", "json_object", "json_schema"), "json_schema": _json_schema}, ("type",))


@allowing(**_format_fields.schema)
def _response_format(name: str, value: Any) -> GuidedDecoding | None:
    form = _format_fields(name, value)
    if (form["type"] == "json_schema") != ("json_schema" in form):
        raise InvalidRequestError(f"{name}.json_schema and the type json_schema go together")
    if form["type"] == "json_schema":
        given = form["json_schema"]
        return GuidedDecoding(json=given["schema"], strict=given.get("strict", False))
    if form["type"] == "json_object":
        return GuidedDecoding(json_object=True)
    return None


def _guide_of_kind(kind: str) -> Check[GuidedDecoding]:
    check = params.GUIDE_CHECKS[kind]
    return Check(lambda name, value: GuidedDecoding(**{kind: check(name, value)}), check.schema)


_one_prompt = checks.string_or(text(MAX_PROMPT_LENGTH), checks.token_ids(MAX_PROMPT_LENGTH, 1)).schema


@allowing(anyOf=[_one_prompt, {"type": "array", "items": _one_prompt, "minItems": 1, "maxItems": MAX_SEQUENCES}])
def _prompts(name: str, value: Any) -> list[Any]:
    """Return a list of prompts, even for one. Each prompt is checked later, when its request is built."""
    has_several = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if has_several else [value]


MODEL_NAME = text(4096)
SHARED_FIELDS: dict[str, Check[Any]] = {
    **params.CHECKS,
    **{alias: params.CHECKS[name] for alias, name in _ALIASES.items()},
    **dict.fromkeys(HINTS, ignored),
    "response_format": _response_format,
    **{f"guided_{kind}": _guide_of_kind(kind) for kind in _GUIDE_KINDS},
    "model": MODEL_NAME,
    "stream": boolean,
    "stream_options": record(
        {"include_usage": boolean, "continuous_usage_stats": boolean, "include_obfuscation": ignored}
    ),
    "return_token_ids": boolean,
    "return_tokens_as_token_ids": boolean,
}
REQUEST = record({"prompt": _prompts, **SHARED_FIELDS, "max_tokens": integer(0)}, ("prompt",))


@dataclass(frozen=True, kw_only=True)
class CompletionOptions:
    """All that a completion or a chat completion asks for, apart from its prompts or its messages."""

    model: str | None
    params: SamplingParams
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    names_tokens_by_id: bool
    prompt_only: bool = False  # `max_tokens` was 0, so one token is generated and then dropped
    custom_tools: frozenset[str] = frozenset()  # the names of a chat's custom tools

    @classmethod
    def of(cls, given: Json, **others: Any) -> "CompletionOptions":
        """Read the fields that have passed the checks in `SHARED_FIELDS`."""
        settings = {name: value for name, value in given.items() if name in params.FIELD_NAMES}
        for alias, name in _ALIASES.items():
            if alias not in given:
                continue
            if name in settings and settings[name] != given[alias]:
                raise checks.FieldError(f"{alias} and {name} disagree", alias)
            settings[name] = given[alias]
        stream_options = given.get("stream_options", {})
        return cls(
            model=given.get("model"),
            params=SamplingParams(**settings),
            stream=given.get("stream", False),
            include_usage=stream_options.get("include_usage", False),
            continuous_usage=stream_options.get("continuous_usage_stats", False),
            return_token_ids=given.get("return_token_ids", False),
            names_tokens_by_id=given.get("return_tokens_as_token_ids", False),
            **others,
        )


def parse(content: Any) -> tuple[CompletionOptions, list[Any]]:
    """Check a body, and return its options and its prompts."""
    given = REQUEST("", content)
    prompt_only = given.get("max_tokens") == 0
    if prompt_only:
        if not given.get("echo") or given.get("return_generation_logits"):
            raise checks.FieldError("max_tokens may be 0 only with echo, and without generation logits", "max_tokens")
        given["max_tokens"] = 1
    options = CompletionOptions.of(given, prompt_only=prompt_only)
    prompts = given["prompt"]
    if len(prompts) * options.params.width > MAX_SEQUENCES:
        raise InvalidRequestError(f"the number of prompts times n or best_of must be at most {MAX_SEQUENCES}")
    return options, prompts


async def build(intake: Intake, parsed: tuple[CompletionOptions, list[Any]], size: int) -> "CompletionRenderer":
    options, prompts = parsed
    requests = await intake.build(prompts, options.params, options.stream, options.model)
    if requests[0].params.prompt_logprobs is not None:
        check_prompt_logprobs(requests, num_copies=options.params.n)  # every choice repeats them
    return CompletionRenderer(options, requests, intake, id_prefix="cmpl", kind="text_completion")


class ChoiceRenderer(ABC):
    """Renders a reply that has a list of `choices`, whole or a chunk at a time. It is a `sending.Renderer`.

    A call with several prompts has a request for each, and a `number` says which of them is meant. With `n` = 2,
    choice 1 of request 3 has the index 3 * 2 + 1 = 7.
    """

    names_events = False

    def __init__(
        self, options: CompletionOptions, requests: Sequence[Request], intake: Intake, *, id_prefix: str, kind: str
    ) -> None:
        self.streams = options.stream
        self.requests = requests
        self._options = options
        self._tokenizer = intake.tokenizer
        self._head = {
            "id": f"{id_prefix}-{requests[0].id}",
            "object": kind,
            "created": int(time.time()),
            "model": requests[0].adapter_name or intake.info.model,
        }
        self._usages: list[Usage] = []
        self._num_prompt_tokens = sum(len(request.prompt_ids) for request in requests)
        self._num_generated = 0
        self._has_plain_chunks = len(requests) == 1 and options.params.logprobs is None and not options.return_token_ids
        self._chunk_start = ""  # the text that every plain chunk starts with, once the first has been written

    def whole(self, batch: NumberedPieces, versions: Sequence[str]) -> Json:
        return self._body(self._choices(batch), versions, with_usage=True, is_last=True)

    def events(self, batch: NumberedPieces, versions: Sequence[str]) -> Iterator[Json]:
        for choice in self._choices(batch):
            yield self._body([choice], versions, with_usage=self._options.continuous_usage)

    def text_events(self, delta: ChoiceDelta, version: str) -> str | None:
        if not self._has_plain_chunks:
            return None
        if not self._chunk_start:
            head = encode(self._head | {"weights_version": version}).removesuffix("}")
            self._chunk_start = f'data: {head},"choices":[{{"index":'
        self._num_generated += len(delta.token_ids)
        member = self._text_member(delta)
        usage = f',"usage":{encode(self._usage())}' if self._options.continuous_usage else ""
        return f'{self._chunk_start}{delta.index},"logprobs":null,"finish_reason":null,{member}}}]{usage}}}\n\n'

    def last_events(self, versions: Sequence[str]) -> Iterator[Json]:
        if self._options.include_usage or self._options.params.return_timeline:
            yield self._body([], versions, with_usage=self._options.include_usage, is_last=True)

    def ping(self) -> Iterator[Json]:
        """These dialects have no event for a ping."""
        return iter(())

    def failure(self, error: BatonError) -> Iterator[Json]:
        yield error_body(error)

    @abstractmethod
    def _shown(self, number: int, pieces: list[Piece]) -> list[Piece]:
        """Return one request's pieces as the client is to see them."""

    @abstractmethod
    def _fill(self, choice: Json, number: int, delta: ChoiceDelta, is_first: bool) -> None:
        """Add the delta's text and logprobs to its entry in `choices`."""

    @abstractmethod
    def _text_member(self, delta: ChoiceDelta) -> str:
        """Return, as JSON, the key and the value that `_fill` would add for a delta that has only text."""

    @cached_property
    def _logprobs(self) -> LogprobWriter:
        return LogprobWriter(self.requests, self._tokenizer, self._options.names_tokens_by_id)

    def _body(self, choices: list[Json], versions: Sequence[str], *, with_usage: bool, is_last: bool = False) -> Json:
        numbers = [choice["index"] // self._options.params.n for choice in choices]
        # The prompts of one call can run on either side of a weight update, so each choice names its own version.
        if len(versions) > 1:
            for choice, number in zip(choices, numbers, strict=True):
                choice["weights_version"] = versions[number]
        body = self._head | {"weights_version": versions[numbers[0] if numbers else 0], "choices": choices}
        if with_usage:
            body["usage"] = self._usage()
        if is_last and self._options.params.return_timeline:
            body["timeline"] = [asdict(span) for usage in self._usages for span in usage.timeline]
        return body

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_generated,
            "total_tokens": self._num_prompt_tokens + self._num_generated,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in self._usages)},
        }

    def _choices(self, batch: NumberedPieces) -> list[Json]:
        """Return one entry for each choice that these pieces say something about."""
        by_request: dict[int, list[Piece]] = {}
        for number, piece in batch:
            by_request.setdefault(number, []).append(piece)
        choices = []
        for number in sorted(by_request):
            choices += self._choices_of_request(number, by_request[number])
        return choices

    def _choices_of_request(self, number: int, pieces: list[Piece]) -> list[Json]:
        deltas: dict[int, ChoiceDelta] = {}
        # The keys are a choice and the name of its field. The prompt's tensors go with choice 0.
        tensors: dict[tuple[int, str], list[np.ndarray]] = {}
        for piece in self._shown(number, join_deltas(pieces)):
            if isinstance(piece, ChoiceDelta):
                deltas[piece.index] = piece
            elif isinstance(piece, LogitRows):
                name = "context_logits" if piece.choice is None else "generation_logits"
                tensors.setdefault((piece.choice or 0, name), []).append(piece.rows)
            elif isinstance(piece, RoutedExperts):
                name = "prompt_routed_experts" if piece.choice is None else "routed_experts"
                tensors.setdefault((piece.choice or 0, name), []).append(piece.experts)
            elif isinstance(piece, Usage):
                self._usages.append(piece)
            else:
                self._logprobs.add_prompt_scores(number, piece)
        choices = {index: self._choice(number, delta) for index, delta in deltas.items()}
        for (index, name), parts in tensors.items():
            if index not in choices:
                choices[index] = self._choice(number, ChoiceDelta(index, 0))
            choices[index][name] = tensor_json(parts)
        return [choices[index] for index in sorted(choices)]

    def _choice(self, number: int, delta: ChoiceDelta) -> Json:
        request = self.requests[number]
        is_first = delta.position == 0 and bool(delta.token_ids or delta.finish)
        self._num_generated += len(delta.token_ids)
        choice: Json = {"index": number * request.params.n + delta.index, "logprobs": None, "finish_reason": None}
        self._fill(choice, number, delta, is_first)
        if self._options.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if is_first:
                choice["prompt_token_ids"] = request.prompt_ids
        if delta.finish:
            choice["finish_reason"] = delta.finish.label
            choice["stop_reason"] = delta.finish.stop_reason
            choice["seed"] = request.params.seed
            if delta.score is not None:
                choice["score"] = delta.score
            if delta.weights_changes:
                choice["weights_changes"] = [change._asdict() for change in delta.weights_changes]
        return choice


class CompletionRenderer(ChoiceRenderer):
    def _shown(self, number: int, pieces: list[Piece]) -> list[Piece]:
        if not self._options.prompt_only:
            return pieces
        echo = self.requests[number].echo
        finish = Finish(FinishReason.LENGTH)
        return [
            ChoiceDelta(piece.index, 0, text=echo, finish=finish) if isinstance(piece, ChoiceDelta) else piece
            for piece in pieces
        ]

    def _fill(self, choice: Json, number: int, delta: ChoiceDelta, is_first: bool) -> None:
        choice["text"] = delta.text
        if is_first and self._options.params.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(number)
        if self._options.params.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_completion(number, delta, is_first)

    def _text_member(self, delta: ChoiceDelta) -> str:
        return f'"text":{encode(delta.text)}'
