"""A conversation in OpenAI's form. Every entry point checks its conversations here."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, Literal, NotRequired, TypedDict, cast

from baton import checks
from baton.checks import (
    MAX_PROMPT_LENGTH,
    MAX_TEMPLATE_KWARGS_LENGTH,
    Check,
    allowing,
    boolean,
    ignored,
    many,
    one_of,
    record,
    string_or,
    text,
)
from baton.errors import InvalidRequestError
from baton.params import JSON_SCHEMA

MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_PARTS = 65_536  # content parts and tool calls of all messages

# Each request gives a template these variables, so `chat_template_kwargs` cannot set them.
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
FUNCTION_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_ASSISTANTS_ONLY = ("tool_calls", "reasoning_content", "prompt_token_ids", "generation_token_ids")


class FunctionCall(TypedDict):
    name: str
    arguments: str  # JSON


class ToolCall(TypedDict):
    """In a stream, a call's later parts have only its `index` and more of its arguments."""

    index: NotRequired[int]
    id: str
    type: Literal["function"]
    function: FunctionCall


@dataclass(frozen=True)
class Image:
    """An image in a checked message. Nothing has read its source yet."""

    source: str | bytes = field(repr=False)  # a data URL, an HTTP or HTTPS URL, or a file's bytes
    name: str  # where it stands in the client's request, such as messages[2].content[1]
    defect: str = ""  # why an agent's image has no source, such as "has a file_id"; an error puts it after the name
    continues_line: bool = False  # whether a line that stands in for it follows the text before it with no newline


class _MessageFields(TypedDict, total=False):
    role: str
    reasoning_content: str
    name: str
    tool_calls: list[ToolCall]
    tool_call_id: str
    prompt_token_ids: list[int]
    generation_token_ids: list[int]
    generation_log_probs: list[float]


class Message(_MessageFields, total=False):
    """A message without images. A reply is always one."""

    content: str


class MessageWithImages(_MessageFields):
    """A checked message whose content has at least one image. No two of its texts are neighbours."""

    content: list[str | Image]


AnyMessage = Message | MessageWithImages
Content = str | list[str | Image]


def join_parts(parts: Iterable[str | Image]) -> Content:
    """Return a message's content. A newline stands between two texts, and nothing between a text and an image.

    An empty text is kept. Therefore, if lines of text are put in the images' places and the parts are joined again,
    the content is what it would have been if those lines had been sent.
    """
    content: list[str | Image] = []
    for are_texts, group in groupby(parts, key=lambda part: isinstance(part, str)):
        run = list(group)
        content += ["\n".join(map(str, run))] if are_texts else run
    return content if any(isinstance(part, Image) for part in content) else "".join(map(str, content))


def stand_in_line(what: str, takes_images: bool) -> str:
    """Return the line that a model reads in the place of something that it cannot be given."""
    reason = "it cannot be shown to the model" if takes_images else "the model reads only text"
    return f"[{what} was left out here, because {reason}.]"


def with_stand_ins(content: Content, line_for: Callable[[Image], str | None]) -> Content:
    """Put a line of text in the place of each image for which `line_for` gives one."""
    if isinstance(content, str):
        return content
    parts: list[str | Image] = []
    for part in content:
        if isinstance(part, str) or (line := line_for(part)) is None:
            parts.append(part)
        elif part.continues_line:
            parts[-1] = f"{parts[-1]}{line}"
        else:
            parts.append(line)
    return join_parts(parts)


_any_text = text(MAX_PROMPT_LENGTH, 0)
_label = text(1024, 0)
_call_id = _any_text  # gateways append a signature of the model's thoughts, which has no bound
_ids = checks.token_ids(MAX_PROMPT_LENGTH)


@allowing(type="string", pattern=f"^{FUNCTION_NAME.pattern}$")
def function_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not FUNCTION_NAME.fullmatch(value):
        raise checks.refuse(name, "1 to 128 letters, digits or any of _.:/-", value)
    return value


# Clients send a reply's message back whole, with whatever they have added to it.
_open_record = partial(record, drops_unknown=True)
_text_part = _open_record({"type": one_of("text"), "text": _any_text}, ("type", "text"))
_refusal_part = _open_record({"type": one_of("refusal"), "refusal": _any_text}, ("type", "refusal"))


@allowing(type="string", minLength=1)
def _image_source(name: str, value: Any) -> str:
    """Take a URL. The error does not show the value, which may be a private image."""
    if not isinstance(value, str) or not value:
        raise checks.FieldError(f"{name} must be a data URL, or an HTTP or HTTPS URL", name)
    return value


# `detail` and vLLM's `uuid` are dropped: the model fixes an image's size, and only its content may name it in a cache.
_image_url = _open_record({"url": _image_source, "detail": ignored}, ("url",))
_image_part = _open_record(
    {"type": one_of("image_url"), "image_url": string_or(_image_source, _image_url), "uuid": ignored},
    ("type", "image_url"),
)
_OTHER_IMAGE_TYPES = ("image", "input_image", "image_embeds", "image_pil")
_MEDIA = {
    **dict.fromkeys(["input_audio", "audio_url", "audio"], "audio"),
    **dict.fromkeys(["video_url", "video"], "video"),
    **dict.fromkeys(["file", "input_file"], "files"),
}


