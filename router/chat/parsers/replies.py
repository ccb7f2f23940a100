"""A reply that has thoughts, and then content and calls, in any form but gpt-oss's."""

from baton.requests.markers import markers_of
from baton.router.chat.calls import Calls, Functions
from baton.router.chat.forms import CallForm, ThoughtForm
from baton.router.chat.parsers.finder import CallFinder
from baton.router.chat.parsers.scanner import SPACE, Ending, Scanner, Sink, Waiting


class _Trimmer:
    """Passes text on, but holds back the whitespace at its end, which is layout if a marker follows."""

    def __init__(self, sink: Sink) -> None:
        self.has_text = False
        self._sink = sink
        self._space: list[str] = []

    def add(self, part: str) -> None:
        if words := part.rstrip():
            self.flush()
            self._sink(words)
            self.has_text = True
        self._space.append(part[len(words) :])

    def flush(self) -> None:
        self._sink("".join(self._space))
        self._space = []


class _CallsInThoughts:
    """Watches thoughts for the calls that they end with. Any text after a call shows that it was only a draft."""

    def __init__(self, form: CallForm, functions: Functions, on_thoughts: Sink) -> None:
        self.calls = Calls()
        self._on_thoughts = on_thoughts
        self._held: list[str] = []  # the text of `calls.finished`
        self._text = Scanner()
        self._reading = CallFinder(self._text, form, functions, self.calls, self._add_text, self._held.append).read()

    def add(self, part: str, ending: Ending | None = None) -> None:
        self._text.feed(part, ending)
        next(self._reading, None)

    def release(self) -> None:
        self._on_thoughts("".join(self._held))
        self._held.clear()
        self.calls.finished.clear()

    def _add_text(self, part: str) -> None:
        self._held.append(part)
        if part.strip() or not self.calls.finished:
            self.release()


class ReplyParser:
    """Reads one choice's text. `form` is None if no call may be made."""

    def __init__(
        self,
        text: Scanner,
        form: CallForm | None,
        functions: Functions,
        calls: Calls,
        on_thoughts: Sink,
        on_content: Sink,
    ) -> None:
        self._text = text
        self._form = form
        self._functions = functions
        self._calls = calls
        self._on_thoughts = on_thoughts
        self._on_content = on_content

    def read(self, thoughts: ThoughtForm | None, has_started: bool) -> Waiting[None]:
        """`thoughts` is None if the model cannot think here. If thinking `has_started`, the prompt has its opener."""
        if thoughts and ((yield from self._take_opener(thoughts)) or has_started):
            if not (yield from self._read_thoughts(thoughts)):
                return
            yield from self._text.run(SPACE)
        if self._form:
            yield from self._read_answer(self._form)
        else:
            yield from self._text.until(markers_of(), self._on_content)

    def _take_opener(self, form: ThoughtForm) -> Waiting[bool]:
        """A model may write it twice, or although the prompt has it."""
        text = self._text
        start = text.mark()
        has_opener = bool((yield from text.take_all(form.opener)))
        if text.ran_out and form.opener.startswith(text.ahead(len(form.opener))):
            text.take_rest()
        elif not has_opener:
            text.rewind(start)
        return has_opener

    def _read_thoughts(self, form: ThoughtForm) -> Waiting[bool]:
        """Tell whether the thoughts were closed."""
        text = self._text
        thoughts = _Trimmer(self._on_thoughts)
        watcher = _CallsInThoughts(self._form, self._functions, thoughts.add) if self._form else None
        yield from text.run(SPACE)
        is_closed = yield from text.until(markers_of(form.closer), watcher.add if watcher else thoughts.add)
        yield from text.take(form.closer)
        if watcher:
            ends_turn = not is_closed and text.ending is Ending.TURN
            watcher.add("", Ending.TURN if ends_turn else Ending.STOP)
            if ends_turn and watcher.calls.finished:
                for call in watcher.calls.finished:
                    self._calls.begin(call.name, call.id)
                    self._calls.write(call.arguments)
                    self._calls.finish()
                return False
            watcher.release()
        if not is_closed:
            thoughts.flush()
        return bool(is_closed)

    def _read_answer(self, form: CallForm) -> Waiting[None]:
        """The text that follows the start of a call comes at the end, so a dialect's blocks do not alternate."""
        calls = self._calls
        content = _Trimmer(self._on_content)
        later: list[list[str]] = [[]]  # the stretches between calls

        def add_text(part: str) -> None:
            if calls.num_begun:
                later[-1].append(part)
            else:
                content.add(part)

        yield from CallFinder(self._text, form, self._functions, calls, add_text, lambda _: later.append([])).read()
        stretches = ["".join(parts) for parts in later]
        if not calls.finished:
            content.flush()
            self._on_content("".join(stretches))
        elif rest := "\n".join(filter(None, map(str.strip, stretches))):
            self._on_content(f"\n{rest}" if content.has_text else rest)
