"""The one builder of requests: it checks a prompt and its settings against the served model."""

import secrets
import uuid
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from baton.errors import InvalidRequestError
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo
from baton.params import SamplingParams
from baton.validation import checks
from baton.validation.limits import MAX_LOGIT_BYTES, MAX_PROMPT_LENGTH

LOGITS_CHUNK_SIZE = 8
_UNCOUNTED_BYTES = 2**20  # a text up to this size is tokenized whole, whether or not it fits
_SLICE_LENGTH = 2**16
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add


@dataclass(frozen=True)
class Request:
    id: str
    prompt_ids: list[int]
    params: SamplingParams  # with its seed fixed
    echo: str = ""  # text to put before each choice's; it stays in the router

    def max_new_tokens(self, max_model_len: int) -> int:
        return min(self.params.max_tokens or max_model_len, max_model_len - len(self.prompt_ids))

    def num_logit_rows(self, max_model_len: int) -> int:
        """At most how many rows of logits the workers send."""
        params = self.params
        generated = params.return_generation_logits * params.width * self.max_new_tokens(max_model_len)
        return generated + params.return_context_logits * len(self.prompt_ids)


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room for a reply."""


def _too_long(num_tokens: int | str, info: ModelInfo) -> ContextLengthError:
    return ContextLengthError(
        f"context length exceeded: the prompt has {num_tokens} tokens, "
        f"and prompt and reply together may have {info.max_model_len}"
    )


def encode_prompt(text: str, add_special_tokens: bool, info: ModelInfo, tokenizer: Tokenizer) -> list[int]:
    """Tokenizing takes hundreds of bytes a token, so a huge text is first counted, a slice at a time."""
    if len(text.encode()) > _UNCOUNTED_BYTES:
        at_least = 0
        for start in range(0, len(text), _SLICE_LENGTH):
            at_least += len(tokenizer.encode(text[start : start + _SLICE_LENGTH], False)) - _TOKENS_PER_CUT
            if at_least > info.max_model_len:
                raise _too_long(f"more than {at_least}", info)
    return tokenizer.encode(text, add_special_tokens)


def build_request(
    prompt: Any, params: SamplingParams, info: ModelInfo, tokenizer: Tokenizer, streaming: bool
) -> Request:
    """Tokenize the prompt and fix what was left open, such as the seed."""
    if isinstance(prompt, str):
        text = checks.text(MAX_PROMPT_LENGTH)("prompt", prompt)
        prompt_ids = encode_prompt(text, params.add_special_tokens is not False, info, tokenizer)
    elif isinstance(prompt, list | tuple) and len(prompt) >= info.max_model_len:
        raise _too_long(len(prompt), info)
    elif isinstance(prompt, list | tuple) and all(type(each) is int for each in prompt):
        prompt_ids = list(prompt)
    else:
        raise checks.refuse("prompt", "a string or a list of token ids", prompt)
    fixed: dict[str, Any] = {}
    if params.seed is None:
        fixed["seed"] = secrets.randbits(53)  # what a JavaScript number holds, so any client can send it back
    if params.return_generation_logits and params.logits_chunk_size is None:
        fixed["logits_chunk_size"] = 1 if streaming else LOGITS_CHUNK_SIZE
    if params.echo and params.prompt_logprobs is None:
        fixed["prompt_logprobs"] = params.logprobs
    request = Request(uuid.uuid4().hex, prompt_ids, params.unchecked(**fixed))
    check_request(request, info)
    if params.echo:
        return replace(request, echo=prompt if isinstance(prompt, str) else tokenizer.decode(prompt_ids))
    return request


def check_vocabulary(name: str, ids: Collection[int], vocab_size: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        outside = min(ids) if min(ids) < 0 else max(ids)
        raise checks.refuse(name, f"token ids in the vocabulary (0 to {vocab_size - 1})", outside)


def check_request(request: Request, info: ModelInfo) -> None:
    params = request.params
    num_tokens = len(request.prompt_ids)
    if not num_tokens:
        raise InvalidRequestError("prompt is empty")
    if num_tokens >= info.max_model_len:
        raise _too_long(num_tokens, info)
    if params.min_tokens > (room := request.max_new_tokens(info.max_model_len)):
        raise InvalidRequestError(f"min_tokens is {params.min_tokens}, but the context length leaves room for {room}")
    if params.seed is None:
        raise InvalidRequestError("seed must be fixed before a request reaches a worker")
    token_lists: dict[str, Collection[int]] = {
        "prompt": request.prompt_ids,
        "logit_bias": params.logit_bias or (),
        "bad_token_ids": params.bad_token_ids,
        "stop_token_ids": params.stop_token_ids,
        "stop_token_sequences": [each for sequence in params.stop_token_sequences for each in sequence],
    }
    for name, ids in token_lists.items():
        check_vocabulary(name, ids, info.vocab_size)
    if (num_bytes := 4 * info.vocab_size * request.num_logit_rows(info.max_model_len)) > MAX_LOGIT_BYTES:
        raise InvalidRequestError(
            f"the logits could take {num_bytes >> 20} MiB and the limit is {MAX_LOGIT_BYTES >> 20}: "
            "lower max_tokens or n, or shorten the prompt"
        )
