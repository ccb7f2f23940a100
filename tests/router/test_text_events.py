"""A chunk that has only text takes a quick way to the client, and must arrive as the very same bytes."""

import asyncio
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import pytest

from baton import SamplingParams
from baton.outputs import ChoiceDelta, Finish, FinishReason, Usage, as_text_delta
from baton.requests.builder import Request
from baton.router.chat.reader import ChatRequest, MessageReader
from baton.router.grpc.inference import _Built
from baton.router.http import sending
from baton.router.http.routes import DIALECTS
from baton.router.reply import Reply
from tests.support.chats import HELLO
from tests.support.replies import reading_of

TEXTS = ["<think>", "Hm", ' "é😀"', "\n", "so", "</think>", "\n\n", "One", " \\ \x00", "", " <", "two", "<tool_call>"]
TEXTS += ['{"name": "save", ', '"arguments": {"pa', 'th": "a"}}', "</tool_call>", "after"]
REQUEST = Request("abc", [1, 2], SamplingParams(seed=0))
CHAT = ChatRequest(REQUEST, reading_of("QWEN", streams_calls=True), False)
USAGE = {"stream_options": {"continuous_usage_stats": True}}
CUSTOM = {"tools": [{"type": "custom", "custom": {"name": "save"}}]}


class FixedIntake:
    info = SimpleNamespace(model='the "é" model')
    tokenizer = SimpleNamespace(encode=lambda text, add_special_tokens: list(text))

    async def build(self, prompts, params, *_):
        return [replace(REQUEST, params=params)]

    async def build_chat(self, *_):
        return CHAT


def batches(size):
    pieces = [ChoiceDelta(0, position, [7], text) for position, text in enumerate(TEXTS)]
    pieces += [ChoiceDelta(0, len(TEXTS), [1], finish=Finish(FinishReason.END_ID)), Usage(2, len(TEXTS) + 1, 0, 0)]
    return [pieces[start : start + size] for start in range(0, len(pieces), size)]


async def streamed(path, body, size):
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    dialect = DIALECTS[path]
    renderer = await dialect.build(FixedIntake(), dialect.parse(body | {"stream": True}), 0)
    reply = Reply(1)
    relaying = asyncio.create_task(sending._EventStream(renderer, send).relay(reply))
    for pieces in batches(size):
        reply.add(0, pieces)
        await asyncio.sleep(0)
    reply.close()
    await relaying
    return b"".join(sent)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/completions", {"prompt": "a", **USAGE}),
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/chat/completions", {"messages": HELLO, **USAGE, **CUSTOM}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/messages", {"messages": HELLO}),
    ],
)
def test_a_stream_has_the_same_bytes_without_the_quick_way(monkeypatch, path, body, size):
    monkeypatch.setattr("time.time", lambda: 1000.0)
    sized = []
    monkeypatch.setattr(sending, "estimate_size", lambda pieces: sized.append(pieces) or 0)
    quick = asyncio.run(streamed(path, body, size))
    assert len(sized) <= 3, "only the first chunk and the last ones take the general way"
    sized.clear()
    monkeypatch.setattr(sending, "as_text_delta", lambda batch: None)
    assert asyncio.run(streamed(path, body, size)) == quick
    assert len(sized) == len(batches(size))


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_grpc_stream_has_the_same_messages_without_the_quick_way(is_chat):
    quick, general = (_Built(REQUEST, MessageReader(CHAT) if is_chat else None, None) for _ in range(2))
    first, *middle, _ = batches(3)
    assert list(quick.responses(deepcopy(first))) == list(general.responses(first))
    for pieces in middle:
        delta = as_text_delta([(0, piece) for piece in pieces])
        assert [quick.text_response(delta)] == list(general.responses(pieces))


@pytest.mark.parametrize(
    "later",
    [
        (0, ChoiceDelta(1, 2, [7])),
        (1, ChoiceDelta(0, 2, [7])),
        (0, ChoiceDelta(0, 2, [7], finish=Finish(FinishReason.LENGTH))),
        (0, ChoiceDelta(0, 2, [7] * 5000)),
        (0, Usage(1, 1, 0, 0)),
    ],
)
def test_anything_but_a_little_more_text_of_one_choice_takes_the_general_way(later):
    first = (0, ChoiceDelta(0, 1, [7], "a"))
    assert as_text_delta([first, (0, ChoiceDelta(0, 2, [8], "b"))]) == ChoiceDelta(0, 1, [7, 8], "ab")
    assert as_text_delta([first, later]) is None
