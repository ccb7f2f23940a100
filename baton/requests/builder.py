"""A request: how it is built and checked against the served model, and how its blocks of KV are named."""

import hashlib
import secrets
import uuid
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from baton import checks
from baton.checks import MAX_LOGIT_BYTES, MAX_PROMPT_LENGTH
from baton.errors import ContextLengthError, InvalidRequestError
from baton.models.tokenizer import TextCursor, Tokenizer
from baton.outputs import ModelInfo
from baton.params import SamplingParams
from baton.requests.images import ImageSpan, PixelSource, describe_tiles, without_start
from baton.requests.markup import NO_MARKUP, Markup
from baton.requests.thoughts import ThoughtLimit

Salt = str | bytes | None  # bytes name an adapter too, so no client's text can stand for them

LOGITS_CHUNK_SIZE = 8
MAX_TOKENIZED = 2**20  # tokens of a text that is only tokenized, or is cut to fit
_UNCOUNTED_BYTES = 2**20  # a text up to this size is tokenized whole, whether or not it fits
_SLICE_LENGTH = 2**16
_RUN_TOKENS = _SLICE_LENGTH // 12  # a slice with fewer is one long run, such as of spaces, and slow to tokenize
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add


@dataclass(frozen=True)
class Request:
    id: str
    prompt_ids: list[int]
    params: SamplingParams  # with its seed fixed
    markup: Markup = NO_MARKUP  # of a chat's reply
    begun: str = ""  # the start of a chat's answer, which the prompt ends with
    thought_limit: ThoughtLimit | None = None
    adapter: str = ""  # its digest, which the router fixes as the request takes off
    image_spans: tuple[ImageSpan, ...] = ()  # in order
    pixels: PixelSource | None = None  # of its spans. A worker's source pulls them from the router's
    # These stay in the router:
    adapter_name: str | None = None
    echo: str = ""  # text to put before each choice's
    echo_offsets: Sequence[int] = ()  # with logprobs, where each of the prompt's tokens starts in it

    @property
    def salt(self) -> Salt:
        """All that names its blocks, besides their tokens."""
        own = self.params.cache_salt
        return f"{self.adapter}:{own or ''}".encode() if self.adapter else own

    @property
    def begun_must_fit(self) -> bool:
        """Whether the answer has opened a JSON value. Other text may be a lead-in that is no part of the grammar."""
        guide = self.params.guided_decoding
        return bool(guide and not (guide.regex or guide.choice)) and self.begun.startswith(("{", "["))

    def max_new_tokens(self, max_model_len: int) -> int:
        return min(self.params.max_tokens or max_model_len, max_model_len - len(self.prompt_ids))

    def num_logit_rows(self, max_model_len: int) -> int:
        """At most how many rows of logits the workers send."""
        params = self.params
        generated = params.return_generation_logits * params.width * self.max_new_tokens(max_model_len)
        return generated + params.return_context_logits * len(self.prompt_ids)


def too_long(num_tokens: int | str, info: ModelInfo) -> ContextLengthError:
    return ContextLengthError(
        f"context length exceeded: the prompt has {num_tokens} tokens, "
        f"and prompt and reply together may have {info.max_model_len}, so the prompt is too long"
    )


def encode_prompt(
    text: str, add_special_tokens: bool, info: ModelInfo, tokenizer: Tokenizer, must_fit: bool = True
) -> list[int]:
    """Tokenizing takes hundreds of bytes a token, so a huge text is first counted, a slice at a time."""
    if len(text) > MAX_PROMPT_LENGTH:
        raise ContextLengthError(f"the prompt is too long: it may have {MAX_PROMPT_LENGTH} characters")
    if len(checks.text(MAX_PROMPT_LENGTH, 0)("prompt", text).encode()) > _UNCOUNTED_BYTES:
        limit = info.max_model_len if must_fit else max(MAX_TOKENIZED, info.max_model_len)
        at_least = 0
        in_runs = 0
        for start in range(0, len(text) - _TOKENS_PER_CUT, _SLICE_LENGTH):
            count = len(tokenizer.encode(text[start : start + _SLICE_LENGTH], False))
            at_least += count - _TOKENS_PER_CUT
            in_runs += count * (count < _RUN_TOKENS and start + _SLICE_LENGTH <= len(text))
            if at_least > limit and must_fit:
                raise too_long(f"more than {at_least}", info)
            if at_least > limit or (in_runs > info.max_model_len and not must_fit):
                raise ContextLengthError(
                    f"the prompt is too long: at most about {limit} tokens are tokenized at once, "
                    f"and {info.max_model_len} in long runs such as of spaces"
                )
    return tokenizer.encode(text, add_special_tokens)


