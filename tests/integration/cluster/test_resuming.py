"""A client with several routers. The first one's connection breaks at some byte, and the reply is still the same."""

import random
import socket
from dataclasses import replace

import numpy as np
import pytest

from baton import AsyncClient, Client, InvalidRequestError, SamplingParams, UnavailableError
from baton.client import generate_request
from baton.errors import BatonError
from baton.outputs import ChoiceDelta, Finish, FinishReason
from baton.router.flight import Flight
from baton.transport import rpc
from baton.transport.resuming import Resumer, Routers
from tests.support.chats import HELLO, TOOLS, chatting, save_chat_model
from tests.support.clusters import in_process, run
from tests.support.proxies import breaking, in_order
from tests.support.workloads import bits, random_requests

LONG = SamplingParams(max_tokens=300, ignore_eos=True, logprobs=2, n=2, presence_penalty=0.5)


@pytest.fixture
def resumed(monkeypatch):
    """How many tokens each resumed request brought along."""
    counts = []
    init = Flight.__init__

    def note(self, shared, request, reply, index, arrival, resumed):
        if resumed:
            counts.append(sum(len(each.token_ids) for each in resumed.known))
        init(self, shared, request, reply, index, arrival, resumed)

    monkeypatch.setattr(Flight, "__init__", note)
    return counts


def joined(stream):
    """All that a stream delivered, by choice."""
    whole = {}
    for news in stream:
        whole.setdefault("prompt", []).extend([*news.prompt_logprobs, *news.prompt_top_logprobs])
        if news.context_logits is not None:
            whole["context logits"] = whole.get("context logits", b"") + news.context_logits.tobytes()
        for each in news.outputs:
            logits = b"" if each.generation_logits is None else np.asarray(each.generation_logits).tobytes()
            finish = [(each.finish_reason, each.stop_reason, each.score)] if each.finish_reason else []
            parts = each.text, each.token_ids, each.logprobs, each.top_logprobs, logits, finish
            before = whole.get(each.index)
            whole[each.index] = [old + new for old, new in zip(before, parts, strict=True)] if before else parts
    whole["prompt"].sort(key=lambda each: isinstance(each, dict))
    return {key: list(value) for key, value in whole.items()}, replace(news.usage, cached_tokens=0, timeline=())


def test_streams_of_every_kind_lose_and_repeat_nothing(split, resumed):
    rng = random.Random(0)
    for prompt, params in random_requests(seed=21, count=70):
        params = replace(params, max_tokens=params.max_tokens + 40)
        expected = joined(split.client.stream(prompt, params))
        num_bytes = rng.randrange(20_000 if params.return_generation_logits else 900)
        with breaking(split.grpc_address, num_bytes) as lost, in_order([lost, split.grpc_address]) as client:
            assert joined(client.stream(prompt, params)) == expected, params
    assert sum(count > 0 for count in resumed) > 5 < sum(count == 0 for count in resumed)


def test_a_stream_without_a_seed_keeps_the_one_that_it_was_given(split, resumed):
    async def read(addresses):
        async with in_order(addresses, AsyncClient) as client:
            return [news async for news in client.stream([5, 6], LONG)]

    with breaking(split.grpc_address, 6000) as lost, split.counting("generation") as growth:
        stream = run(read([lost, split.grpc_address]))
    assert (len(resumed), resumed[0] > 0, growth["prompt_tokens_computed"]) == (1, True, 2)
    assert len({news.request_id for news in stream}) == 1
    assert joined(stream) == joined(split.client.stream([5, 6], LONG, seed=stream[-1].usage.seed))


def test_a_whole_reply_starts_over(split, resumed):
    with breaking(split.grpc_address, 6000) as lost, in_order([lost, split.grpc_address]) as client:
        reply = client.generate([5, 6], LONG, seed=1)
    assert (bits(reply), resumed) == (bits(split.client.generate([5, 6], LONG, seed=1)), [])


def test_a_dead_address_is_passed_over_and_a_lone_one_fails_at_once(split):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{unused.getsockname()[1]}"
        with in_order(f"{dead}, {split.grpc_address}") as client:
            assert client.model_info() == split.client.model_info()
        with Client(dead) as client, pytest.raises(UnavailableError):
            client.generate([5], max_tokens=1)


@pytest.mark.parametrize("what", ["weights_version", "arithmetic_version"])
def test_a_stream_never_goes_on_with_other_weights_or_arithmetic(tiny, split, what):
    with in_process(tiny, context=0) as other, breaking(split.grpc_address, 6000) as lost:
        if what == "weights_version":
            other.router._shared.view = replace(other.router.view, weights_version="1", weights_id="1")
        else:
            (worker,) = other.router._workers.values()
            worker.reply_key += 1
        with in_order([lost, other.grpc_address]) as client:
            if what == "weights_version":
                choices, usage = joined(client.stream([5, 6], LONG))
                assert [choices[index][-1][0][0] for index in (0, 1)] == ["abort"] * 2
                assert usage.completion_tokens == len(choices[0][1]) + len(choices[1][1]) < 600
            else:
                with pytest.raises(BatonError, match="the arithmetic that began this reply"):
                    list(client.stream([5, 6], LONG))
        assert other.total("steps") == 0


