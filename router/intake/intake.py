"""Turns the prompts and chats that clients send into requests: tokenized, with defaults filled in, and checked."""

import asyncio
import hashlib
import importlib.metadata
import json
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any, TypeVar

from baton.chat import RESERVED_VARIABLES, Chat
from baton.concurrency import LONG, SHORT, run_sized
from baton.config import EngineConfig, IntakeConfig
from baton.errors import InvalidRequestError, NotFoundError, OverloadedError, StartupError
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
from baton.router.chat.images import check_has_no_image
from baton.router.chat.prompt import ChatBuilder
from baton.router.chat.reader import ChatRequest
from baton.router.chat.schemas import enforceable
from baton.router.chat.template import ChatTemplate, TemplateSource
from baton.router.images.reader import ImageReader, ReadChat, without_images
from baton.router.images.setup import ImageSetup
from baton.router.intake import model_files
from baton.router.intake.sampling_policy import Defaults, Profiles
from baton.transport.members import AdapterTemplate

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_UNREAD_BYTES = 2**30  # of all the long calls that are arriving, or that wait to be parsed and tokenized

# These options of the engine change what the model answers, and not only how fast or on which devices.
_DECISIVE_OPTIONS = ("backend", "load_format", "quantization", "compute_dtype", "kv_dtype", "draft_acceptance")
_IMAGE_OPTIONS = ("allowed_media_domains", "mm_processor_kwargs")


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
    engine_options: dict[str, str] = field(default_factory=dict)  # the values of `_DECISIVE_OPTIONS`
    images: ImageSetup | None = None
    why_no_images: str | None = None  # for a checkpoint that has a vision tower
    unused_image_options: tuple[str, ...] = ()  # the flags that were given, although the model takes no images

    @classmethod
    def read(cls, config: IntakeConfig, model: ModelDescription, engine: EngineConfig | None = None) -> "IntakeSetup":
        """Read the model's files. `engine` is the config of the generation workers."""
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
        images, why_no_images = _read_image_setup(config, model)
        unused = [] if images else [option for option in _IMAGE_OPTIONS if getattr(config, option)]
        return cls(
            name=name,
            template=template,
            sampling=sampling,
            aliases=tuple(aliases),
            unread_kwargs=tuple(unread),
            special_tokens=model_files.read_special_tokens(files),
            default_kwargs=kwargs,
            engine_options={option: getattr(engine, option) for option in _DECISIVE_OPTIONS} if engine else {},
            images=images,
            why_no_images=why_no_images,
            unused_image_options=tuple(f"--{option.replace('_', '-')}" for option in unused),
        )

    @property
    def names(self) -> tuple[str, ...]:
        """Return every name that the model answers to. Replies have the first."""
        return self.name, *self.aliases

    def describe(self) -> list[str]:
        """Return the lines that the operator is shown at the start."""
        lines = self.sampling.describe()
        if not self.template:
            lines.append("no chat: the model has no chat template, and --chat-template gives none")
        if self.unread_kwargs:
            keys = ", ".join(self.unread_kwargs)
            lines.append(f"--default-chat-template-kwargs has {keys}, which the model's chat template does not read")
        if self.images:
            lines.append(self.images.describe())
        lines += [f"{flag} has no effect, because the model takes no images" for flag in self.unused_image_options]
        return [f"  {line}" for line in lines]


def _read_image_setup(config: IntakeConfig, model: ModelDescription) -> tuple[ImageSetup | None, str | None]:
    """Return how images are prepared, or why they are not. A fault in the model's own files leaves it its text."""
    if not config.max_images:
        return None, "--limit-mm-per-prompt allows none"
    try:
        return ImageSetup.read(config, model), model.why_no_images
    except StartupError as error:
        if config.mm_processor_kwargs:
            raise
        logger.warning("model %r takes no images, because %s", model.name, error)
        return None, str(error)


