"""Tool loops in the three dialects, with the real `openai` and `anthropic` packages."""

import asyncio
import itertools
import json
from contextlib import contextmanager
from functools import partial

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from baton.config import AccessConfig
from baton.outputs import ChoiceDelta
from baton.worker.channel import Stream
from tests.support.chats import (
    BEFORE_CALL,
    CALL_TOKENS,
    HELLO,
    TOOLS,
    chat,
    chat_fixture,
    chatting,
    events,
    save_agent_model,
)
from tests.support.clusters import wait_for
from tests.support.faults import sever

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")  # the packages' own

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WEATHER = TOOLS[0]["function"]
ARGUMENTS = '{"city": "Zürich"}'
THOUGHTS = "Hm, is it rain?"
RESULTS = ["rain", "more rain", "last rain"]
ASKED = {
    CHAT: {"messages": HELLO, "tools": TOOLS[:1]},
    RESPONSES: {"input": HELLO, "tools": [{"type": "function", **WEATHER}]},
    MESSAGES: {"messages": HELLO, "tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}]},
}
EVENT_TYPES = {CHAT: ChatCompletionChunk, RESPONSES: ResponseStreamEvent, MESSAGES: RawMessageStreamEvent}
IN_ARGUMENTS = len(BEFORE_CALL) + CALL_TOKENS.index("ri")  # that token's position in the reply
each_dialect = pytest.mark.parametrize("path", ASKED)

qwen = chat_fixture("qwen")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def agent(folder):
    with chatting(folder, router={"restart_timeout": 60}) as cluster:
        yield cluster


def claude(cluster, **options):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    options = options or {"api_key": "none"}
    return anthropic.Anthropic(base_url=str(cluster.http.base_url), max_retries=0, http_client=http, **options)


def post(cluster, path, **fields):
    return cluster.http.post(path, json=ASKED[path] | fields)


def stream(cluster, path, **fields):
    """Its events, each of which is valid by the package's own types."""
    found = events(post(cluster, path, stream=True, **fields))
    adapter = pydantic.TypeAdapter(EVENT_TYPES[path])
    for event in found:
        adapter.validate_json(json.dumps(event), strict=True)
    return found


def argument_parts(found):
    parts = []
    for event in found:
        for choice in event.get("choices", ()):
            parts += [call["function"]["arguments"] for call in choice["delta"].get("tool_calls", ())]
        if event.get("type") == "response.function_call_arguments.delta":
            parts.append(event["delta"])
        if event.get("type") == "content_block_delta":
            parts.append(event["delta"].get("partial_json"))
    return list(filter(None, parts))


def kinds(found):
    return [kind for kind, _ in itertools.groupby(event.get("type") for event in found)]


def test_the_openai_package_finishes_a_loop_of_chat_completions(agent):
    messages = [*HELLO]
    for result in [*RESULTS, None]:
        stream(agent, CHAT, messages=messages)
        state = ChatCompletionStreamState()
        for chunk in agent.openai.chat.completions.create(model="tiny", messages=messages, tools=TOOLS, stream=True):
            state.handle_chunk(chunk)
        message = state.get_final_completion().choices[0].message
        if result:
            (call,) = message.tool_calls
            assert (message.content, call.function.arguments) == ("Let me look.", ARGUMENTS)
            messages += [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert (message.content, message.tool_calls) == ("It rains.", None)


def test_the_openai_package_finishes_a_loop_of_responses(agent):
    items = [*HELLO]
    tools = [*ASKED[RESPONSES]["tools"], {"type": "web_search"}]
    for result in [*RESULTS, None]:
        found = stream(agent, RESPONSES, input=items)
        assert [event["sequence_number"] for event in found] == list(range(len(found)))
        with agent.openai.responses.stream(model="tiny", input=items, tools=tools, store=False) as streaming:
            response = streaming.get_final_response()
        if result:
            thoughts, _, call = response.output
            assert (thoughts.content[0].text, response.output_text) == (THOUGHTS, "Let me look.")
            assert (call.name, call.arguments) == ("weather", ARGUMENTS)
            items += [each.model_dump() for each in response.output]
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    assert (response.status, response.output_text, len(response.output)) == ("completed", "It rains.", 1)
    assert response.usage.input_tokens > response.usage.input_tokens_details.cached_tokens > 0


def test_the_anthropic_package_finishes_a_loop_of_messages(agent):
    messages = [*HELLO]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    with claude(agent) as client:
        for result in [*RESULTS, None]:
            stream(agent, MESSAGES, messages=messages)
            fields = ASKED[MESSAGES] | {"model": "tiny", "messages": messages, "system": system}
            with client.messages.stream(max_tokens=99, **fields) as streaming:
                message = streaming.get_final_message()
            num_prompt = message.usage.input_tokens + message.usage.cache_read_input_tokens
            assert client.messages.count_tokens(**fields).input_tokens == num_prompt
            if result:
                thoughts, text, call = message.content
                assert (thoughts.thinking, text.text, call.input) == (THOUGHTS, "Let me look.", {"city": "Zürich"})
                assert message.stop_reason == "tool_use"
                messages.append({"role": "assistant", "content": [each.model_dump() for each in message.content]})
                answer = {"type": "tool_result", "tool_use_id": call.id, "content": result}
                messages.append({"role": "user", "content": [answer]})
    assert (message.stop_reason, [each.text for each in message.content]) == ("end_turn", ["It rains."])


def test_a_call_names_the_namespace_of_its_function(agent):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": ASKED[RESPONSES]["tools"]}]
    call = stream(agent, RESPONSES, tools=tools)[-1]["response"]["output"][-1]
    assert (call["namespace"], call["name"]) == ("sky", "weather")


def test_events_come_in_the_order_that_clients_rely_on(agent):
    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    expected = ["created", "in_progress", *text("reasoning_text"), *text("output_text"), *call, "completed"]
    assert kinds(stream(agent, RESPONSES)) == [f"response.{kind}" for kind in expected]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(stream(agent, MESSAGES)) == ["message_start", *block * 3, "message_delta", "message_stop"]


@contextmanager
def holding(monkeypatch, position, wait):
    """The first time that a generation worker is to send the token at that position, it awaits `wait()` first."""
    send, send_event = Stream.send, Stream.send_event
    held = {}  # what the stream that waits would have sent meanwhile
    hits = []

    async def release(stream):
        await wait()
        for action in held.pop(stream):
            action()

    def do_or_hold(stream, action):
        if stream in held:
            held[stream].append(action)
        else:
            action()

    def send_each(stream, pieces):
        for piece in pieces:
            if isinstance(piece, ChoiceDelta) and piece.position == position and not hits:
                held[stream] = []
                hits.append(asyncio.create_task(release(stream)))
            do_or_hold(stream, partial(send, stream, [piece]))

    def send_event_in_turn(stream, **kind):
        do_or_hold(stream, partial(send_event, stream, **kind))

    with monkeypatch.context() as patch:
        patch.setattr(Stream, "send", send_each)
        patch.setattr(Stream, "send_event", send_event_in_turn)
        yield
    (releasing,) = hits
    wait_for(releasing.done)


@each_dialect
def test_arguments_reach_the_client_while_the_call_is_still_being_written(agent, monkeypatch, path):
    seen = []

    with (
        holding(monkeypatch, IN_ARGUMENTS, lambda: asyncio.to_thread(wait_for, lambda: seen)),
        agent.http.stream("POST", path, json=ASKED[path] | {"stream": True}) as response,
    ):
        for line in response.iter_lines():
            seen += argument_parts([json.loads(line[6:])] if line.startswith("data: {") else [])
    assert len(seen) > 1 and "".join(seen) == ARGUMENTS


@each_dialect
def test_a_worker_that_is_lost_inside_the_arguments_changes_nothing(agent, monkeypatch, path):
    expected = stream(agent, path, seed=1)
    losses = []

    async def lose():
        await sever(agent, "generation")
        losses.append(True)

    with holding(monkeypatch, IN_ARGUMENTS, lose):
        found = stream(agent, path, seed=1)
    assert losses
    assert (kinds(found), "".join(argument_parts(found))) == (kinds(expected), ARGUMENTS)


@each_dialect
def test_a_call_that_is_cut_short_ends_as_too_long(agent, path):
    found = stream(agent, path, max_tokens=IN_ARGUMENTS)
    assert "".join(argument_parts(found)) == '{"city": "Zü'
    whole = post(agent, path, max_tokens=IN_ARGUMENTS).json()
    if path == CHAT:
        assert found[-1]["choices"][0]["finish_reason"] == whole["choices"][0]["finish_reason"] == "length"
        assert "tool_calls" not in whole["choices"][0]["message"]
    elif path == RESPONSES:
        assert found[-1]["type"] == "response.incomplete"
        assert Response.model_validate(whole).incomplete_details.reason == "max_output_tokens"
    else:
        assert found[-2]["delta"]["stop_reason"] == Message.model_validate(whole).stop_reason == "max_tokens"


def test_calls_stream_over_grpc(agent, monkeypatch):
    def parts(**fields):
        replies = agent.client.stream_chat(HELLO, tools=TOOLS, **fields)
        calls = [call for reply in replies for each in reply.outputs for call in each.message.get("tool_calls", ())]
        return [(call.get("index"), call["function"]["arguments"]) for call in calls]

    def pause():
        return holding(monkeypatch, IN_ARGUMENTS, lambda: asyncio.sleep(0.05))

    with pause():
        indices, arguments = zip(*parts(), strict=True)
    assert (set(indices), "".join(arguments)) == ({0}, ARGUMENTS)


def test_one_conversation_gives_the_same_tokens_in_every_dialect(qwen):
    call = {"id": "abc", "function": {"name": "weather", "arguments": ARGUMENTS}}
    used = {"type": "tool_use", "id": "abc", "name": "weather", "input": {"city": "Zürich"}}
    settings = {"seed": 7, "max_tokens": 40, "ignore_eos": True, "chat_template_kwargs": {"force_thinking": True}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "One moment.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abc", "content": "rain"},
    ]
    items = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
        {"type": "function_call", "call_id": "abc", **call["function"]},
        {"type": "function_call_output", "call_id": "abc", "output": "rain"},
    ]
    turns = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "text", "text": "One moment."}, used]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "abc", "content": "rain"}]},
    ]
    completion = post(qwen, CHAT, messages=messages, **settings).json()
    response = Response.model_validate(post(qwen, RESPONSES, instructions="Be brief.", input=items, **settings).json())
    message = Message.model_validate(post(qwen, MESSAGES, system="Be brief.", messages=turns, **settings).json())
    thoughts = completion["choices"][0]["message"]["reasoning_content"]
    assert len(thoughts) > 10 and response.output[0].content[0].text == message.content[0].thinking == thoughts
    num_prompt = completion["usage"]["prompt_tokens"]
    assert response.usage.input_tokens == num_prompt
    # Only the very same prompt finds all of its blocks.
    assert message.usage.cache_read_input_tokens >= (num_prompt - 1) // 16 * 16


