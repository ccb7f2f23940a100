"""From a request's settings to TensorRT-LLM's, and the refusal of those that it would not honour."""

import asyncio
import hashlib
import re
from functools import lru_cache
from typing import Any

from llguidance.gbnf_to_lark import any_to_lark

from baton.errors import InvalidRequestError
from baton.outputs import ModelInfo
from baton.params import GuidedDecoding, SamplingParams
from baton.requests.builder import Request
from baton.requests.choices import StopCriteria
from baton.trtllm.package import Package

_DEFAULTS = SamplingParams()
_NO_END_ID = -1
_NUM_PREPARED = 32
_NOT_WITH_BEAMS = (
    "stop",
    "stop_token_sequences",
    "min_tokens",
    "guided_decoding",
    "return_generation_logits",
    "logprobs_mode",
)
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


class Settings:
    def __init__(self, package: Package, info: ModelInfo, arguments: dict[str, Any]) -> None:
        self._package = package
        self._info = info
        self._beam_width: int = arguments.get("max_beam_width") or 1
        self._has_grammars = arguments["guided_decoding_backend"] is not None
        self._takes_lark = arguments["guided_decoding_backend"] == "llguidance"

    def _check(self, request: Request) -> None:
        params = request.params
        beams = params.use_beam_search
        width = self._beam_width
        if (params.width if beams else 1) != width:
            served = f"only use_beam_search with {width} beams" if width > 1 else "no use_beam_search"
            raise InvalidRequestError(f"TensorRT-LLM runs with max_beam_width {width}, so it serves {served}")
        refused = [f"{name} with use_beam_search" for name in _changed(params, _NOT_WITH_BEAMS) if beams]
        rules = (
            (beams and params.logprobs, "logprobs above 0 with use_beam_search"),
            (params.early_stopping == "never", 'early_stopping "never"'),
            (params.return_routed_experts, "return_routed_experts"),
            (request.image_spans, "images"),
            (request.thought_limit, "thinking_token_budget"),
            (request.begun_must_fit, "guided_decoding of a final message that has begun its JSON"),
            (params.bad and params.ignore_eos, "bad with ignore_eos"),
            (params.guided_decoding and params.min_tokens, "min_tokens with guided_decoding"),
            (params.guided_decoding and not self._has_grammars, "guided_decoding without a guided_decoding_backend"),
        )
        refused += [what for broken, what in rules if broken]
        if refused:
            raise InvalidRequestError(f"the TensorRT-LLM backend does not support {refused[0]}")

    async def prepare(self, request: Request) -> None:
        """Check it, and do off the event loop the slow work that `build` would otherwise do for each choice."""
        self._check(request)
        params = request.params
        if params.guided_decoding and params.guided_decoding.grammar and self._takes_lark:
            await asyncio.to_thread(_as_lark, params.guided_decoding.grammar)
        if params.allowed_token_ids:
            await asyncio.to_thread(_bias_for_only, params.allowed_token_ids, self._info.vocab_size)

    def criteria(self, request: Request) -> StopCriteria:
        return StopCriteria.of(request, self._info.end_ids, self._info.max_model_len)

    def build(self, request: Request, choice: int, num_known: int, repeats: bool, scores_prompt: bool) -> Any:
        """For one sequence, or all beams, with `num_known` tokens so far. If it `repeats` them, they count."""
        params = request.params
        criteria = self.criteria(request)
        num_skipped = 0 if repeats else num_known
        # TensorRT-LLM holds back only its one end_id. So all are banned in a request that stops at min_tokens.
        too_short = num_known < params.min_tokens
        last = params.min_tokens if too_short else request.max_new_tokens(self._info.max_model_len)
        banned = sorted({*params.bad_token_ids, *(criteria.end_ids if too_short else ())})
        spellings = {form for word in params.bad for form in (word, word.lstrip(), " " + word.lstrip()) if form.strip()}
        return self._package.SamplingParams(
            max_tokens=last - num_skipped,
            # Without an end_id it takes the tokenizer's and generation_config.json's, and only then reads `bad`.
            end_id=_NO_END_ID if params.ignore_eos or not self._info.end_ids else None,
            ignore_eos=params.ignore_eos,
            stop_token_ids=sorted(criteria.end_ids) or None,
            include_stop_str_in_output=True,  # or it would cut a stop id from the tokens
            bad=sorted(spellings | set(params.bad)) or None,
            bad_token_ids=banned or None,
            embedding_bias=self._bias(params),
            guided_decoding=self._guide(params.guided_decoding) if params.guided_decoding else None,
            seed=_seed(params, choice, num_known),
            detokenize=False,
            return_perf_metrics=repeats,  # they have the size of the transfer
            **self._sampling(request),
            **self._results(params, scores_prompt),
        )

    def _sampling(self, request: Request) -> dict[str, Any]:
        """Every value is given, because an unset one would mean greedy or the checkpoint's default."""
        params = request.params
        sampling: dict[str, Any] = {
            "temperature": 0.0 if params.greedy else params.temperature,
            "top_k": max(params.top_k, 0),
            "top_p": params.top_p,
            "min_p": params.min_p,
            "repetition_penalty": params.repetition_penalty,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
        }
        if params.presence_penalty or params.frequency_penalty:
            sampling["prompt_ignore_length"] = len(request.prompt_ids)
        if params.use_beam_search and params.width == 1:
            sampling["temperature"] = 0.0
        elif params.use_beam_search:
            sampling |= {"use_beam_search": True, "n": params.width, "best_of": params.width, "temperature": 1.0}
            sampling |= {"length_penalty": params.length_penalty, "early_stopping": int(params.early_stopping)}
        return sampling

    def _results(self, params: SamplingParams, scores_prompt: bool) -> dict[str, Any]:
        ranked = params.picks_best or params.use_beam_search
        results: dict[str, Any] = {
            "logprobs": params.logprobs or 0 if ranked else params.logprobs,
            "return_generation_logits": params.return_generation_logits,
        }
        if results["logprobs"] == 0 and not params.use_beam_search:
            results["logprobs_simple_format"] = True
        if params.logprobs_mode != "raw":
            results["logprobs_mode"] = params.logprobs_mode
        if scores_prompt:
            results |= {
                "prompt_logprobs": params.prompt_logprobs,
                "return_context_logits": params.return_context_logits,
            }
        return results

    def _bias(self, params: SamplingParams) -> Any:
        if not (params.logit_bias or params.allowed_token_ids):
            return None
        import torch

        if params.allowed_token_ids:
            bias = _bias_for_only(params.allowed_token_ids, self._info.vocab_size).clone()
        else:
            bias = torch.zeros(self._info.vocab_size, dtype=torch.float32)
        if params.logit_bias:
            bias[list(params.logit_bias)] += torch.tensor(list(params.logit_bias.values()), dtype=torch.float32)
        return bias

    def _guide(self, guide: GuidedDecoding) -> Any:
        grammar = _as_lark(guide.grammar) if guide.grammar and self._takes_lark else guide.grammar
        choices = "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", each) for each in guide.choice)
        return self._package.GuidedDecodingParams(
            json=guide.json, json_object=guide.json_object, regex=guide.regex or choices or None, grammar=grammar
        )


@lru_cache(_NUM_PREPARED)
def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # its parser has no error class of its own
        raise InvalidRequestError(f"guided_decoding.grammar is neither Lark nor GBNF: {error}") from None


@lru_cache(_NUM_PREPARED)
def _bias_for_only(token_ids: tuple[int, ...], vocab_size: int) -> Any:
    import torch

    bias = torch.full([vocab_size], -torch.inf, dtype=torch.float32)
    bias[list(token_ids)] = 0
    return bias


def _changed(params: SamplingParams, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(params, name) != getattr(_DEFAULTS, name)]


def _seed(params: SamplingParams, choice: int, position: int) -> int:
    """Each request to TensorRT-LLM starts its random numbers afresh, so no two of a reply may share a seed."""
    digest = hashlib.blake2b(f"{params.seed} {choice} {position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