@allowing(anyOf=[_text_part.schema, _refusal_part.schema, _image_part.schema])
def _part(name: str, value: Any) -> str | Image:
    if isinstance(value, Image):
        return value  # another dialect has checked it, and has named its place in that dialect's request
    kind = checks.mapping(name, value).get("type")
    if kind == "image_url":
        given = _image_part(name, value)["image_url"]
        return Image(given if isinstance(given, str) else given["url"], name)
    if kind in _OTHER_IMAGE_TYPES:
        raise checks.FieldError(f"{name} has the type {kind}, which is not supported: send an image_url part", name)
    if isinstance(kind, str) and kind in _MEDIA:
        raise checks.FieldError(f"{name} has the type {kind}, but the model takes no {_MEDIA[kind]}: send text", name)
    if kind == "refusal":
        return str(_refusal_part(name, value)["refusal"])
    one_of("text", "image_url")(f"{name}.type", kind)
    return str(_text_part(name, value)["text"])


_function_call = _open_record(
    {
        "id": _call_id,
        "type": one_of("function"),
        "function": _open_record({"name": _label, "arguments": _any_text}, ("name",)),
    },
    ("function",),
)
_custom_call = _open_record(
    {
        "id": _call_id,
        "type": one_of("custom"),
        "custom": _open_record({"name": _label, "input": _any_text}, ("name", "input")),
    },
    ("type", "custom"),
)


@allowing(anyOf=[_function_call.schema, _custom_call.schema])
def _call(name: str, value: Any) -> dict[str, Any]:
    """A call of a custom tool is a call of a function of one string."""
    if checks.mapping(name, value).get("type") != "custom":
        return _function_call(name, value)
    call = _custom_call(name, value)
    custom = call.pop("custom")
    arguments = json.dumps({"input": custom["input"]}, ensure_ascii=False)
    return call | {"type": "function", "function": {"name": custom["name"], "arguments": arguments}}


_message_fields = _open_record(
    {
        "role": one_of("system", "developer", "user", "assistant", "tool"),
        "content": string_or(_any_text, many(_part, MAX_PARTS)),
        "reasoning_content": _any_text,
        "reasoning": _any_text,
        "refusal": _any_text,
        "name": _label,
        "tool_calls": many(_call, MAX_TOOLS),
        "tool_call_id": _call_id,
        "prompt_token_ids": _ids,
        "generation_token_ids": _ids,
    },
    ("role",),
)
# Other servers give these keys a meaning, so dropping one would change the answer.
_UNSUPPORTED = {
    "function_call": "use tool_calls",
    "audio": "the model takes no audio",
    "images": "put image_url parts in its content",
    "prefix": "use continue_final_message",
    "partial": "use continue_final_message",
}


@allowing(**_message_fields.schema)
def _message(name: str, value: Any) -> AnyMessage:
    # An empty list means the same as a field that is left out, but empty content is still content.
    message = {key: item for key, item in _message_fields(name, value).items() if item != () or key == "content"}
    for key, advice in _UNSUPPORTED.items():
        if value.get(key):
            raise InvalidRequestError(f"{name}.{key} is not supported: {advice}")
    if isinstance(message.get("content"), tuple):
        message["content"] = join_parts(message["content"])
    if refusal := message.pop("refusal", ""):
        message["content"] = message.get("content") or refusal
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if message["role"] != "assistant":
        if wrong := [key for key in _ASSISTANTS_ONLY if key in message]:
            raise InvalidRequestError(f"{name}.{wrong[0]} belongs only in an assistant's message")
        if "content" not in message:
            raise InvalidRequestError(f"{name} needs content")
    if "prompt_token_ids" in message:
        if message.get("content") and "generation_token_ids" not in message:
            raise InvalidRequestError(f"{name} has prompt_token_ids, but no generation_token_ids for its content")
        message.setdefault("generation_token_ids", ())  # a turn can be aborted before its first token
    elif "generation_token_ids" in message:
        raise InvalidRequestError(f"{name} has generation_token_ids, but no prompt_token_ids")
    return cast(AnyMessage, {key: list(item) if isinstance(item, tuple) else item for key, item in message.items()})


_messages = many(_message, MAX_MESSAGES, 1)


@allowing(**_messages.schema)
def _conversation(name: str, value: Any) -> tuple[AnyMessage, ...]:
    if isinstance(value, list | tuple) and len(value) <= MAX_MESSAGES:
        lists = (each.get(key) for each in value if isinstance(each, Mapping) for key in ("content", "tool_calls"))
        if sum(len(each) for each in lists if isinstance(each, list | tuple)) > MAX_PARTS:
            raise InvalidRequestError(f"{name} may have {MAX_PARTS} content parts and tool calls in all")
    messages = _messages(name, value)
    with_ids = [message for message in messages if "prompt_token_ids" in message]
    for message in with_ids[:-1]:  # the ids of the last such turn include those of the earlier ones
        del message["prompt_token_ids"], message["generation_token_ids"]
    return messages


