"""Collects the items of an agent's history into chat messages."""

from dataclasses import dataclass, field, replace

from baton.chat import Content, Image
from baton.router.http.dialects.content import only_text
from baton.router.http.replies import Json

FAILED = ("failed", "error")  # a result with one of these statuses has failed
_ERROR_MARK = "Error"


@dataclass
class _Reply:
    """One turn of the assistant's. Its parts are joined once, so that many of them take time in proportion."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def as_message(self) -> Json:
        # Text that followed a call starts with its own line break.
        lines = (text if at == 0 or text.startswith("\n") else f"\n{text}" for at, text in enumerate(self.texts))
        message: Json = {"role": "assistant", "content": "".join(lines)}
        if self.thoughts:
            message["reasoning_content"] = "\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Conversation:
    """The thoughts, text and calls of one reply come as separate items, and make one message again."""

    def __init__(self) -> None:
        self._turns: list[Json | _Reply] = []

    def messages(self) -> list[Json]:
        return [turn.as_message() if isinstance(turn, _Reply) else turn for turn in self._turns]

    def say(self, role: str, content: Content) -> None:
        if role != "assistant":
            self._turns.append({"role": role, "content": _as_in_a_chat(content)})
            return
        reply = self._reply()
        if content:
            reply.texts.append(only_text(content))

    def think(self, text: str) -> None:
        if text:  # encrypted thoughts have none, and some templates refuse an empty turn
            self._reply().thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        self._reply().calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str, content: Content, has_failed: bool = False) -> None:
        """Add a tool's result. No template has a field for a failure, so the text says it."""
        if has_failed:
            content = _with_error_mark(content)
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": _as_in_a_chat(content)})

    def _reply(self) -> _Reply:
        if self._turns and isinstance(self._turns[-1], _Reply):
            return self._turns[-1]
        self._turns.append(reply := _Reply())
        return reply


def _with_error_mark(content: Content) -> Content:
    if isinstance(content, str):
        return _marked(content)
    first, *rest = content
    if isinstance(first, Image):
        return [_marked(""), replace(first, continues_line=True), *rest]
    return [_marked(first), *rest]


def _marked(text: str) -> str:
    return text if text[: len(_ERROR_MARK)].capitalize() == _ERROR_MARK else f"{_ERROR_MARK}: {text}"


def _as_in_a_chat(content: Content) -> str | list[Json | Image]:
    """Give content in the form that `Chat.parse` takes."""
    if isinstance(content, str):
        return content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
