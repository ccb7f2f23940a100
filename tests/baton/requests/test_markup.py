"""A worker and the router run one parser, so a stop string ends a reply only where the router sees content."""

import random

import pytest

from baton.requests.markup import MASK, Markup
from baton.requests.replies import forms
from baton.requests.replies.parser import ReplyParser
from baton.requests.replies.scanner import Ending, Label
from tests.baton.requests.test_text import generate, sent
from tests.router.chat.test_mutations import mutate, random_calls
from tests.support.replies import FORMS, calls_in, read, reading_of, work_of

WITH_TEXT_AFTER_CALLS = [name for name in FORMS if name not in ("LLAMA", "HARMONY")]


def masker_of(name, *stops):
    return Markup.of(reading_of(name), stops, {}).new_masker()


def masked(masker, text):
    """Return the masker after the text has come a character at a time, and all that it has given back."""
    parts = []
    for character in text:
        masker, part = masker.add(character, final=False)
        parts.append(part)
    return masker, "".join(parts)


def labels(name, parts):
    parser = ReplyParser(reading_of(name))
    for part in parts:
        parser.add(part)
    parser.add("", Ending.TURN)
    return [label for label, length in parser.take_labels() for _ in range(length)]


def test_every_form_has_a_name_for_the_wire():
    assert set(forms.CALL_FORMS.values()) == {getattr(forms, name) for name in FORMS}


@pytest.mark.parametrize("name", FORMS)
def test_what_is_labelled_content_is_the_routers_content_however_the_text_is_cut(name):
    rng = random.Random(0)
    before, after = {"LLAMA": ("", ""), "HARMONY": ("<|channel|>final<|message|>Q<|end|>", "")}.get(
        name, ("Q\n", "\nQ")
    )
    for _ in range(30):
        calls, _ = mutate(rng, getattr(forms, name).spell(random_calls(rng, name)))
        text = before + calls + after
        found = labels(name, text)
        assert found == labels(name, [text]) and len(found) == len(text), text
        watched = "".join(character for character, label in zip(text, found, strict=True) if label is Label.CONTENT)
        assert watched.count("Q") >= bool(before)
        content = iter(read(reading_of(name), [text])[0]["content"] + "<|end|>")
        assert all(character in content for character in "".join(watched.split()).replace("<|end|>", "")), text


@pytest.mark.parametrize(
    ("name", "value"),
    [("QWEN_XML", "</tool_call> HALT"), ("GLM", "</tool_call> HALT"), ("HARMONY", "<|channel|>final<|message|>HALT")],
)
def test_a_marker_inside_an_argument_does_not_expose_the_call_to_a_stop_string(name, value):
    call = "save", {"path": "a", "text": value}
    text = getattr(forms, name).spell([call])
    assert sent(reading_of(name), text, ["HALT"]) == (text, None)
    assert calls_in(read(reading_of(name), [text])[0]) == [call]


def test_a_call_of_llama_with_its_name_last_is_not_cut():
    text = '{"parameters": {"path": "HALT", "text": ""}, "name": "save"}'
    assert sent(reading_of("LLAMA"), text, ["HALT"]) == (text, None)


def test_a_stop_string_cannot_make_a_broken_call_whole():
    text = '[TOOL_CALLS]find[ARGS]{"query": "rain"}, limit: 5}'
    assert sent(reading_of("MISTRAL_NAMED"), text, ["limit"]) == (text, None)


@pytest.mark.parametrize("name", WITH_TEXT_AFTER_CALLS)
def test_a_stop_string_after_a_call_ends_the_reply_without_waiting_for_its_end(name):
    call = getattr(forms, name).spell([("save", {"path": "a", "text": "Result:"})])
    whole = generate(reading_of(name), f"{call}\nResult: made up\n" + "and more\n" * 200, stop="Result:")
    assert (whole.text, whole.finish.stop_reason) == (f"{call}\n", "Result:")
    assert len(whole.token_ids) < len(call.encode()) + 30


def test_text_that_only_mentions_a_marker_is_watched_again():
    assert sent(reading_of("QWEN"), "Write <tool_call> here. HALT no", ["HALT"]) == ("Write <tool_call> here. ", "HALT")


@pytest.mark.parametrize("name", FORMS)
def test_arguments_with_a_stop_string_in_them_are_not_held_back(name):
    text = getattr(forms, name).spell([("save", {"path": "a HALT b", "text": ""})])
    start = text[: text.index("HALT") + len("HALT b")]
    assert masked(masker_of(name, "HALT"), start)[1] == start.replace("HALT", MASK * 4)


def test_a_reply_without_a_stop_string_in_it_is_never_parsed():
    masker, text = masked(masker_of("QWEN", "HALT"), "<think>HAL</think>a H")
    assert (masker.parser, text) == (None, "<think>HAL</think>a ")


def test_forks_that_share_a_parser_each_get_their_own_answer():
    parent, _ = masked(masker_of("QWEN", "Q"), "<think>Q")
    assert parent.parser is not None
    assert masked(parent, "</think>Q")[1] == "</think>Q"
    assert masked(parent, "aQ")[1] == f"a{MASK}"


def masked_as_a_beam(masker, text):
    """Do as `masked`, but a sibling takes the parser away before every character."""
    parts = []
    for character in text:
        masker.add("Q", final=False)
        masker, part = masker.add(character, final=False)
        parts.append(part)
    return "".join(parts) + masker.add("", final=True)[1]


@pytest.mark.parametrize("name", FORMS)
def test_a_beam_that_restarts_its_parser_masks_what_one_parser_masks(name, monkeypatch):
    monkeypatch.setattr("baton.requests.markup._SEGMENT_LENGTH", 5)
    call = getattr(forms, name).spell([("save", {"path": "Q", "text": "Q"})])
    text = f"<think>a Q <think> Q</think>\nQ <think> Q {{Q}}\n\n{call}\nQ and Q"
    if name == "HARMONY":
        answer = "<|channel|>final<|message|>Q <think> Q {Q} Q and Q<|end|><|start|>assistant"
        text = f"<|channel|>analysis<|message|>a Q Q<|end|><|start|>assistant{answer}{call}"
    whole = masker_of(name, "Q").add(text, final=True)[1]
    assert whole.count("Q") >= 5 and text.count("Q") > whole.count("Q")
    for shift in range(5):  # a segment ends at every place in turn
        found = masked_as_a_beam(masker_of(name, "Q"), " " * shift + text)[shift:]
        assert [each == "Q" for each in found] == [each == "Q" for each in whole]


@pytest.mark.parametrize(
    ("start", "repeated", "is_content"),
    [
        ("<think>", "a Q ", False),
        ("", "a Q ", True),
    ],
    ids=["thoughts", "content"],
)
def test_the_work_of_beams_is_in_proportion_to_length(start, repeated, is_content, monkeypatch):
    monkeypatch.setattr("baton.requests.markup._SEGMENT_LENGTH", 8)

    def work(count):
        texts = []
        done = work_of(lambda: texts.append(masked_as_a_beam(masker_of("QWEN", "Q"), start + repeated * count)))
        assert texts[0].count("Q") == (count if is_content else 0)
        return done

    assert work(160) < 5 * work(40)


def test_every_beam_finds_a_stop_string_after_a_long_call_that_is_full_of_it():
    call = forms.QWEN.spell([("save", {"path": "a", "text": "long Q " * 60})])
    beams = [masker_of("QWEN", "Q")] * 8
    for character in f"{call}\n":  # all the beams come from the first
        beams = [beams[0].add(character, final=False)[0] for _ in beams]
    assert [beam.add("Q", final=False)[1] for beam in beams] == ["Q"] * 8
