"""From what a client sends to a request. Both front doors come through here."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from baton.chat import Chat
from baton.config import IntakeConfig
from baton.errors import InvalidRequestError, NotFoundError, OverloadedError
from baton.models.description import ModelDescription
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo
from baton.params import SamplingParams
from baton.requests.builder import ContextLengthError, Request, build_request, check_vocabulary, encode_prompt
from baton.router.chat.prompt import ChatBuilder
from baton.router.chat.reader import ChatRequest
from baton.router.chat.template import ChatTemplate, TemplateSource
from baton.router.intake import model_files
from baton.router.intake.sampling_policy import Defaults, Profiles
from baton.router.intake.sizes import LONG, SHORT, run_sized

MAX_TOKENIZED = 2**20  # tokens of a text that is only tokenized or detokenized
MAX_UNREAD_BYTES = 2**30  # of the long requests that wait for their turn to be parsed and tokenized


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
    """Owns the tokenizer, the chat templates and the sampling defaults of one router."""

    def __init__(self, setup: IntakeSetup, model: ModelDescription, max_model_len: int) -> None:
        self.info = ModelInfo(setup.name, model.architecture.vocab_size, max_model_len, model.end_ids)
        self.tokenizer = Tokenizer(model.tokenizer_json)
        self._sampling = setup.sampling
        self._chats = setup.template and ChatBuilder(setup.template, self.info, self.tokenizer)
        self._unread_bytes = 0

    @contextmanager
    def reading(self, num_bytes: int) -> Iterator[None]:
        """Count a call from its arrival until it is built. Long ones arrive much faster than they are read."""
        if num_bytes > LONG and self._unread_bytes + num_bytes > MAX_UNREAD_BYTES:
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
