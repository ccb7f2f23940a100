"""Chat templates, rendered as transformers renders them.

A template comes with a model, so it is not trusted: it can reach nothing but its variables, change none of
them, and has a budget of loop turns and of text.
"""

import json
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from baton.checks import MAX_PROMPT_LENGTH
from baton.errors import ContextLengthError, InvalidRequestError, StartupError

MAX_STEPS = 1_000_000  # loop turns and calls
_DICT_ATTRIBUTES = frozenset(dir(dict))
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# Nemotron's earlier templates have no such variable. They look for these words in the system message: on, and off.
_THINKING_WORDS = (("/think", "/no_think"), ("{'reasoning': True}", "{'reasoning': False}"))

_steps: ContextVar[Iterator[int]] = ContextVar("steps")


@dataclass(frozen=True)
class TemplateSource:
    default: str
    tool_use: str | None  # some models have a separate template for requests with tools
    special_tokens: dict[str, str]  # such as bos_token
    default_kwargs: dict[str, Any] = field(default_factory=dict)  # for the variables that a request leaves unset


def _step() -> None:
    if next(_steps.get()) > MAX_STEPS:
        raise SecurityError(f"it took more than {MAX_STEPS} steps")


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
    """Stand in for Jinja's `tojson`, which sorts keys and escapes HTML. No model was trained on that."""
    sort_keys = more.get("sort_keys", False)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _Namespace(Namespace):
    """Libraries call an object's underscore attributes without asking the sandbox, so a template may set none."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have {name!r}")
        super().__setitem__(name, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks text for trainers, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters |= {"tojson": _to_json, "counted": _counted}
        self.globals = {
            "range": self.globals["range"],
            "dict": lambda *pairs, **values: dict(*pairs, **values),  # the class would lend its methods
            "namespace": lambda *pairs, **values: _Namespace(*pairs, **values),
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look in a dict first. Templates mostly evaluate the like of `message.role`, which is slow in Jinja."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """For these three types, Jinja's slow tests come down to the one on the name."""
        if type(obj) in (str, LoopContext, _Namespace):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _step()
        return super().call(context, function, *arguments, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(each) if isinstance(each, str | list | tuple) else abs(each) for each in (left, right)]
        if sizes[0] * sizes[1] > MAX_PROMPT_LENGTH or (operator == "**" and sizes[1] > 64):
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        sandbox = _Sandbox()
        try:
            tree = sandbox.parse(source)
            # Templates often test a variable and then set its default, so every name that is read counts.
            self.variables = {each.name for each in tree.find_all(nodes.Name) if each.ctx == "load"}
            # These are the keys and values that the template knows by name.
            self.words = {each.attr for each in tree.find_all(nodes.Getattr)}
            self.words |= {each.value for each in tree.find_all(nodes.Const) if isinstance(each.value, str)}
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
            self._template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"line {error.lineno} of the chat template: {error.message}") from None
        if "messages" not in self.variables:
            raise StartupError("the chat template never reads `messages`")
        self._thinking_words = None
        if not self.thinking_switch:
            self._thinking_words = next((pair for pair in _THINKING_WORDS if self.words.issuperset(pair)), None)
        if self._thinking_words:
            self.variables.add("enable_thinking")  # `render` stands in for the template
        self._needs_parts = False
        self._needs_parts = not self._writes("<text>") and self._writes([{"type": "text", "text": "<text>"}])

    def _writes(self, content: Any) -> bool:
        """Return whether a user's content comes out. SmolVLM's first template reads only lists, and drops a string."""
        try:
            return "<text>" in self.render({"messages": [{"role": "user", "content": content}]})
        except InvalidRequestError:
            return False

    @property
    def thinking_switch(self) -> str | None:
        """Return the variable that turns the model's thoughts on and off, if the template has one."""
        return next((name for name in _THINKING_SWITCHES if name in self.variables), None)

    def name_for(self, key: str) -> str:
        """Return this template's name for a key of `chat_template_kwargs`."""
        return self.thinking_switch if key == "enable_thinking" and self.thinking_switch else key

    def render(self, variables: dict[str, Any]) -> str:
        if self._thinking_words and "enable_thinking" in variables:
            messages = _with_thinking_word(variables["messages"], self._thinking_words, variables["enable_thinking"])
            variables = variables | {"messages": messages}
        if self._needs_parts:
            variables = variables | {"messages": list(map(_with_text_as_part, variables["messages"]))}
        _steps.set(count())
        parts = []
        length = 0
        try:
            for part in self._template.generate(self._special_tokens | variables):
                parts.append(part)
                length += len(part)
                if length > MAX_PROMPT_LENGTH:
                    break
        except Exception as error:  # it is a program, and a conversation that it did not expect can raise anything
            reason = str(error)[:500].encode(errors="backslashreplace").decode()
            raise InvalidRequestError(f"the chat template refused these messages: {reason}") from None
        if length > MAX_PROMPT_LENGTH:
            raise ContextLengthError(f"the prompt is too long: it may have {MAX_PROMPT_LENGTH} characters")
        return "".join(parts)


def _with_text_as_part(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_thinking_word(messages: list[dict[str, Any]], words: tuple[str, str], thinks: bool) -> list[dict[str, Any]]:
    """Add the word that turns thinking on or off to the system message, unless that has one of the two."""
    word = words[0] if thinks else words[1]
    first, *others = messages
    if first["role"] != "system":
        return [{"role": "system", "content": word}, *messages]
    if any(each in first["content"] for each in words):
        return messages
    return [first | {"content": f"{first['content']}\n{word}"}, *others]
