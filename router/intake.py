"""From what a client sends to a request. Both front doors come through here."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from baton.chat import Chat
from baton.config import IntakeConfig
from baton.errors import InvalidRequestError, NotFoundError, OverloadedError
from baton.model import ModelDescription
from baton.params import SamplingParams
from baton.requests import ContextLengthError, ModelInfo, Request, build_request, check_vocabulary, encode_prompt
from baton.text import Tokenizer
from router import model_files
from router.chat.prompt import ChatBuilder
from router.chat.reader import ChatRequest
from router.chat.template import ChatTemplate, TemplateSource
from router.sampling_policy import Defaults, Profiles

T = TypeVar("T")

MAX_TOKENIZED = 2**20  # tokens of a text that is only tokenized or detokenized
MAX_BRACKETS = 2**21  # an empty list is 2 bytes of JSON and 80 in memory
MAX_UNREAD_BYTES = 2**30  # of the long requests that wait for their turn to be parsed and tokenized

SHORT = 4096  # characters, ids or bytes; more are handled off the event loop
_LONG = 2**18
# Tokenizing a long text takes much memory, so few run at once, and ordinary prompts never wait behind them.
_ORDINARY_WORK, _LONG_WORK = ThreadPoolExecutor(4, "intake"), ThreadPoolExecutor(2, "intake-long")


async def run_sized(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do work whose cost grows with `size` where it holds up no stream."""
    if size <= SHORT:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(
        _LONG_WORK if size > _LONG else _ORDINARY_WORK, work, *arguments
    )


def check_brackets(body: bytes) -> None:
    if len(body) > MAX_BRACKETS and body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise InvalidRequestError(f"the request has more than {MAX_BRACKETS} opening brackets")


@dataclass(frozen=True)
class IntakeSetup:
    """All that the launcher reads from files for the routers, which may run on other machines."""

    name: str
    template: TemplateSource | None = None
    sampling: Defaults | Profiles = field(default_factory=Defaults)

    @classmethod
    def read(cls, config: IntakeConfig, model: ModelDescription) -> "IntakeSetup":
        template = model_files.read_template(model.name, config.chat_template)
        for source in filter(None, (template.default, template.tool_use)) if template else ():
            ChatTemplate(source, {})  # a broken one is refused before anything starts
        sampling = (
            model_files.read_defaults(model.name, config.generation_config)
            if config.sampling_profiles is None
            else Profiles.parse(config.sampling_profiles, model.architecture.vocab_size)
        )
        return cls(config.served_model_name or model.name, template, sampling)

    def describe(self) -> list[str]:
        """Lines for the operator, at start."""
        no_chat = [] if self.template else ["no chat: the model has no chat template, and --chat-template gives none"]
        return [f"  {line}" for line in self.sampling.describe() + no_chat]


class Intake:
    def __init__(self, setup: IntakeSetup, model: ModelDescription, max_model_len: int) -> None:
        self.info = ModelInfo(setup.name, model.architecture.vocab_size, max_model_len, model.end_ids)
        self.tokenizer = Tokenizer(model.tokenizer_json)
        self._sampling = setup.sampling
        self._chats = setup.template and ChatBuilder(setup.template, self.info, self.tokenizer)
        self._unread_bytes = 0

    @contextmanager
    def reading(self, num_bytes: int) -> Iterator[None]:
        """Count a call from its arrival until it is built. Long ones arrive much faster than they are read."""
        if num_bytes > _LONG and self._unread_bytes + num_bytes > MAX_UNREAD_BYTES:
            raise OverloadedError(f"the router has {self._unread_bytes >> 20} MiB of requests that it has yet to read")
        self._unread_bytes += num_bytes
        try:
            yield
        finally:
            self._unread_bytes -= num_bytes

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.info.model):
            raise NotFoundError(f"model {name!r:.200} is not served here; {self.info.model!r} is")

    async def build(self, prompt: Any, params: SamplingParams, streaming: bool) -> Request:
        await asyncio.sleep(0)  # a call can list many prompts, and streams must go on between them
        size = len(prompt) if isinstance(prompt, str | list) else 0
        return await run_sized(
            size, build_request, prompt, self._sampling.apply(params), self.info, self.tokenizer, streaming
        )

    async def build_chat(self, chat: Chat, params: SamplingParams, streaming: bool, size: int) -> ChatRequest:
        """`size` is that of the call as it arrived. A template is a program, so it never runs on the event loop."""
        return await run_sized(SHORT + 1 + size, self._builder().build, chat, self._sampling.apply(params), streaming)

    async def tokenize(self, source: str | Chat, add_special_tokens: bool | None, size: int) -> list[int]:
        """The ids that a prompt would have, even if they are too many to generate from."""
        info = replace(self.info, max_model_len=max(MAX_TOKENIZED, self.info.max_model_len))
        try:
            if isinstance(source, str):
                add = add_special_tokens is not False
                return await run_sized(size, encode_prompt, source, add, info, self.tokenizer)
            return await run_sized(SHORT + 1 + size, self._builder().prompt_ids, source, bool(add_special_tokens), info)
        except ContextLengthError:
            raise InvalidRequestError(f"at most about {info.max_model_len} tokens are tokenized at once") from None

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        check_vocabulary("tokens", token_ids, self.info.vocab_size)
        return await run_sized(len(token_ids), self.tokenizer.decode, token_ids)

    def _builder(self) -> ChatBuilder:
        if not self._chats:
            raise InvalidRequestError("the model has no chat template: start the server with --chat-template FILE")
        return self._chats
