"""Parses a reply that is one text with markers in it: thoughts, and then content and calls. Only gpt-oss's is not."""

from baton.requests.markers import markers_of
from baton.requests.replies.calls import Calls, Functions
from baton.requests.replies.finder import CallFinder
from baton.requests.replies.forms import CallForm, Thinking, ThoughtForm
from baton.requests.replies.scanner import SPACE, Ending, Label, Scanner, Sink, Waiting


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
        self._text = Scanner()
        self.calls = Calls(self._text)
        self._on_thoughts = on_thoughts
        self._held: list[str] = []  # the text of `calls.finished`
        self._reading = CallFinder(self._text, form, functions, self.calls, self._add_text, self._held.append).read()

    def add(self, part: str, ending: Ending | None = None) -> None:
        self._text.feed(part, ending)
        next(self._reading, None)

    def release(self) -> None:
        """Pass the calls so far on as thoughts, because they were only drafts."""
        self._on_thoughts("".join(self._held))
        self._held.clear()
        self.calls.finished.clear()

    def _add_text(self, part: str) -> None:
        self._held.append(part)
        if part.strip() or not self.calls.finished:
            self.release()


class InlineParser:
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

    def read(self, thoughts: ThoughtForm, thinking: Thinking) -> Waiting[None]:
        """Read the reply. If no call may be made, this returns as soon as the content starts."""
        text = self._text
        if thinking is not Thinking.NO:
            has_opener = yield from self._take_opener(thoughts, thinking)
            if has_opener or thinking is Thinking.STARTED:
                is_closed = yield from self._read_thoughts(thoughts)
                if not is_closed:
                    return
                yield from text.run(SPACE, text.labelling(Label.MARKUP))
        if self._form:
            yield from self._read_answer(self._form)
        else:
            self._on_content(text.take_rest())
            text.label(Label.CONTENT)

    def _take_opener(self, form: ThoughtForm, thinking: Thinking) -> Waiting[bool]:
        """Take the opener of thoughts, if it comes. A model may write it twice, or although the prompt has it."""
        text = self._text
        start = text.mark()
        yield from text.run(SPACE, text.labelling(Label.THOUGHTS if thinking is Thinking.STARTED else Label.CONTENT))
        has_opener = bool((yield from text.take_all(form.opener)))
        if text.ran_out and form.opener.startswith(text.ahead(len(form.opener))):
            text.take_rest()
        elif not has_opener:
            text.rewind(start)
        return has_opener

    def _read_thoughts(self, form: ThoughtForm) -> Waiting[bool]:
        """Read the thoughts, and tell whether they were closed."""
        text = self._text
        thoughts = _Trimmer(self._on_thoughts)
        watcher = _CallsInThoughts(self._form, self._functions, thoughts.add) if self._form else None
        yield from text.run(SPACE)
        sink = text.labelling(Label.THOUGHTS, watcher.add if watcher else thoughts.add)
        is_closed = yield from text.until(markers_of(form.closer), sink)
        yield from text.take(form.closer)
        text.label(Label.MARKUP)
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
        """Read content and calls. Text after a call is passed on at the end, so a dialect's blocks do not alternate."""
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
            return
        rest = "\n".join(stretch.strip() for stretch in stretches if stretch.strip())
        if rest:
            self._on_content(f"\n{rest}" if content.has_text else rest)
