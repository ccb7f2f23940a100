"""The settings of a request. Making one validates it, whichever entry point it came from."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal

from baton import checks
from baton.checks import (
    Check,
    allowing,
    boolean,
    integer,
    many,
    number,
    one_of,
    refuse,
    text,
    texts,
    token_ids,
)
from baton.errors import InvalidRequestError

Prompt = str | Sequence[int]

MAX_CHOICES = 128
MAX_BEAMS = 32
MAX_TOP_LOGPROBS = 20
MAX_GRAMMAR_LENGTH = 500_000
MAX_GRAMMAR_RULES = 2000  # compiling a chain of rules takes time that grows faster than its length
MAX_BIASES = 4096
_GREEDY_BELOW = 1e-6  # a temperature so low that dividing by it could overflow

_token_id = integer(0)
_bias = number(-100, 100)
_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p")  # a beam search has no use for these
_any_64_bits = integer(-(2**63), 2**64 - 1)
_RULE = re.compile(r"^[^\n:\"/|]+:", re.MULTILINE)


class _Unset:
    """Marks a default that the server may replace with its own. The mark survives `dataclasses.replace`."""


class _UnsetFloat(_Unset, float):
    pass


class _UnsetInt(_Unset, int):
    pass


def _checked(default: Any, check: Check[Any]) -> Any:
    """Declare a field of a dataclass, with the check that its value must pass."""
    return field(default=default, metadata={"check": check})


@cache
def _defaults_and_checks(settings: type) -> list[tuple[str, Any, Check[Any]]]:
    return [(each.name, each.default, each.metadata["check"]) for each in fields(settings)]


def _clean(settings: Any, prefix: str = "") -> None:
    """Check each field that was given, and replace it with its clean value."""
    values = vars(settings)
    for name, default, check in _defaults_and_checks(settings.__class__):
        value = values[name]
        if value is default:
            continue
        if value is None or isinstance(value, _Unset):
            values[name] = default
        else:
            values[name] = check(prefix + name, value)


def _checks_of(settings: type) -> dict[str, Check[Any]]:
    return {each.name: each.metadata["check"] for each in fields(settings)}


JSON_SCHEMA = checks.json_object(MAX_GRAMMAR_LENGTH)


@allowing(**JSON_SCHEMA.schema)
def _schema(name: str, value: Any) -> str:
    return json.dumps(JSON_SCHEMA(name, value), ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class GuidedDecoding:
    """What the text must match. Set exactly one field before `strict`."""

    json: str | dict[str, Any] | None = _checked(None, _schema)
    json_object: bool = _checked(False, boolean)
    regex: str | None = _checked(None, text(MAX_GRAMMAR_LENGTH))
    choice: Sequence[str] = _checked((), many(text(4096), 4096))
    grammar: str | None = _checked(None, text(MAX_GRAMMAR_LENGTH))
    strict: bool = _checked(True, boolean)  # if not, what cannot be enforced of `json` is skipped

    def __post_init__(self) -> None:
        _clean(self, "guided_decoding.")
        if sum(map(bool, (self.json, self.json_object, self.regex, self.choice, self.grammar))) != 1:
            raise InvalidRequestError("guided_decoding needs exactly one of json, json_object, regex, choice, grammar")
        if not (self.strict or self.json):
            raise InvalidRequestError("guided_decoding.strict can be false only with json")
        if sum(map(len, self.choice)) > MAX_GRAMMAR_LENGTH:
            raise InvalidRequestError(f"guided_decoding.choice may have {MAX_GRAMMAR_LENGTH} characters in all")
        num_references = str(self.json or self.grammar).count('"$ref"')
        num_rules = len(_RULE.findall(self.grammar or ""))
        if num_references + num_rules > MAX_GRAMMAR_RULES:
            raise InvalidRequestError(f"guided_decoding may have at most {MAX_GRAMMAR_RULES} rules or $refs")


GUIDE_CHECKS = _checks_of(GuidedDecoding)
_guide_fields = checks.record(GUIDE_CHECKS)


@allowing(**_guide_fields.schema)
def _guide(name: str, value: Any) -> GuidedDecoding:
    return value if isinstance(value, GuidedDecoding) else GuidedDecoding(**_guide_fields(name, value))


@allowing(
    type="object",
    maxProperties=MAX_BIASES,
    propertyNames={"pattern": "^[0-9]{1,10}$"},
    additionalProperties=_bias.schema,
)
def _biases(name: str, value: Any) -> dict[int, float] | None:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASES:
        raise refuse(name, f"an object with at most {MAX_BIASES} token ids as keys", value)
    biases = {}
    for key, bias in value.items():
        # The keys of a JSON object are always strings.
        is_digits = isinstance(key, str) and key.isascii() and key.isdecimal() and len(key) <= 10
        token_id = _token_id(f"a key of {name}", int(key) if is_digits else key)
        biases[token_id] = _bias(f"{name}[{token_id}]", bias)
    return biases or None


_stop_texts = texts(64, 1024, 0)


@allowing(**_stop_texts.schema)
def _stops(name: str, value: Any) -> tuple[str, ...]:
    """Drop empty strings, which some clients send when they mean no stop string."""
    return tuple(filter(None, _stop_texts(name, value)))


@allowing(**_any_64_bits.schema)
def _seed(name: str, value: Any) -> int:
    return _any_64_bits(name, value) % 2**64


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a request's tokens are drawn, and what its reply has. docs/api.md says what each field means.

    A field that is given as `None` takes its default.
    """

    max_tokens: int | None = _checked(None, integer(1))
    min_tokens: int = _checked(0, integer(0))
    n: int = _checked(1, integer(1, MAX_CHOICES))
    best_of: int | None = _checked(None, integer(1, MAX_CHOICES))

    temperature: float = _checked(_UnsetFloat(1), number(0, 100))
    top_k: int = _checked(_UnsetInt(0), integer(-1))
    top_p: float = _checked(_UnsetFloat(1), number(0, 1))
    min_p: float = _checked(_UnsetFloat(0), number(0, 1))
    seed: int | None = _checked(None, _seed)

    repetition_penalty: float = _checked(_UnsetFloat(1), number(0.01, 100))
    presence_penalty: float = _checked(0.0, number(-2, 2))
    frequency_penalty: float = _checked(0.0, number(-2, 2))
    logit_bias: Mapping[int, float] | None = _checked(None, _biases)
    bad: Sequence[str] = _checked((), texts(1024, 64))
    bad_token_ids: Sequence[int] = _checked((), token_ids(65_536))
    allowed_token_ids: Sequence[int] | None = _checked(None, token_ids(2**19, 1))
    guided_decoding: GuidedDecoding | None = _checked(None, _guide)

    stop: Sequence[str] = _checked((), _stops)
    stop_token_ids: Sequence[int] = _checked((), token_ids(64))
    stop_token_sequences: Sequence[Sequence[int]] = _checked((), many(token_ids(256, 1), 64))
    include_stop_str_in_output: bool = _checked(False, boolean)
    ignore_eos: bool = _checked(False, boolean)

    use_beam_search: bool = _checked(False, boolean)
    length_penalty: float = _checked(1.0, number(-10, 10))
    early_stopping: bool | Literal["never"] = _checked(False, one_of(False, True, "never"))

    logprobs: int | None = _checked(None, integer(0, MAX_TOP_LOGPROBS))
    prompt_logprobs: int | None = _checked(None, integer(0, MAX_TOP_LOGPROBS))
    logprobs_mode: Literal["raw", "processed"] = _checked("raw", one_of("raw", "processed"))
    return_generation_logits: bool = _checked(False, boolean)
    return_context_logits: bool = _checked(False, boolean)
    logits_chunk_size: int | None = _checked(None, integer(1))

    echo: bool = _checked(False, boolean)
    add_special_tokens: bool | None = _checked(None, boolean)
    skip_special_tokens: bool = _checked(True, boolean)
    cache_salt: str | None = _checked(None, text(1024))
    truncate_prompt_tokens: int | None = _checked(None, integer(-1))

    priority: int = _checked(0, integer(-1000, 1000))
    timeout: float | None = _checked(None, number(0.001, 86_400))
    return_timeline: bool = _checked(False, boolean)
    return_routed_experts: bool = _checked(False, boolean)

    def __post_init__(self) -> None:
        _clean(self)
        rules = (
            (self.min_tokens > (self.max_tokens or checks.MAX_INT), "min_tokens must not exceed max_tokens"),
            (self.truncate_prompt_tokens == 0, "truncate_prompt_tokens must be at least 1, or -1 for what fits"),
            (self.width < self.n, "best_of must be at least n"),
            (self.use_beam_search and self.width > MAX_BEAMS, f"n and best_of must be at most {MAX_BEAMS} for beams"),
            (self.use_beam_search and self.temperature not in (0, 1), "temperature has no effect on beam search"),
            (self.use_beam_search and self.top_k > 0, "top_k has no effect on beam search"),
            (self.use_beam_search and self.top_p < 1, "top_p has no effect on beam search"),
            (self.use_beam_search and self.min_p > 0, "min_p has no effect on beam search"),
            (not self.use_beam_search and self.length_penalty != 1, "length_penalty needs use_beam_search"),
            (not self.use_beam_search and self.early_stopping, "early_stopping needs use_beam_search"),
            (self.logprobs is None and self.logprobs_mode != "raw", "logprobs_mode needs logprobs"),
            (
                self.logits_chunk_size and not self.return_generation_logits,
                "logits_chunk_size needs return_generation_logits",
            ),
            (self.use_beam_search and self.return_routed_experts, "return_routed_experts cannot go with beam search"),
            (self.guided_decoding and self.ignore_eos, "guided_decoding ends on an end id, which ignore_eos drops"),
        )
        for broken, message in rules:
            if broken:
                raise InvalidRequestError(message)

    def unchecked(self, **changes: Any) -> "SamplingParams":
        """Return a copy with values that Baton chose itself. It skips the checks, which are slow for long lists."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def with_defaults(self, defaults: Mapping[str, Any]) -> "SamplingParams":
        """Return a copy in which the server's `defaults`, or else Baton's, fill what the caller left open."""
        values = {**SERVER_DEFAULTS, **defaults}
        if self.use_beam_search:
            values |= {name: SERVER_DEFAULTS[name] for name in _SAMPLING_ONLY}
        if "max_tokens" in values:
            values["max_tokens"] = max(values["max_tokens"], self.min_tokens)
        return self.unchecked(**{name: value for name, value in values.items() if not self.is_set(name)})

    def is_set(self, name: str) -> bool:
        """Return whether the caller chose this value. A `temperature` of 1 counts as chosen if it was given."""
        value = getattr(self, name)
        if name in SERVER_DEFAULTS:
            return not isinstance(value, _Unset)
        return bool(value != getattr(SamplingParams, name))

    @property
    def width(self) -> int:
        """How many sequences are decoded side by side."""
        return self.best_of or self.n

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_k == 1 or self.top_p == 0

    @property
    def picks_best(self) -> bool:
        """Whether only the likeliest `n` of the sampled choices are returned."""
        return self.width > self.n and not self.use_beam_search

    @property
    def scores_prompt(self) -> bool:
        """Whether every prompt token needs its logits, so that none can come from a cache."""
        return self.prompt_logprobs is not None or self.return_context_logits


CHECKS = _checks_of(SamplingParams)
FIELD_NAMES = frozenset(CHECKS)
# A server may replace the defaults of these fields. The values here are Baton's own.
SERVER_DEFAULTS: dict[str, float] = {
    each.name: each.default.real for each in fields(SamplingParams) if isinstance(each.default, _UnsetFloat | _UnsetInt)
}
