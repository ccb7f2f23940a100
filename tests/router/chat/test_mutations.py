"""Replies whose markers are dropped, doubled and misplaced never give a call that the model did not mean."""

import random
import re

import pytest

from baton.requests.replies import forms
from baton.requests.replies.channels import MAX_HEADER_LENGTH
from baton.requests.replies.forms import Thinking
from tests.support.replies import FORMS, calls_in, read, read_both_ways, reading_of, work_of

MARKER = re.compile(r"(<[^<>\s]+(?: name=[^<>]+)?>|\[[A-Z_]+\]|```(?:json)?| to=functions\.|^\{|\}$)")
STRINGS = ["a.txt", "hi", "two\nlines", 'say "é😀"', "x < y", "7", "ends with a break\n", "{", ""]
each_form = pytest.mark.parametrize("name", FORMS)


def random_calls(rng, name):
    def call():
        optional = [("limit", rng.randrange(99)), ("tags", ["a", {"b": 1}]), ("under", rng.choice(STRINGS))]
        return rng.choice(
            [
                ("save", {"path": rng.choice(STRINGS), "text": rng.choice(STRINGS)}),
                ("find", dict([("query", rng.choice(STRINGS)), *rng.sample(optional, rng.randrange(4))])),
                ("clock", {}),
            ]
        )

    return [call() for _ in range(1 if name in ("LLAMA", "HARMONY") else rng.randint(1, 2))]


def mutate(rng, text):
    """Return the text with one marker dropped, doubled or moved, and which of these it was."""
    pieces = MARKER.split(text)  # every second one is a marker
    if len(pieces) == 1:
        return text, "drop"
    at = rng.randrange(1, len(pieces), 2)
    kind = rng.choice(["drop", "double", "misplace"])
    marker = pieces[at]
    gap = rng.choice(["", "\n"])
    if kind == "double":
        pieces[at] += gap + marker
        return "".join(pieces), kind
    del pieces[at]
    # The marker's line break may go with it. Not so after a value whose own last line break would stand in for it.
    is_verbatim = marker == "</arg_value>" or (marker.endswith("parameter>") and not pieces[at - 1].startswith("\n"))
    if gap and not (is_verbatim and pieces[at - 1].endswith("\n")):
        pieces[at] = pieces[at].removeprefix("\n")
    if kind == "misplace":
        pieces.insert(rng.randint(0, len(pieces)), marker + gap)
    return "".join(pieces), kind


def is_written_out(name, call, text):
    """A marker that lands in a value can leave a flawless call with that value, which no reader could tell apart."""
    form = getattr(forms, name)
    if isinstance(form.call, forms.BracedCall):
        return form.call.spell(*call) in text
    if not isinstance(form.call, forms.TaggedCall):
        return False
    has_values = all(form.call.spell_value(value) + form.call.value_end in text for value in call[1].values())
    whole = form.spell([call]) if form.between is None else form.call.spell(*call)  # calls may share their opener
    return has_values and "".join(whole.split()) in "".join(text.split())


def check(name, rng, num_slips):
    """Check one random reply. Return whether all of its calls were read."""
    meant = random_calls(rng, name)
    text = getattr(forms, name).spell(meant)
    kinds = []
    for _ in range(num_slips):
        text, kind = mutate(rng, text)
        kinds.append(kind)
    if name == "HARMONY":
        text = rng.choice(["", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"]) + text
    else:
        text = rng.choice(["", "<think>Hm.</think>\n\n", "<think>Hm.\n", "Let me look.\n" * (name != "LLAMA")]) + text
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(30)))
    parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    message, _ = read_both_ways(name, text, parts)
    made = calls_in(message)
    unused = list(meant)
    for call in made:
        if call in unused:
            unused.remove(call)
        else:
            assert "misplace" in kinds and is_written_out(name, call, text), (text, call)
    if not made:
        said = message["content"] + message.get("reasoning_content", "")
        assert all(key in said for _, arguments in meant for key in arguments if key in text), text
    return made == meant


@each_form
def test_a_reply_with_a_slip_gives_only_calls_that_were_meant(name):
    rng = random.Random(0)
    num_read = sum(check(name, rng, num_slips=1) for _ in range(150))
    assert num_read >= 40, "a reader that gave up on every slip would pass the rest of this test"


def assert_in_proportion(name, make_text, thinking=Thinking.MAY_START):
    """Four times the text takes about four times the work, whole or streamed. The square would take 16 times."""
    reading = reading_of(name, thinking=thinking, streams_calls=True)

    def work(size, part_length):
        text = make_text(size)
        parts = [text[at : at + part_length] for at in range(0, len(text), part_length)]
        return work_of(lambda: read(reading, parts))

    # gpt-oss's header is read again with each part, up to its limit.
    size = max(4, MAX_HEADER_LENGTH // len(make_text(1)) + 1 if name == "HARMONY" else 0)
    work(1, 7)  # this fills the caches
    for part_length in (7, 10**6):
        assert work(4 * size, part_length) < 6 * work(size, part_length), make_text(2)


@each_form
def test_work_is_in_proportion_to_the_length_of_replies_with_slips(name):
    rng = random.Random(0)
    for _ in range(2):
        text, _ = mutate(rng, getattr(forms, name).spell(random_calls(rng, name)[:1]))
        assert_in_proportion(name, lambda size, text=text: text * size)


@each_form
def test_work_is_in_proportion_to_the_number_of_unclosed_openings(name):
    text = getattr(forms, name).spell([("save", {"path": "PATH", "text": ""})])
    for opening in (MARKER.search(text)[0], text[: text.index("save") + 4], text[: text.index("PATH")]):
        assert_in_proportion(name, lambda size, opening=opening: opening * size)


@pytest.mark.parametrize("call", ["<tool_call>clock</tool_call>", '<tool_call><function name="clock"></function>'])
def test_work_is_in_proportion_to_the_number_of_calls_with_a_slip(call):
    assert_in_proportion("QWEN_XML", lambda size: call * 10 * size)


@pytest.mark.parametrize("name", ["QWEN", "QWEN_XML", "LLAMA", "HARMONY"])
def test_work_is_in_proportion_to_a_run_of_spaces_anywhere(name):
    call = getattr(forms, name).spell([("save", {"path": "PATH", "text": ""})])
    for before in ("", "So", "<think>Hm", "<think></think>", call[: call.index("PATH")], call[:-12], call):
        assert_in_proportion(name, lambda size, before=before: before + " " * 100 * size + "a")