@pytest.mark.parametrize(("with_logits", "num_bytes"), [(False, 6000), (True, 200_000)])  # both break in mid-stream
def test_a_chat_that_the_next_router_aborts_has_the_score_and_the_ids_of_its_tokens(tmp_path, with_logits, num_bytes):
    model = save_chat_model(tmp_path, "qwen")
    params = replace(LONG, n=1, return_generation_logits=with_logits)
    with chatting(model, context=0) as first, chatting(model, context=0) as other:
        other.router._shared.view = replace(other.router.view, weights_version="1", weights_id="1")
        with breaking(first.grpc_address, num_bytes) as lost, in_order([lost, other.grpc_address]) as client:
            stream = list(client.stream_chat(HELLO, params, return_token_ids=True))
    _, token_ids, logprobs, _, _, finishes = joined(stream)[0][0]
    last = [each.message for news in stream for each in news.outputs][-1]
    assert token_ids
    assert finishes == [("abort", None, pytest.approx(sum(logprobs)))]
    assert (last["generation_token_ids"], last["generation_log_probs"]) == (token_ids, logprobs)


def test_half_of_a_call_that_the_caller_has_whole_does_not_become_content_in_an_abort():
    def read(text, message, finish=None):
        delta = ChoiceDelta(0, 0, [5], text, finish=finish, message=message)
        return resumer._new_part_of(delta)

    resumer = Resumer(generate_request([5], LONG), Routers(2), whole=False)
    call = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{}"}}
    read('<tool_call>{"name": "f", "arguments": {}}</tool_call>', {"content": "", "tool_calls": [call]})
    resumer._transcript.restart()
    last = read('<tool_call>{"na', {"content": '<tool_call>{"na'}, Finish(FinishReason.ABORT))
    assert (last.text, last.message) == ("", {"content": ""})


def test_workers_of_two_arithmetics_are_never_paired(tiny):
    with in_process(tiny) as cluster:
        context, _ = cluster.router._workers.values()
        context.arithmetic = replace(context.arithmetic, version=0)
        cluster.client.generate(list(range(3, 99)), max_tokens=4)
        assert (cluster.total("steps", "context"), cluster.total("prompt_tokens_computed", "generation")) == (0, 96)


def test_a_streamed_chat_has_each_thought_and_each_part_of_a_call_once(tmp_path, resumed):
    def message(client):
        stream = client.stream_chat(HELLO, tools=TOOLS, temperature=0, seed=0)
        parts = [each.message for news in stream for each in news.outputs]
        calls = [call for part in parts for call in part.get("tool_calls", ())]
        texts = ["".join(part.get(key) or "" for part in parts) for key in ("role", "reasoning_content", "content")]
        names = ["".join(call["function"].get(key, "") for call in calls) for key in ("name", "arguments")]
        return texts, names, [call["id"] for call in calls if "id" in call]

    script = "<think>", "\nHm, ", "rain?\n", "</think>", "\n\nLet me ", "look.\n\n", "<tool_call>", '\n{"name": "wea'
    script += 'ther", "arguments": {"ci', 'ty": "Os', 'lo"}}\n', "</tool_call>"
    with chatting(save_chat_model(tmp_path, "qwen", list(script)), context=0) as cluster:
        expected = message(cluster.client)
        assert expected[:2] == (["assistant", "Hm, rain?", "Let me look."], ["weather", '{"city": "Oslo"}'])
        for num_bytes in range(100, 1300, 40):
            with breaking(cluster.grpc_address, num_bytes) as lost, in_order([lost, cluster.grpc_address]) as client:
                assert message(client) == expected
    assert len(set(resumed)) > 1


@pytest.mark.parametrize(
    ("choices", "message"),
    [([(0, [5]), (0, [5])], "another index"), ([(2, [5])], "from 0 to 1"), ([(0, [5] * 301)], "more than max_tokens")],
)
def test_known_tokens_that_do_not_suit_the_request_are_refused(split, choices, message):
    request = generate_request([5, 6], LONG)
    for index, token_ids in choices:
        request.resume.choices.add(index=index, token_ids=token_ids)
    with pytest.raises(InvalidRequestError, match=message), rpc.raising_errors():
        split.client._stubs[0].Generate(request)


def test_more_known_tokens_than_the_model_can_hold_are_refused(split):
    request = generate_request([5, 6], SamplingParams(max_tokens=None))
    request.resume.choices.add(index=0, token_ids=[5] * (split.client.model_info().max_model_len + 1))
    with pytest.raises(InvalidRequestError, match="max_model_len"), rpc.raising_errors():
        split.client._stubs[0].Generate(request)


def test_known_tokens_with_too_many_logprobs_are_refused(split):
    request = generate_request([5, 6], LONG)
    request.resume.choices.add(index=0, token_ids=[5], logprobs=[-1.0, -2.0])
    with pytest.raises(InvalidRequestError, match="a logprob for each token"), rpc.raising_errors():
        split.client._stubs[0].Generate(request)


def test_a_resumption_without_the_id_of_its_weights_is_refused(split):
    request = generate_request([5, 6], LONG)
    request.resume.weights_version = "0"
    with pytest.raises(InvalidRequestError, match=r"resume\.weights_id is missing"), rpc.raising_errors():
        split.client._stubs[0].Generate(request)