@dataclass(frozen=True)
class NamedTool:
    name: str


_function = record(
    {"name": function_name, "description": _any_text, "parameters": JSON_SCHEMA, "strict": boolean}, ("name",)
)
_tool = record({"type": one_of("function"), "function": _function, "cache_control": ignored}, ("function",))
_named = record({"type": one_of("function"), "function": record({"name": function_name}, ("name",))}, ("function",))
_allowed = record(
    {
        "type": one_of("allowed_tools"),
        "allowed_tools": record(
            {"mode": one_of("auto", "required"), "tools": many(_named, MAX_TOOLS, 1)}, ("mode", "tools")
        ),
    },
    ("type", "allowed_tools"),
)


@dataclass(frozen=True)
class _AllowedTools:
    """OpenAI's way to give both `tool_choice` and `allowed_tools`."""

    mode: str
    names: tuple[str, ...]


@allowing(anyOf=[_named.schema, _allowed.schema])
def _chosen_tools(name: str, value: Any) -> NamedTool | _AllowedTools:
    if checks.mapping(name, value).get("type") != "allowed_tools":
        return NamedTool(_named(name, value)["function"]["name"])
    allowed = _allowed(name, value)["allowed_tools"]
    return _AllowedTools(allowed["mode"], tuple(each["function"]["name"] for each in allowed["tools"]))


CHECKS: dict[str, Check[Any]] = {
    "messages": _conversation,
    "tools": many(_tool, MAX_TOOLS),
    "tool_choice": string_or(one_of("auto", "none", "required"), _chosen_tools),
    "allowed_tools": many(function_name, MAX_TOOLS, 1),
    "parallel_tool_calls": boolean,
    "chat_template_kwargs": checks.json_object(MAX_TEMPLATE_KWARGS_LENGTH),
    "reasoning_effort": text(32),
    "add_generation_prompt": boolean,
    "continue_final_message": boolean,
    "return_token_ids": boolean,
    "thinking_token_budget": checks.integer(0),
}
_chat_fields = record(CHECKS, ("messages",))


@dataclass(frozen=True, kw_only=True)
class Chat:
    """All of a chat request but its sampling settings. docs/chat.md says what each field means."""

    messages: Sequence[AnyMessage]
    tools: Sequence[dict[str, Any]] = ()
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    allowed_tools: Sequence[str] = ()
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    return_token_ids: bool = False
    # An agent sends its whole history with every turn. With this, a line of text stands in for an image that the model
    # cannot take, so that no old image ends the conversation. No client sets it: the dialects of agents do.
    stands_in_for_images: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Chat":
        return cls.of_checked(_chat_fields("", given))

    @classmethod
    def of_checked(cls, fields: dict[str, Any]) -> "Chat":
        """Make a chat of values that have already passed `CHECKS`."""
        if isinstance(choice := fields.get("tool_choice"), _AllowedTools):
            if "allowed_tools" in fields:
                raise InvalidRequestError("allowed_tools is given twice")
            fields = fields | {"tool_choice": choice.mode, "allowed_tools": choice.names}
        return cls(**fields)

    @property
    def images(self) -> list[Image]:
        """Return the images of all messages, the oldest first."""
        contents = (message.get("content") for message in self.messages)
        return [part for each in contents if isinstance(each, list) for part in each if isinstance(part, Image)]

    @property
    def callable_functions(self) -> list[dict[str, Any]]:
        names = [self.tool_choice.name] if isinstance(self.tool_choice, NamedTool) else self.allowed_tools
        return [tool["function"] for tool in self.tools if not names or tool["function"]["name"] in names]

    def __post_init__(self) -> None:
        names = [tool["function"]["name"] for tool in self.tools]
        last = self.messages[-1]
        choice = self.tool_choice
        continues = self.continue_final_message
        rules = (
            (len(set(names)) < len(names), "tools has two functions of one name"),
            (choice == "required" and not names, "tool_choice needs tools"),
            (isinstance(choice, NamedTool) and choice.name not in names, "tool_choice names no function in tools"),
            (not set(self.allowed_tools) <= set(names), "allowed_tools names a function that is not in tools"),
            (isinstance(choice, NamedTool) and self.allowed_tools, "a named tool_choice leaves no allowed_tools"),
            (continues and self.add_generation_prompt, "continue_final_message and add_generation_prompt disagree"),
            (continues and "tool_calls" in last, "continue_final_message cannot continue tool calls"),
            (
                not continues and "prompt_token_ids" in last,
                "the last message carries token ids: add a turn after it, or set continue_final_message",
            ),
        )
        for broken, message in rules:
            if broken:
                raise InvalidRequestError(message)