class UnreadBytes:
    """Counts the bytes of the calls whose requests are not built yet.

    Long calls can arrive much faster than they are parsed and tokenized, and would otherwise fill the router's memory.
    """

    def __init__(self) -> None:
        self.total = 0

    @contextmanager
    def counting(self) -> Iterator[Callable[[int], None]]:
        """Count one call until the block ends. This yields a function that takes the size of each of the call's parts.

        That function raises `OverloadedError` once a long call no longer fits. A short call always fits.
        """
        own = 0

        def add(num_bytes: int) -> None:
            nonlocal own
            if own + num_bytes > LONG and self.total + num_bytes > MAX_UNREAD_BYTES:
                others_mib = (self.total - own) >> 20
                raise OverloadedError(f"the router has {others_mib} MiB of requests that it has yet to read")
            own += num_bytes
            self.total += num_bytes

        try:
            yield add
        finally:
            self.total -= own


class Intake:
    """Owns the tokenizer, the chat templates, the sampling defaults and the reader of images of one router.

    The front doors call it on the event loop. It moves long work to a thread, so that no stream waits for it.
    """

    def __init__(self, setup: IntakeSetup, model: ModelDescription, max_model_len: int) -> None:
        self.info = ModelInfo(
            model=setup.name,
            vocab_size=model.architecture.vocab_size,
            max_model_len=max_model_len,
            end_ids=model.end_ids,
            settings_digest=_settings_digest(setup, model),
            takes_images=setup.images is not None,
        )
        self.names = setup.names
        self.tokenizer = Tokenizer(model.tokenizer_json)
        self._setup = setup
        self._sampling = setup.sampling
        self._chats = setup.template and self._chat_builder(setup.template)
        self.unread = UnreadBytes()
        self.images = setup.images and ImageReader(setup.images, self.info, self.unread.counting)
        self.adapters: Collection[str] = ()
        self.adapter_tower_tensors: Mapping[str, str] = {}  # as the latest view has them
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
        """Refuse a name that is not served. Return the name if it is an adapter's, and None if it is the model's."""
        if name is None or name in self.names:
            return None
        if name not in self.adapters:
            others = f", with the adapters {', '.join(map(repr, self.adapters))}" if self.adapters else ""
            raise NotFoundError(f"model {name!r:.200} is not served here; {self.info.model!r} is{others}")
        return name

    async def build(
        self, prompts: Sequence[Any], params: SamplingParams, streaming: bool, model: str | None = None
    ) -> list[Request]:
        """Return a request for each prompt of one call."""
        adapter = self.check_model(model)
        params = await self._with_defaults(params)
        requests: list[Request] = []
        for prompt in prompts:
            if requests:
                await asyncio.sleep(0)  # other streams must go on while a call's many prompts are built
            size = (len(prompt) if isinstance(prompt, str | list) else 0) + len(params.allowed_token_ids or ())
            request = await run_sized(size, self._build_completion, prompt, params, streaming)
            requests.append(replace(request, adapter_name=adapter) if adapter else request)
        check_logits(requests, self.info)
        return requests

    def _build_completion(self, prompt: Any, params: SamplingParams, streaming: bool) -> Request:
        request = build_request(prompt, params, self.info, self.tokenizer, streaming)
        if images := self._setup.images:
            check_has_no_image(request.prompt_ids, self.tokenizer.added_ids[images.family.image_token])
        return request

    async def _with_defaults(self, params: SamplingParams) -> SamplingParams:
        """Add the server's sampling defaults. A schema that is not strict loses what cannot be enforced of it."""
        if isinstance(self._sampling, Profiles):
            params = self._sampling.apply(params)
        else:
            params = params.with_defaults(self._sampling.values)
        guide = params.guided_decoding
        if guide and not guide.strict:
            guide = await _run_in_thread(len(str(guide.json)), partial(enforceable, guide))
            return params.unchecked(guided_decoding=guide)
        return params

    async def build_chat(
        self, chat: Chat, params: SamplingParams, streaming: bool, size: int, model: str | None = None
    ) -> ChatRequest:
        """Return the request of a chat. `size` is the number of bytes that the call arrived in."""
        adapter = self.check_model(model)
        params = self._with_adapters_end_id(await self._with_defaults(params), adapter)
        builder = self._builder_for(adapter)
        must_fit = not params.truncate_prompt_tokens
        read = await self._read_images(chat, adapter, params.cache_salt or "", must_fit, size)
        built = await _run_in_thread(
            _size_of_text(chat, size), lambda: builder().build(read.chat, params, streaming, read.layouts)
        )
        return replace(built, request=replace(built.request, adapter_name=adapter, pixels=read.pixels))

    async def tokenize(
        self, source: str | Chat, add_special_tokens: bool | None, size: int, model: str | None = None
    ) -> list[int]:
        """Return the ids that a prompt would have, even if they are too many to generate from."""
        adapter = self.check_model(model)
        if isinstance(source, str):
            encode = partial(encode_prompt, source, add_special_tokens is not False, self.info, self.tokenizer)
            return await run_sized(size, partial(encode, must_fit=False))
        builder = self._builder_for(adapter)
        # This call has no cache salt, so it leaves nothing in the cache by which others could tell its images.
        read = await self._read_images(source, adapter, salt=None, must_fit=False, size=size)
        return await _run_in_thread(
            _size_of_text(source, size),
            lambda: builder().prompt_ids(read.chat, bool(add_special_tokens), must_fit=False, layouts=read.layouts),
        )

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        check_vocabulary("tokens", token_ids, self.info.vocab_size)
        return await run_sized(len(token_ids), self.tokenizer.decode, token_ids)

    async def close(self) -> None:
        if self.images:
            await self.images.close()

    async def _read_images(
        self, chat: Chat, adapter: str | None, salt: str | None, must_fit: bool, size: int
    ) -> ReadChat:
        if not chat.images:
            return ReadChat(chat)
        why_not = self._setup.why_no_images
        if tensor := self.adapter_tower_tensors.get(adapter or ""):
            why_not = f"Baton applies no adapter to a vision tower, and {adapter!r} changes it in {tensor:.200}"
        elif self.images:
            return await self.images.read(chat, salt, must_fit)
        return ReadChat(await run_sized(size, without_images, chat, why_not))

    def _chat_builder(self, template: TemplateSource) -> ChatBuilder:
        images = self._setup.images
        return ChatBuilder(template, self.info, self.tokenizer, images.family if images else None)

    def _builder_for(self, adapter: str | None) -> Callable[[], ChatBuilder]:
        """Return a function that gives the builder of this adapter's chats. Call it off the event loop."""
        if adapter in self._adapter_templates:
            return self._adapter_chats[self._adapter_templates[adapter]]
        chats = self._chats
        if not chats:
            raise InvalidRequestError("the model has no chat template: start the server with --chat-template FILE")
        return lambda: chats

    def _with_adapters_end_id(self, params: SamplingParams, adapter: str | None) -> SamplingParams:
        """Add the token that ends an adapter's turn. If it taught a base model to chat, that is no end id yet."""
        template = self._adapter_templates.get(adapter or "")
        end_id = self.tokenizer.added_ids.get(template.eos_token or "") if template else None
        if end_id is None or end_id in self.info.end_ids or params.ignore_eos:
            return params
        return params.unchecked(stop_token_ids=(*params.stop_token_ids, end_id))

    def _adapter_builder(self, own: AdapterTemplate) -> ChatBuilder:
        special_tokens = self._setup.special_tokens | ({"eos_token": own.eos_token} if own.eos_token else {})
        template = TemplateSource(own.source, None, special_tokens, self._setup.default_kwargs)
        try:
            return self._chat_builder(template)
        except StartupError as error:
            raise InvalidRequestError(f"the adapter's chat template cannot be used: {error}") from None


async def _run_in_thread(size: int, work: Callable[[], T]) -> T:
    """Keep work off the event loop even if its input is short. A template or a schema can be slow at any size."""
    return await run_sized(SHORT + 1 + size, work)


def _size_of_text(chat: Chat, size: int) -> int:
    """Return a call's size without its images, so that a short chat with a photo does not wait among the long ones."""
    return max(size - sum(len(image.source) for image in chat.images), 0)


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
    if setup.images:
        # Releases of Pillow resize some images differently.
        settings += [setup.images.process, setup.images.max_images, importlib.metadata.version("pillow")]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
