"""From what a client sends to a request. Both front doors come through here."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from baton.chat import RESERVED_VARIABLES, Chat
from baton.config import IntakeConfig
from baton.errors import InvalidRequestError, NotFoundError, StartupError
from baton.models.description import ModelDescription
from baton.models.source import Source
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo
from baton.params import SamplingParams
from baton.requests.builder import (
    Request,
    build_request,
    check_logits,
    check_vocabulary,
    encode_prompt,
)
from baton.router.chat.prompt import ChatBuilder
from baton.router.chat.reader import ChatRequest
from baton.router.chat.schemas import enforceable
from baton.router.chat.template import ChatTemplate, TemplateSource
from baton.router.intake import model_files
from baton.router.intake.sampling_policy import Defaults, Profiles
from baton.router.intake.sizes import SHORT, UnreadBytes, run_sized


@dataclass(frozen=True)
class IntakeSetup:
    """All that the launcher reads from files for the routers, which may run on other machines."""

    name: str
    template: TemplateSource | None = None
    sampling: Defaults | Profiles = field(default_factory=Defaults)
    aliases: tuple[str, ...] = ()  # the model's other names
    unread_kwargs: tuple[str, ...] = ()  # keys of --default-chat-template-kwargs that no template reads

    @classmethod
    def read(cls, config: IntakeConfig, model: ModelDescription) -> "IntakeSetup":
        files = Source(model.name, model.commit)
        template = model_files.read_template(files, config.chat_template)
        kwargs = config.default_chat_template_kwargs or {}
        if reserved := [name for name in RESERVED_VARIABLES if name in kwargs]:
            raise StartupError(f"--default-chat-template-kwargs cannot set {reserved[0]}, which each request gives")
        unread = list(kwargs)
        if template:
            template = replace(template, default_kwargs=kwargs)
            for source in filter(None, (template.default, template.tool_use)):
                compiled = ChatTemplate(source, {})  # a broken one is refused before anything starts
                unread = [key for key in unread if compiled.name_for(key) not in compiled.variables]
        sampling = (
            model_files.read_defaults(files, config.generation_config)
            if config.sampling_profiles is None
            else Profiles.parse(config.sampling_profiles, model.architecture.vocab_size)
        )
        name, *aliases = config.served_model_name or (model.name,)
        return cls(name, template, sampling, aliases=tuple(aliases), unread_kwargs=tuple(unread))

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that the model answers to. Replies have the first."""
        return self.name, *self.aliases

    def describe(self) -> list[str]:
        """Lines for the operator, at start."""
        lines = self.sampling.describe()
        if not self.template:
            lines.append("no chat: the model has no chat template, and --chat-template gives none")
        if self.unread_kwargs:
            keys = ", ".join(self.unread_kwargs)
            lines.append(f"--default-chat-template-kwargs has {keys}, which the model's chat template does not read")
        return [f"  {line}" for line in lines]


class Intake:
    """Owns the tokenizer, the chat templates and the sampling defaults of one router."""

    def __init__(self, setup: IntakeSetup, model: ModelDescription, max_model_len: int) -> None:
        self.info = ModelInfo(setup.name, model.architecture.vocab_size, max_model_len, model.end_ids)
        self.names = setup.names
        self.tokenizer = Tokenizer(model.tokenizer_json)
        self._sampling = setup.sampling
        self._chats = setup.template and ChatBuilder(setup.template, self.info, self.tokenizer)
        self.unread = UnreadBytes()
        self.adapters: Collection[str] = ()  # the router keeps it up to date

    @property
    def has_chat_template(self) -> bool:
        return self._chats is not None

    def check_model(self, name: str | None) -> str | None:
        """Returns it if it names an adapter."""
        if name is None or name in self.names:
            return None
        if name not in self.adapters:
            others = f", with the adapters {', '.join(map(repr, self.adapters))}" if self.adapters else ""
            raise NotFoundError(f"model {name!r:.200} is not served here; {self.info.model!r} is{others}")
        return name

    async def build(
        self, prompts: Sequence[Any], params: SamplingParams, streaming: bool, model: str | None = None
    ) -> list[Request]:
        """The requests of one call."""
        adapter = self.check_model(model)
        params = await self._settle(params)
        requests = []
        for prompt in prompts:
            await asyncio.sleep(0)  # streams must go on between them
            size = (len(prompt) if isinstance(prompt, str | list) else 0) + len(params.allowed_token_ids or ())
            request = await run_sized(size, build_request, prompt, params, self.info, self.tokenizer, streaming)
            requests.append(replace(request, adapter_name=adapter) if adapter else request)
        check_logits(requests, self.info)
        return requests

    async def _settle(self, params: SamplingParams) -> SamplingParams:
        """Add the server's defaults, and make a schema one that can be enforced."""
        params = self._sampling.apply(params)
        if (guide := params.guided_decoding) and not guide.strict:
            return params.unchecked(guided_decoding=await run_sized(SHORT + len(str(guide.json)), enforceable, guide))
        return params

    async def build_chat(
        self, chat: Chat, params: SamplingParams, streaming: bool, size: int, model: str | None = None
    ) -> ChatRequest:
        """`size` is that of the call as it arrived. A template is a program, so it never runs on the event loop."""
        adapter = self.check_model(model)
        built = await run_sized(SHORT + 1 + size, self._builder().build, chat, await self._settle(params), streaming)
        return replace(built, request=replace(built.request, adapter_name=adapter))

    async def tokenize(self, source: str | Chat, add_special_tokens: bool | None, size: int) -> list[int]:
        """The ids that a prompt would have, even if they are too many to generate from."""
        if isinstance(source, str):
            work = partial(encode_prompt, source, add_special_tokens is not False, self.info, self.tokenizer)
        else:
            work = partial(self._builder().prompt_ids, source, bool(add_special_tokens))
            size += SHORT + 1
        return await run_sized(size, partial(work, must_fit=False))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        check_vocabulary("tokens", token_ids, self.info.vocab_size)
        return await run_sized(len(token_ids), self.tokenizer.decode, token_ids)

    def _builder(self) -> ChatBuilder:
        if not self._chats:
            raise InvalidRequestError("the model has no chat template: start the server with --chat-template FILE")
        return self._chats
