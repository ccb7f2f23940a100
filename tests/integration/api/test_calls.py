"""A model that slips, through workers and every door: each stream agrees with the whole reply."""

import json

import anthropic
import pytest

from baton import AsyncClient, SamplingParams
from baton.chat import Chat
from baton.outputs import ChoiceDelta, as_unstreamed, collect, is_object, join_deltas
from baton.requests.replies.calls import BROKEN_END
from baton.transport import rpc, wire
from baton.v1.inference_pb2_grpc import InferenceStub
from tests.support.chats import HELLO, TOOLS, chat, chatting, events, post_chat, save_chat_model
from tests.support.clusters import run
from tests.support.proxies import breaking, in_order

VALID = ["<tool_call>", "\n{'name': 'weather', ", "'arguments': {'ci", "ty': 'Oslo',}}\n", "</tool_call>"]
BROKEN = ['\n<tool_call>{"name": "weather", ', '"arguments": {"city": "Zü"}', ', "days": 2}</tool_call>']
SCRIPT = ["Let me check.", "\n\n", *VALID, *BROKEN]
FIELDS = {"temperature": 0, "seed": 0, "stop": ["\n\n"]}
ARGUMENTS = '{"city": "Oslo"}'
# By the number of tokens that a reply may have: its content and its finish reason.
REPLIES = {
    7: ("Let me check.", "length"),
    9: ("Let me check." + "".join(BROKEN[:2]), "length"),
    50: ("Let me check." + "".join(BROKEN), "stop"),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with chatting(save_chat_model(tmp_path_factory.mktemp("slips"), "qwen", SCRIPT)) as running:
        yield running


@pytest.mark.parametrize("max_tokens", REPLIES)
def test_both_python_clients_return_the_unstreamed_reply(cluster, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, n=2, **FIELDS)
    with rpc.client_channel(cluster.grpc_address) as channel:
        unary = InferenceStub(channel).Chat(wire.chat_to_wire(Chat.parse({"messages": HELLO, "tools": TOOLS}), params))
    expected = collect("", wire.PieceReader().read(unary)).outputs
    for output in expected:
        (call,) = output.message["tool_calls"]
        assert (call.keys(), call["function"]["arguments"]) == ({"id", "type", "function"}, ARGUMENTS)
        assert (output.message["content"], output.finish_reason) == REPLIES[max_tokens]

    async def ask():
        async with AsyncClient(cluster.grpc_address) as client:
            return await client.chat(HELLO, params, tools=TOOLS)

    assert cluster.client.chat(HELLO, params, tools=TOOLS).outputs == run(ask()).outputs == expected


@pytest.mark.parametrize("max_tokens", REPLIES)
def test_a_stream_of_chat_completions_has_the_whole_reply_and_no_other_finished_call(cluster, max_tokens):
    fields = {"tools": TOOLS, "max_tokens": max_tokens, **FIELDS}
    (whole,) = chat(cluster, **fields)["choices"]
    chunks = [each["choices"][0] for each in events(post_chat(cluster, stream=True, **fields))]
    content = "".join(each["delta"]["content"] or "" for each in chunks)
    assert (content, chunks[-1]["finish_reason"]) == REPLIES[max_tokens]
    assert (whole["message"]["content"], whole["finish_reason"]) == REPLIES[max_tokens]
    parts = [part for each in chunks for part in each["delta"].get("tool_calls", ())]
    arguments = ["".join(part["function"]["arguments"] for part in parts if part["index"] == at) for at in (0, 1)]
    assert arguments == [ARGUMENTS, {7: "", 9: '{"city": "Zü"', 50: '{"city": "Zü"' + BROKEN_END}[max_tokens]]
    assert [call["id"] for call in whole["message"]["tool_calls"]] == [parts[0]["id"]]


def test_a_stream_of_responses_completes_only_the_valid_call(cluster):
    fields = {"input": "rain?", "tools": [{"type": "function"} | each["function"] for each in TOOLS], "temperature": 0}
    whole = cluster.http.post("/v1/responses", json=fields).json()
    streamed = events(cluster.http.post("/v1/responses", json=fields | {"stream": True}))[-1]["response"]
    for reply in (whole, streamed):
        items = [item for item in reply["output"] if item["status"] == "completed"]
        assert [item["arguments"] for item in items if item["type"] == "function_call"] == [ARGUMENTS]
        assert "".join(part["text"] for item in items for part in item.get("content", ())) == REPLIES[50][0]


def test_a_stream_of_messages_does_not_ask_for_a_broken_call_to_be_run(cluster):
    tools = [{"name": each["function"]["name"], "input_schema": each["function"]["parameters"]} for each in TOOLS]
    fields = {"messages": HELLO, "tools": tools, "temperature": 0, "max_tokens": 50, "stop_sequences": ["\n\n"]}
    whole = cluster.http.post("/v1/messages", json=fields).json()
    found = events(cluster.http.post("/v1/messages", json=fields | {"stream": True}))
    assert found[-2]["delta"]["stop_reason"] == whole["stop_reason"] == "end_turn"
    inputs = {}
    for event in (each for each in found if "partial_json" in each.get("delta", ())):
        inputs[event["index"]] = inputs.get(event["index"], "") + event["delta"]["partial_json"]
    finished = [json.loads(each) for each in inputs.values() if is_object(each)]
    assert finished == [block["input"] for block in whole["content"] if "input" in block] == [{"city": "Oslo"}]
    assert "".join(each.get("delta", {}).get("text", "") for each in found) == REPLIES[50][0]

    # Left to itself, the SDK would complete the broken call's JSON, and return it as a call.
    with anthropic.Anthropic(base_url=str(cluster.http.base_url), api_key="none") as client:
        stream = client.messages.stream(model=whole["model"], max_tokens=50, messages=HELLO, extra_body=fields)
        with pytest.raises(ValueError, match="this call is broken"), stream as reply:
            reply.get_final_message()


def test_a_history_may_have_the_broken_call_that_a_stream_sent(cluster):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"a' + BROKEN_END}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "That is not JSON."}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]
    assert post_chat(cluster, messages=messages, tools=TOOLS, max_tokens=1).status_code == 200


def test_a_reply_with_a_broken_call_is_the_same_across_a_lost_router(cluster):
    def message(client, is_streamed):
        if not is_streamed:
            return client.chat(HELLO, tools=TOOLS, **FIELDS).outputs[0].message
        stream = client.stream_chat(HELLO, tools=TOOLS, **FIELDS)
        deltas = [ChoiceDelta(0, 0, message=each.message) for news in stream for each in news.outputs]
        return as_unstreamed(join_deltas(deltas)[0].message)

    expected = message(cluster.client, is_streamed=False)
    for num_bytes in range(100, 1000, 75):
        for is_streamed in (False, True):
            with breaking(cluster.grpc_address, num_bytes) as lost, in_order([lost, cluster.grpc_address]) as client:
                assert message(client, is_streamed) == expected


def test_beams_keep_a_call_after_a_stop_string(cluster):
    reply = cluster.client.chat(HELLO, tools=TOOLS, stop="\n\n", use_beam_search=True, best_of=2, max_tokens=7)
    assert [call["function"]["arguments"] for call in reply.outputs[0].message["tool_calls"]] == [ARGUMENTS]


def test_a_stop_string_ends_a_reply_that_may_call_nothing(cluster):
    (choice,) = chat(cluster, tools=TOOLS, tool_choice="none", **FIELDS)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Let me check.", "stop")
