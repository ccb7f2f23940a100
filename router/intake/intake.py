"""From what a client sends to a request. Both front doors come through here."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any

from baton.chat import RESERVED_VARIABLES, Chat
from baton.config import EngineConfig, IntakeConfig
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
from baton.transport.members import AdapterTemplate

# These options of the engine change what the model answers, and not only how fast or on which devices.
_DECISIVE_OPTIONS = ("backend", "load_format", "quantization", "compute_dtype", "kv_dtype", "draft_acceptance")


@dataclass(frozen=True)
class IntakeSetup:
    """All that the launcher reads from files for the routers, which may run on other machines."""

    name: str
    template: TemplateSource | None = None
    sampling: Defaults | Profiles = field(default_factory=Defaults)
    aliases: tuple[str, ...] = ()  # the model's other names
    unread_kwargs: tuple[str, ...] = ()  # keys of --default-chat-template-kwargs that no template reads
    # An adapter's template needs these two, even if the model has no template of its own.
    special_tokens: dict[str, str] = field(default_factory=dict)
    default_kwargs: dict[str, Any] = field(default_factory=dict)
    engine_options: dict[str, str] = field(default_factory=dict)  # those that decide a reply

    @classmethod
    def read(cls, config: IntakeConfig, model: ModelDescription, engine: EngineConfig | None = None) -> "IntakeSetup":
        """`engine` is the generation workers'."""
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
        return cls(
            name=name,
            template=template,
            sampling=sampling,
            aliases=tuple(aliases),
            unread_kwargs=tuple(unread),
            special_tokens=model_files.read_special_tokens(files),
            default_kwargs=kwargs,
            engine_options={option: getattr(engine, option) for option in _DECISIVE_OPTIONS} if engine else {},
        )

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
        self.info = ModelInfo(
            model=setup.name,
            vocab_size=model.architecture.vocab_size,
            max_model_len=max_model_len,
            end_ids=model.end_ids,
            settings_digest=_settings_digest(setup, model),
        )
        self.names = setup.names
        self.tokenizer = Tokenizer(model.tokenizer_json)
        self._setup = setup
        self._sampling = setup.sampling
        self._chats = setup.template and ChatBuilder(setup.template, self.info, self.tokenizer)
        self.unread = UnreadBytes()
        self.adapters: Collection[str] = ()
        self._adapter_templates: dict[str, AdapterTemplate] = {}  # by the adapter's name
        self._adapter_chats: dict[AdapterTemplate, Callable[[], ChatBuilder]] = {}

    def set_adapters(self, names: Collection[str], templates: Mapping[str, AdapterTemplate]) -> None:
        """The router calls this with each view. `templates` has those of the adapters that bring their own."""
        self.adapters = names
        if templates == self._adapter_templates:
            return
        self._adapter_templates = dict(templates)
        # Trying a template out takes a while, so its first request does that, off the event loop.
        self._adapter_chats = {
            template: self._adapter_chats.get(template) or cache(partial(self._adapter_builder, template))
            for template in templates.values()
        }

    def can_chat(self, adapter: str | None) -> bool:
        """Return whether there is a chat template for this adapter, or for the model itself."""
        return self._chats is not None or adapter in self._adapter_templates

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
        params = self._with_adapters_end(await self._settle(params), adapter)
        builder = self._builder_for(adapter)
        built = await run_sized(SHORT + 1 + size, lambda: builder().build(chat, params, streaming))
        return replace(built, request=replace(built.request, adapter_name=adapter))

    async def tokenize(
        self, source: str | Chat, add_special_tokens: bool | None, size: int, model: str | None = None
    ) -> list[int]:
        """Return the ids that a prompt would have, even if they are too many to generate from."""
        adapter = self.check_model(model)
        if isinstance(source, str):
            encode = partial(encode_prompt, source, add_special_tokens is not False, self.info, self.tokenizer)
            return await run_sized(size, partial(encode, must_fit=False))
        builder = self._builder_for(adapter)
        return await run_sized(
            SHORT + 1 + size, lambda: builder().prompt_ids(source, bool(add_special_tokens), must_fit=False)
        )

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        check_vocabulary("tokens", token_ids, self.info.vocab_size)
        return await run_sized(len(token_ids), self.tokenizer.decode, token_ids)

    def _builder_for(self, adapter: str | None) -> Callable[[], ChatBuilder]:
        """Return what gives the builder of this adapter's chats. Call that off the event loop."""
        if adapter in self._adapter_templates:
            return self._adapter_chats[self._adapter_templates[adapter]]
        if not (chats := self._chats):
            raise InvalidRequestError("the model has no chat template: start the server with --chat-template FILE")
        return lambda: chats

    def _with_adapters_end(self, params: SamplingParams, adapter: str | None) -> SamplingParams:
        """An adapter that teaches a base model to chat ends its turn on a token that is no end id of that model."""
        template = self._adapter_templates.get(adapter or "")
        end_id = self.tokenizer.added_ids.get(template.eos_token or "") if template else None
        if end_id is None or end_id in self.info.end_ids or params.ignore_eos:
            return params
        return params.unchecked(stop_token_ids=(*params.stop_token_ids, end_id))

    def _adapter_builder(self, own: AdapterTemplate) -> ChatBuilder:
        special_tokens = self._setup.special_tokens | ({"eos_token": own.eos_token} if own.eos_token else {})
        template = TemplateSource(own.source, None, special_tokens, self._setup.default_kwargs)
        try:
            return ChatBuilder(template, self.info, self.tokenizer)
        except StartupError as error:
            raise InvalidRequestError(f"the adapter's chat template cannot be used: {error}") from None


def _settings_digest(setup: IntakeSetup, model: ModelDescription) -> str:
    """Return a digest of what decides a reply, apart from weights and adapters, which have their own."""
    settings = [
        setup.template and asdict(setup.template),
        setup.special_tokens,
        setup.default_kwargs,
        setup.sampling.settings(),
        setup.engine_options,
        sorted(model.end_ids),
        hashlib.sha256(model.tokenizer_json.encode()).hexdigest(),
    ]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
