"""One choice's tool calls, and what its client is sent of them.

A stream cannot take back the start of a call that later breaks off or turns out to be ambiguous. So a call's last
brace is sent only once the call is sure: the arguments of an unfinished call never become a JSON object.
Some clients, such as LangChain and Anthropic's SDK, would complete that JSON and run the call. So the arguments of a
call that the model broke end in text that they cannot complete.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.chat import FUNCTION_NAME
from baton.outputs import is_object
from baton.requests.replies.parameters import Schema
from baton.requests.replies.scanner import Label, NoCallError, Scanner

Functions = Mapping[str, Schema]  # the parameters of each tool that was offered

# The brackets do not match. If the arguments broke off inside a string, the quote ends it and the second pair counts.
BROKEN_END = ' [} this call is broken " [}'


@dataclass
class CallPart:
    """A call or, in a stream, more of its arguments. Only the first part has the name."""

    index: int
    name: str
    id: str  # empty unless the model wrote one
    arguments: str


@dataclass
class _OpenCall:
    name: str
    id: str
    index: int | None = None  # None until the client is told of the call
    arguments: list[str] = field(default_factory=list)
    num_sent: int = 0  # how many parts of `arguments` a stream has had
    held: str = ""  # a brace that may be the last one


def offered_name(written: str, functions: Functions) -> str | None:
    """Return the tool that a name means, if any. Models often put the namespace `functions` before it."""
    return next((name for name in (written, written.removeprefix("functions.")) if name in functions), None)


class Calls:
    """Owns the calls in one text. For each, a parser calls `begin` and `write`, and then `finish` or `abandon`.

    Unless `several` calls are allowed, only the first that is finished is kept.
    """

    def __init__(self, text: Scanner, several: bool = True) -> None:
        self._text = text
        self.finished: list[CallPart] = []
        self.num_begun = 0  # the calls that a stream has told of, finished or not
        self._several = several
        self._open: _OpenCall | None = None
        self._parts: list[CallPart] = []

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def all_finished(self) -> bool:
        """Return whether there are calls, and none that a stream has told of has broken."""
        return 0 < len(self.finished) == self.num_begun

    def begin(self, name: str, call_id: str = "", is_likely: bool = True) -> None:
        """Open a call. A stream tells of it at once if it `is_likely`, and otherwise only when it is finished."""
        if not FUNCTION_NAME.fullmatch(name):
            raise NoCallError
        self._open = _OpenCall(name, call_id)
        if is_likely:
            self._announce(self._open)

    def write(self, text: str) -> None:
        """Add to the open call's arguments. All the text that has been taken so far then belongs to the call."""
        assert self._open
        self._open.arguments.append(text)
        self._text.label(Label.CALL)

    def finish(self) -> None:
        call = self._open
        assert call
        arguments = "".join(call.arguments)
        if not is_object(arguments):
            raise NoCallError
        if call.index is None:
            self._announce(call)
        if call.index is not None:  # it has no index if it is one call too many
            self._send(call, is_finished=True)
            self.finished.append(CallPart(call.index, call.name, call.id, arguments))
        self._open = None

    def abandon(self, is_cut: bool) -> None:
        """Drop the open call, if any. One that a limit cut off just ends, as in OpenAI's and Anthropic's streams."""
        if call := self._open:
            self._send(call, is_finished=False)
            if call.index is not None and not is_cut:
                self._add_arguments(call.index, BROKEN_END)
        self._open = None

    def take_parts(self) -> list[CallPart]:
        """Return what a stream has not had yet, with at most one part of each call."""
        if self._open:
            self._send(self._open, is_finished=False)
        parts = self._parts
        self._parts = []
        return parts

    def _announce(self, call: _OpenCall) -> None:
        if self._several or not self.finished:
            call.index = self.num_begun
            self.num_begun += 1
            self._parts.append(CallPart(call.index, call.name, call.id, ""))

    def _send(self, call: _OpenCall, is_finished: bool) -> None:
        if call.index is None:
            return
        unsent = call.held + "".join(call.arguments[call.num_sent :])
        call.num_sent = len(call.arguments)
        call.held = "}" if unsent.endswith("}") and not is_finished else ""
        self._add_arguments(call.index, unsent.removesuffix(call.held))

    def _add_arguments(self, index: int, text: str) -> None:
        if self._parts and self._parts[-1].index == index:
            self._parts[-1].arguments += text
        elif text:
            self._parts.append(CallPart(index, "", "", text))
