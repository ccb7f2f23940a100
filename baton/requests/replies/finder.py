"""Finds the calls in a text, in any form but gpt-oss's, and hands each to the parser of its shape."""

import re
from functools import lru_cache

from baton.requests.markers import Markers, markers_of, start_of_piece
from baton.requests.replies.calls import Calls, Functions
from baton.requests.replies.forms import QWEN, QWEN_XML, BracedCall, CallForm, NamedCall, ObjectCall, TaggedCall
from baton.requests.replies.scanner import SPACE, Label, NoCallError, Scanner, Sink, Waiting
from baton.requests.replies.shapes.braces import read_braced_call
from baton.requests.replies.shapes.objects import FENCES, PUNCTUATION, ObjectParser, read_named_call
from baton.requests.replies.shapes.tags import TaggedParser

_XML_START = "<function="
_XML_END = "</function>"


@lru_cache(maxsize=64)
def _unopened_starts(form: CallForm, names: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """This is cached because an agent sends the same tools with every request, and there can be hundreds."""
    return form.unopened_starts(names), form.unopened_in_text(names)


class CallFinder:
    """Reads a text to its end. Each character goes to `on_text`, or else to `on_markup` if it belongs to a call.

    What began like a call and is none goes to `on_text` as it was written. The search goes on from where that call
    broke, and never from inside it: an example in one of its strings is no call.
    """

    def __init__(
        self, text: Scanner, form: CallForm, functions: Functions, calls: Calls, on_text: Sink, on_markup: Sink
    ) -> None:
        self._text = text
        self._form = form
        self._functions = functions
        self._calls = calls
        self._on_text = on_text
        self._on_markup = on_markup
        markers = set(form.markers)
        if QWEN.opener in form.openers:  # Granite's models also write Qwen's tags
            markers.add(QWEN.closer)
        self._markers = sorted(markers)
        self._unopened, unopened_in_text = _unopened_starts(form, tuple(functions))
        # An argument's tag outside a call is the rest of a call that has lost its start.
        self._stray = (form.call.before_key,) if isinstance(form.call, TaggedCall) else ()
        self._leading_starts = markers_of(*self._unopened) if form.opener else markers_of("{")
        self._starts = markers_of(*form.call_openers, *unopened_in_text, *self._stray)
        self._has_text = False
        self._follows_call = False
        self._next_in_list = ""  # how another call would start, if one has ended and its list or its tags have not

    def read(self) -> Waiting[None]:
        text = self._text
        while (yield from self._find_start()):
            start = text.mark()
            try:
                yield from self._read_call()
            except NoCallError:
                yield from self._give_up(start)
            else:
                self._follows_call = True
                text.label(Label.CALL)
                self._on_markup(text.since(start))

    def _find_start(self) -> Waiting[bool]:
        """Pass on the text before the next place where a call may start, and tell whether there is one."""
        text = self._text
        # More shapes count as a call at the start of the text, and right after another call.
        if self._follows_call or not self._has_text:
            start = text.mark()
            yield from text.run(SPACE, text.labelling(Label.CONTENT))
            space = text.since(start)
            goes_on = yield from text.sees(self._next_in_list)
            if goes_on or (yield from text.sees_marker(self._leading_starts)):
                self._on_text(space)
                return True
            text.rewind(start)
        return (yield from self._pass_text(self._starts, Label.CONTENT))

    def _pass_text(self, markers: Markers, label: Label) -> Waiting[bool]:
        """Pass on the text before the next marker, and tell whether there is one."""
        if (yield from self._text.until(markers, self._text.labelling(label, self._add_text))):
            return True
        piece = self._text.take_rest()  # it is empty unless the text was cut inside what may be a marker
        self._text.label(label)
        is_markup = any(marker.startswith(piece) for marker in self._markers)
        if piece and is_markup:
            self._on_markup(piece)
        else:
            self._add_text(piece)
        return False

    def _add_text(self, part: str) -> None:
        if part.strip():
            self._has_text = True
            self._follows_call = False
            self._next_in_list = ""
        self._on_text(part)

    def _read_call(self) -> Waiting[None]:
        text = self._text
        form = self._form
        opening = []
        if opener := (yield from text.take(*form.call_openers)):
            opening.append(opener)
            text.label(Label.CALL)
            yield from text.run(SPACE, text.labelling(Label.CALL))
        opening += yield from text.take_all(*form.call_openers, "[", *FENCES)
        is_opened = any(each in form.call_openers for each in opening) or bool(self._next_in_list and form.opener)
        is_object = bool((yield from text.sees("{")))
        if is_object:  # the models of every family write this form at times
            yield from ObjectParser(text, form, self._functions, self._calls, is_opened).read()
        elif isinstance(form.call, NamedCall):
            yield from read_named_call(text, form, self._functions, self._calls)
        elif isinstance(form.call, TaggedCall):
            yield from TaggedParser(text, form, self._functions, self._calls, self._unopened).read(is_opened)
        elif isinstance(form.call, BracedCall):
            yield from read_braced_call(text, form.call, self._functions, self._calls)
        elif form == QWEN and (yield from text.sees(_XML_START)):
            yield from TaggedParser(text, QWEN_XML, self._functions, self._calls, ()).read(is_opened)
        else:
            raise NoCallError
        may_be_fenced = isinstance(form.call, NamedCall) or any(each in FENCES for each in opening)
        after_arguments = text.mark()
        ending = yield from self._take_ending("```" if may_be_fenced and form.closer else "")
        try:
            if not (is_opened or (yield from self._is_meant(ending))):
                raise NoCallError
            self._calls.finish()
        except NoCallError:
            text.rewind(after_arguments)  # a broken call is skipped up to its closer, so that must be still to come
            raise
        is_closed = any(closer in ending for closer in (form.closer, QWEN.closer, "]"))
        self._next_in_list = ""
        if is_object and not is_closed:
            self._next_in_list = "{"
        elif isinstance(form.call, TaggedCall) and form.between is not None and not is_closed:
            self._next_in_list = form.call.start

    def _take_ending(self, fence: str) -> Waiting[list[str]]:
        """Take the markers and the punctuation after a call's arguments. Any may be missing or doubled."""
        text = self._text
        closers = [each for each in self._markers if each not in (*self._form.call_openers, *self._stray)]
        if self._form == QWEN:
            closers.append(_XML_END)
        yield from text.take_all(fence)
        ending = yield from text.take_all(*closers, *PUNCTUATION)
        if text.ran_out:
            start = text.mark()
            piece = text.take_rest()
            if not any(closer.startswith(piece) for closer in (*closers, fence)):
                text.rewind(start)
        return ending

    def _is_meant(self, ending: list[str]) -> Waiting[bool]:
        """Tell a call that has lost its opener from an example of one."""
        form = self._form
        if not form.opener or isinstance(form.call, NamedCall) or form.closer in ending:
            return True
        is_whole_reply = not self._has_text and (yield from self._text.ends_turn())
        return is_whole_reply and not isinstance(form.call, ObjectCall)  # bare JSON may be the answer

    def _give_up(self, start: int) -> Waiting[None]:
        """Pass on the text since `start`, which is no call, and the rest of what belongs to it."""
        text = self._text
        form = self._form
        was_begun = self._calls.is_open
        self._calls.abandon(is_cut=text.ran_out)
        was_opened = text.since(start).lstrip().startswith(form.call_openers)
        has_tags = self._stray and (was_begun or (yield from text.take(*self._stray, _XML_START)))
        if text.mark() == start:
            text.skip(1)
        if text.ran_out:
            text.take_rest()
        label = Label.CALL if was_begun or was_opened else Label.CONTENT
        text.label(label)
        self._pass_failed_call(text.since(start))
        if was_begun and was_opened and form.call_closers:
            yield from self._pass_text(markers_of(*form.call_closers), label)
        elif has_tags:
            yield from self._pass_text(markers_of(form.closer, form.opener), label)
        if label is Label.CALL:
            yield from text.label_ahead(label, *form.call_closers)

    def _pass_failed_call(self, written: str) -> None:
        """Pass on a failed call as text. A piece of a marker at a cut is none, nor are bare markers after a call."""
        is_cut = self._text.ran_out
        end = start_of_piece(written, self._markers) if is_cut else len(written)
        bare = re.sub("|".join(map(re.escape, self._markers)), "", written[:end])
        if (is_cut or self._follows_call) and not bare.strip(" \n[],;"):
            end = 0
        self._add_text(written[:end])
        if written[end:]:
            self._on_markup(written[end:])