@pytest.mark.parametrize("max_local_prefill_length", [0, 10**4])
def test_each_turn_of_a_loop_computes_only_its_new_tokens(tmp_path, max_local_prefill_length):
    router = {"max_local_prefill_length": max_local_prefill_length}
    words = [f" word{number}." for number in range(60)]
    with chatting(save_agent_model(tmp_path, words), router=router) as cluster:
        messages = [*HELLO]
        num_known = 0
        for turn in range(10):
            with cluster.counting() as growth:
                reply = chat(cluster, messages, tools=TOOLS)
            assert 0 < growth["prompt_tokens_computed"] <= reply["usage"]["prompt_tokens"] - num_known + 16, turn
            num_known = reply["usage"]["total_tokens"]
            message = reply["choices"][0]["message"]
            result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "rain " * (turn + 9)}
            messages += [message, result]


@pytest.mark.parametrize(("budget", "thoughts"), [(1, "Hm,"), (2, "Hm, is it"), (50, THOUGHTS)])
def test_the_answer_starts_after_the_limit_on_thoughts(agent, budget, thoughts):
    message = chat(agent, thinking_token_budget=budget, tools=TOOLS, max_tokens=30)["choices"][0]["message"]
    assert message["reasoning_content"] == thoughts and message["content"]
    thinking = {"type": "enabled", "budget_tokens": budget}
    assert post(agent, MESSAGES, thinking=thinking, max_tokens=30).json()["content"][0]["thinking"] == thoughts