def build_request(
    prompt: Any,
    params: SamplingParams,
    info: ModelInfo,
    tokenizer: Tokenizer,
    streaming: bool,
    image_spans: Sequence[ImageSpan] = (),
) -> Request:
    """Tokenize the prompt and fix what was left open, such as the seed."""
    adds_special = params.add_special_tokens is not False
    num_kept = params.truncate_prompt_tokens
    if num_kept == -1:
        can_fit = params.max_tokens and params.max_tokens < info.max_model_len  # a larger one means "all there is"
        num_kept = max(info.max_model_len - ((can_fit and params.max_tokens) or params.min_tokens or 1), 1)
    if isinstance(prompt, str):
        if not prompt:
            raise checks.refuse("prompt", f"a string of 1 to {MAX_PROMPT_LENGTH} characters", prompt)
        prompt_ids = encode_prompt(prompt, adds_special, info, tokenizer, must_fit=not num_kept)
    elif isinstance(prompt, list | tuple) and len(prompt) >= info.max_model_len and not num_kept:
        raise too_long(len(prompt), info)
    elif isinstance(prompt, list | tuple) and all(type(each) is int for each in prompt):
        prompt_ids = list(prompt)
    else:
        raise checks.refuse("prompt", "a string or a list of token ids", prompt)
    if num_kept and len(prompt_ids) > num_kept:
        num_dropped, image_spans = without_start(image_spans, len(prompt_ids) - num_kept)
        prompt = prompt_ids = prompt_ids[num_dropped:]
    fixed: dict[str, Any] = {}
    if params.seed is None:
        fixed["seed"] = secrets.randbits(53)  # what a JavaScript number holds, so any client can send it back
    if params.return_generation_logits and params.logits_chunk_size is None:
        fixed["logits_chunk_size"] = 1 if streaming else LOGITS_CHUNK_SIZE
    if params.echo and params.prompt_logprobs is None:
        fixed["prompt_logprobs"] = params.logprobs
    request = Request(uuid.uuid4().hex, prompt_ids, params.unchecked(**fixed), image_spans=tuple(image_spans))
    check_request(request, info)
    if not params.echo:
        return request
    echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt_ids)
    if params.logprobs is None:
        return replace(request, echo=echo)
    offsets = tokenizer.starts(echo, adds_special) if isinstance(prompt, str) else _starts(prompt_ids, echo, tokenizer)
    return replace(request, echo=echo, echo_offsets=offsets)


def _starts(token_ids: list[int], decoded: str, tokenizer: Tokenizer) -> list[int]:
    """A decoder may drop the space before the first word, which each token's own bytes keep."""
    cursor = TextCursor(tokenizer)
    starts = cursor.advance(token_ids)
    dropped = cursor.offset - len(decoded)
    return [max(start - dropped, 0) for start in starts]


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
        raise too_long(num_tokens, info)
    if params.min_tokens > (room := request.max_new_tokens(info.max_model_len)):
        raise InvalidRequestError(f"min_tokens is {params.min_tokens}, but the context length leaves room for {room}")
    if params.seed is None:
        raise InvalidRequestError("seed must be fixed before a request reaches a worker")
    token_lists: dict[str, Collection[int]] = {
        "prompt": request.prompt_ids,
        "logit_bias": params.logit_bias or (),
        "bad_token_ids": params.bad_token_ids,
        "the limit on thoughts": limit.ending_ids + limit.reopening_ids if (limit := request.thought_limit) else (),
        "allowed_token_ids": params.allowed_token_ids or (),
        "stop_token_ids": params.stop_token_ids,
        "stop_token_sequences": [each for sequence in params.stop_token_sequences for each in sequence],
    }
    for name, ids in token_lists.items():
        check_vocabulary(name, ids, info.vocab_size)
    check_logits([request], info)


def check_logits(requests: Sequence[Request], info: ModelInfo) -> None:
    """One limit holds for all the requests of a call."""
    num_bytes = 4 * info.vocab_size * sum(each.num_logit_rows(info.max_model_len) for each in requests)
    if num_bytes > MAX_LOGIT_BYTES:
        raise InvalidRequestError(
            f"the logits could take {num_bytes >> 20} MiB and the limit is {MAX_LOGIT_BYTES >> 20}: "
            "lower max_tokens or n, or send shorter or fewer prompts"
        )


def extend_hashes(
    hashes: list[bytes], token_ids: list[int], block_size: int, salt: Salt, spans: Sequence[ImageSpan] = ()
) -> list[bytes]:
    """Add to `hashes` one for each full block of `token_ids` that it lacks.

    Each hash covers the one before it, so equal hashes mean equal tokens from the start of the sequence. All images
    have the same ids, so a block's hash also covers each tile that it has tokens of.
    """
    for start in range(len(hashes) * block_size, len(token_ids) - block_size + 1, block_size):
        parent = hashes[-1] if hashes else _digest(_root(salt))
        content = array("i", token_ids[start : start + block_size]).tobytes()
        if spans:
            content += describe_tiles(spans, start, start + block_size)
        hashes.append(_digest(parent + content))
    return hashes


def _root(salt: Salt) -> bytes:
    return b"adapter:" + salt if isinstance(salt, bytes) else b"salt:" + (salt or "").encode()


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()  # a collision would serve another user's KV
