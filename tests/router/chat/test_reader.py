"""Thoughts, content and tool calls are told apart, however the text arrives."""

import random

import pytest

from baton.requests.replies.forms import LLAMA, MISTRAL, QWEN, Thinking
from baton.requests.replies.parser import ReplyFormat, ReplyParser
from baton.requests.replies.scanner import Ending

NAMES = {"f": {}, "g": {}}
READINGS = {
    "qwen": ReplyFormat(Thinking.MAY_START, QWEN, NAMES),
    "thinking": ReplyFormat(Thinking.STARTED, QWEN, NAMES),
    "one call": ReplyFormat(Thinking.NO, QWEN, NAMES, parallel_calls=False),
    "llama": ReplyFormat(Thinking.NO, LLAMA, NAMES),
    "mistral": ReplyFormat(Thinking.NO, MISTRAL, NAMES),
    "plain": ReplyFormat(),
}
F = '{"name": "f", "arguments": {"a": 1.0}}'
G = '{"arguments": {"s": "</tool_call>}"}, "name": "g"}'
F_CALL = ("f", '{"a": 1.0}')
G_CALL = ("g", '{"s": "</tool_call>}"}')


def read(reading, parts):
    reader = ReplyParser(reading)
    news = [reader.add(part, Ending.TURN if at == len(parts) - 1 else None) for at, part in enumerate(parts)]
    return *map("".join, zip(*news, strict=True)), [(call.name, call.arguments) for call in reader.calls.finished]


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


NO_CALLS = [
    ("qwen", "a <tool"),
    ("qwen", " <thin"),
    ("qwen", "a <think>b</think> "),
    ("qwen", 'so <tool_call>\n{"name": "f", "argu'),
    ("qwen", tagged('{"name": "f", "arguments": {"a": NaN}}')),
    ("qwen", tagged('{"name": "\\ud800"}')),
    ("qwen", tagged('{"name": "f", "arguments": "no"}')),
    ("qwen", tagged('{"a": ' * 5000)),
    ("llama", '{"name": "Ann", "parameters": {}}'),
    ("llama", f"say {F}"),
    ("plain", f" <think>a</think>{tagged(F)}\n"),
]


@pytest.mark.parametrize(
    ("reading", "text", "expected"),
    [
        ("qwen", "<think>\nhm\n\nso\n</think>\n\nyes\n", ("hm\n\nso", "yes\n", [])),
        ("qwen", "<think>\ncut of", ("cut of", "", [])),
        ("qwen", f"<think>{tagged(F)}</think>no", (tagged(F), "no", [])),
        ("qwen", f"Look:\n{tagged(F)}\n{tagged(G)}\nDone.", ("", "Look:\nDone.", [F_CALL, G_CALL])),
        ("qwen", f"<tool_call>[{F}, {G}]</tool_call>", ("", "", [F_CALL, G_CALL])),
        ("qwen", '<tool_call>{"name": "h"}', ("", "", [("h", "{}")])),
        ("thinking", f"hm</think>\n\n{tagged(F)}", ("hm", "", [F_CALL])),
        ("one call", f"{tagged(F)}\n{tagged(G)}", ("", "", [F_CALL])),
        ("llama", f"\n{F.replace('arguments', 'parameters')}; {G}", ("", "", [F_CALL, G_CALL])),
        ("mistral", f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', ("", "", [F_CALL, G_CALL])),
        *((reading, text, ("", text, [])) for reading, text in NO_CALLS),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_text_is_read_the_same_whole_and_letter_by_letter(reading, text, expected):
    assert read(READINGS[reading], [text]) == read(READINGS[reading], list(text)) == expected


@pytest.mark.parametrize("reading", READINGS)
def test_no_way_of_cutting_a_text_changes_its_message(reading):
    rng = random.Random(0)
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", F, G, *"<{[];a \n\n"]
    for _ in range(1500):
        text = "".join(rng.choices(words, k=rng.randrange(8)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
        parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert read(READINGS[reading], parts) == read(READINGS[reading], [text]), parts


def test_text_is_sent_as_soon_as_it_can_be_no_marker():
    reader = ReplyParser(READINGS["qwen"])
    news = [reader.add(part) for part in ("<th", "ink>a", " </", "b</think>", "c <", "d")]
    assert news == [("", ""), ("a", ""), ("", ""), (" </b", ""), ("", "c"), ("", " <d")]


@pytest.mark.parametrize(
    ("whole", "marker", "expected"),
    [
        (f"<tool_call>\n{F}\n", "</tool_call>", ("", "", 1)),
        (f"{tagged(F)}\n", "<tool_call>", ("", "", 1)),
        ("so", "<tool_call>", ("", "so", 0)),
        ("", "<think>", ("", "", 0)),
        ("<think>hm", "</think>", ("hm", "", 0)),
    ],
)
def test_no_piece_of_a_marker_is_content_when_a_reply_is_cut_short(whole, marker, expected):
    for length in range(1, len(marker) + 1):
        reader = ReplyParser(READINGS["qwen"])
        assert (*reader.add(whole + marker[:length], Ending.CUT), len(reader.calls.finished)) == expected


def test_a_separator_at_the_cut_is_no_content():
    reader = ReplyParser(READINGS["mistral"])
    assert (*reader.add(f"[TOOL_CALLS][{F}, ", Ending.CUT), len(reader.calls.finished)) == ("", "", 1)