def test_a_stop_sequence_is_named_and_a_prefill_is_continued(agent):
    with claude(agent) as client:
        stopped = client.messages.create(model="tiny", max_tokens=99, messages=HELLO, stop_sequences=["look"])
        begun = [*HELLO, {"role": "assistant", "content": "It rai"}]
        continued = client.messages.create(model="tiny", max_tokens=99, messages=begun)
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[-1].text) == (
        "stop_sequence",
        "look",
        "Let me ",
    )
    assert [each.text for each in continued.content] == ["ns."]


def test_a_text_format_gives_an_object(qwen):
    class Verdict(pydantic.BaseModel):
        rains: bool

    fields = {"model": "tiny", "extra_body": {"seed": 0, "chat_template_kwargs": {"enable_thinking": False}}}
    assert isinstance(qwen.openai.responses.parse(input="a", text_format=Verdict, **fields).output_parsed, Verdict)
    with claude(qwen) as client:
        message = client.messages.parse(messages=HELLO, max_tokens=99, output_format=Verdict, **fields)
    assert isinstance(message.parsed_output, Verdict)


BAD = [
    (RESPONSES, {"previous_response_id": "resp_1"}, "send all earlier input"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "send all earlier input"),
    (RESPONSES, {"tool_choice": {"type": "web_search"}}, "only a function"),
    (RESPONSES, {"input": [*HELLO, {"type": "compaction_trigger"}]}, "ask the model for a summary"),
    (RESPONSES, {"colour": 1}, "colour"),
    (RESPONSES, {"top_logprobs": 2}, "logprobs"),
    (RESPONSES, {"max_output_tokens": 2, "max_tokens": 3}, "disagrees"),
    (RESPONSES, {"input": "a b " * 2048}, "context length"),
    (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "a"}}, "send all earlier messages"),
    (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "thinking", "thinking": ""}]}]}, "role assistant"),
    (MESSAGES, {"tools": [{"type": "bash_1", "name": "a"}], "tool_choice": {"type": "tool", "name": "a"}}, "built-in"),
    (MESSAGES, {"n": 2}, "n must"),
    (MESSAGES, {"guided_regex": "a"}, "guided_regex"),
]


@pytest.mark.parametrize(("path", "fields", "named"), BAD, ids=lambda value: ascii(value)[:30])
def test_a_bad_request_is_refused_in_its_dialect_before_any_stream(agent, path, fields, named):
    response = post(agent, path, stream=True, **fields)
    body = response.json()
    assert (response.status_code, body["error"]["type"]) == (400, "invalid_request_error")
    assert named in body["error"]["message"]
    assert body.get("type") == ("error" if path == MESSAGES else None)


def test_the_anthropic_package_sends_either_kind_of_key_and_raises_its_own_errors(folder):
    def ask(model="tiny", **key):
        with claude(cluster, **key) as client:
            return client.messages.create(model=model, max_tokens=1, messages=HELLO)

    with chatting(folder, context=0, access=[AccessConfig(api_key="right")]) as cluster:
        assert ask(api_key="right").usage.output_tokens == ask(auth_token="right").usage.output_tokens == 1
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            ask(api_key="wrong")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            ask("other", api_key="right")
