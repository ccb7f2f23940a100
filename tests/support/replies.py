"""Reading a model's text as the router does, without a model."""

import json
import sys

from baton import SamplingParams
from baton.outputs import ChoiceDelta, Finish, FinishReason, as_unstreamed, join_deltas
from baton.requests.builder import Request
from baton.requests.replies import forms
from baton.requests.replies.forms import Thinking
from baton.requests.replies.parser import ReplyFormat
from baton.requests.replies.scanner import Scanner
from baton.router.chat.reader import ChatRequest, MessageReader

FORMS = [name for name, form in vars(forms).items() if isinstance(form, forms.CallForm)]
_STRING = {"type": "string"}
FUNCTIONS = {
    "save": {"properties": {"path": _STRING, "text": _STRING}, "required": ["path", "text"]},
    "find": {
        "properties": {"query": _STRING, "limit": {"type": "integer"}, "tags": {"type": "array"}, "under": _STRING},
        "required": ["query"],
    },
    "clock": {"properties": {}},
}
END_OF_TURN = Finish(FinishReason.END_ID)
_SCANNING = {"strip", "lstrip", "rstrip", "split", "replace", "partition", "rpartition", "find"}


def reading_of(name, functions=FUNCTIONS, thinking=Thinking.MAY_START, **options):
    thoughts = forms.ANALYSIS if name == "HARMONY" else forms.THINK
    return ReplyFormat(thinking, getattr(forms, name), functions, thoughts=thoughts, **options)


def deltas(reading, parts, finish=END_OF_TURN):
    reader = MessageReader(ChatRequest(Request("", [1], SamplingParams(seed=0)), reading, False))
    return reader.read([*(ChoiceDelta(0, 0, text=part) for part in parts), ChoiceDelta(0, 0, finish=finish)])


def read(reading, parts, finish=END_OF_TURN):
    """Return the joined message, and the finish reason."""
    (joined,) = join_deltas(deltas(reading, parts, finish))
    return joined.message, joined.finish.label


def read_both_ways(name, text, parts=None, finish=END_OF_TURN, **options):
    """Return the whole reply, after checking that a stream of these parts, or else of letters, agrees with it."""
    whole, label = read(reading_of(name, **options), [text], finish)
    streaming = reading_of(name, streams_calls=True, **options)
    streamed = read(streaming, text if parts is None else parts, finish)
    assert streamed == read(streaming, [text], finish), text
    assert (as_unstreamed(streamed[0]), streamed[1]) == (whole, label), text
    if label == "tool_calls":
        assert len(streamed[0]["tool_calls"]) == len(whole["tool_calls"]), text
    return whole, label


def calls_in(message):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def work_of(action):
    """Count the calls that `action` makes, and the letters that its scanners and its methods of strings go over."""
    work = 0

    def count(frame, event, function):
        nonlocal work
        work += 1
        if event == "c_call" and function.__name__ in _SCANNING and isinstance(function.__self__, str):
            work += len(function.__self__)
        elif event == "return" and frame.f_code is Scanner.feed.__code__:
            work += len(frame.f_locals["self"]._text)
        elif event == "call" and frame.f_code is Scanner.skip.__code__:
            work += frame.f_locals["length"]

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(before)
    return work
