"""Streams that wait, and calls of tools that the model knows by another name or form."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from baton.errors import ContextLengthError, InvalidRequestError, UnavailableError
from baton.router.http import sending
from tests.integration.api.test_agents import ASKED, CHAT, MESSAGES, RESPONSES, claude, holding, post, stream
from tests.support.chats import HELLO, chatting, events, save_chat_model
from tests.support.clusters import run, wait_for
from tests.support.queues import paused

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")  # the packages' own

COMPLETIONS = "/v1/completions"
BODIES = ASKED | {COMPLETIONS: {"prompt": "the"}}
PINGS = {
    COMPLETIONS: ": ping",
    CHAT: ": ping",
    RESPONSES: "event: response.in_progress",
    MESSAGES: "event: ping",
}
SCRIPT = [
    "<tool_call>",
    '\n{"name": "notes__save", "arguments": ',
    '{"input": "one\\',
    'n\\"tw',
    'o\\""}}\n',
    "</tool_call>",
]
INPUT = 'one\n"two"'
each_dialect = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("saver"), "qwen", SCRIPT)
    intake = {"served_model_name": ["tiny", "small"]}
    with chatting(folder, context=0, intake=intake, router={"max_queued_requests": 1}) as running:
        yield running


@pytest.fixture
def quick_pings(monkeypatch):
    monkeypatch.setattr(sending, "PING_INTERVAL_S", 0.02)


def two_saves(kind):
    return [
        {"type": "namespace", "name": name, "tools": [{"type": kind, "name": "save"}]} for name in ("files", "notes")
    ]


def test_a_qualified_name_is_mapped_back(cluster):
    found = stream(cluster, RESPONSES, tools=two_saves("function"))
    (call,) = Response.model_validate(post(cluster, RESPONSES, tools=two_saves("function")).json()).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("notes", "save", {"input": INPUT})
    assert {event.get("item", event).get("name") for event in found} == {None, "save"}


def test_a_custom_tool_gets_plain_text_whole_or_as_it_is_written(cluster, monkeypatch):
    fields = {"input": [{"type": "additional_tools", "role": "developer", "tools": two_saves("custom")}, *HELLO]}
    (call,) = Response.model_validate(post(cluster, RESPONSES, **fields).json()).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "notes", "save", INPUT)
    assert stream(cluster, RESPONSES, **fields)[-1]["response"]["output"][0]["input"] == INPUT
    deltas = []
    with (
        holding(monkeypatch, 4, lambda: asyncio.to_thread(wait_for, lambda: deltas)),
        cluster.openai.responses.stream(model="tiny", **fields) as streaming,
    ):
        deltas += (event.delta for event in streaming if event.type == "response.custom_tool_call_input.delta")
    assert len(deltas) > 1 and "".join(deltas) == INPUT


def test_a_custom_call_that_is_cut_short_has_no_input_to_run(cluster):
    found = stream(cluster, RESPONSES, tools=two_saves("custom"), max_output_tokens=4)
    done = [event["item"] for event in found if event["type"] == "response.output_item.done"]
    calls = [item for item in done if item["type"] != "message"]  # the unfinished call also comes as text
    assert [(call["type"], call["status"], call["input"]) for call in calls] == [("custom_tool_call", "incomplete", "")]


def chat_calls(cluster, **fields):
    """Give the calls of each choice, which must be the same whole and streamed."""
    fields = {"tools": [{"type": "custom", "custom": {"name": "notes__save"}}], "n": 2, "seed": 0} | fields
    choices = ChatCompletion.model_validate(post(cluster, CHAT, **fields).json()).choices
    whole = [[call.model_dump() for call in choice.message.tool_calls or ()] for choice in choices]
    streamed = [[], []]
    for chunk in events(post(cluster, CHAT, stream=True, **fields)):
        (choice,) = chunk["choices"]
        streamed[choice["index"]] += choice["delta"].get("tool_calls", ())
    assert streamed == [[call | {"index": at} for at, call in enumerate(calls)] for calls in whole]
    return whole


def test_a_chat_gets_a_custom_call_whole_or_not_at_all(cluster):
    for (call,) in chat_calls(cluster):
        assert (call["type"], call["custom"]) == ("custom", {"name": "notes__save", "input": INPUT})
    assert chat_calls(cluster, max_tokens=4) == [[], []]


def test_a_clients_tool_search_is_called_in_its_own_form(cluster):
    parameters = {"type": "object", "properties": {"query": {"const": "mail"}}, "required": ["query"]}
    tools = [{"type": "tool_search", "execution": "client", "parameters": parameters | {"additionalProperties": False}}]
    found = stream(cluster, RESPONSES, tools=tools, tool_choice="required", seed=0, parallel_tool_calls=False)
    call = found[-2]["item"]
    assert (call["type"], call["status"], call["arguments"]) == ("tool_search_call", "completed", {"query": "mail"})


def test_every_served_name_is_listed(cluster):
    assert [model.id for model in cluster.openai.models.list()] == ["tiny", "small"]
    assert cluster.openai.models.retrieve("small").id == "small"
    body = cluster.http.get("/openapi.json").json()["paths"][CHAT]["post"]["requestBody"]["content"]
    assert body["application/json"]["schema"]["properties"]["model"] == {"enum": ["tiny", "small", None]}


def lines_after_pings(cluster, path, then):
    """Queue a stream until it has had three pings. Call `then`, let the queue move, and give the other lines."""
    with paused(cluster) as resume, cluster.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        assert (response.status_code, cluster.router._admission.num_queued) == (200, 1)
        lines = response.iter_lines()
        for _ in range(3):
            assert PINGS[path] in lines
        then()
        resume()
        return list(filter(None, lines))


def last_error(lines):
    last = json.loads([line for line in lines if line.startswith("data: {")][-1].removeprefix("data: "))
    return last.get("response", last)["error"]


@each_dialect
def test_a_queued_stream_gets_headers_and_pings_and_then_its_reply(cluster, quick_pings, path):
    lines = lines_after_pings(cluster, path, lambda: None)
    assert "notes__save" in "".join(lines) and "event: response.created" not in lines
    assert {"data: [DONE]", "event: response.completed", "event: message_stop"} & set(lines[-2:])


@pytest.mark.parametrize(
    ("path", "key", "retried"),
    [
        (COMPLETIONS, "code", "rate_limit_exceeded"),
        (CHAT, "code", "rate_limit_exceeded"),
        (RESPONSES, "code", "rate_limit_exceeded"),
        (MESSAGES, "type", "overloaded_error"),
    ],
)
def test_a_stream_that_loses_its_place_after_a_ping_ends_with_the_error_that_clients_retry(
    cluster, quick_pings, path, key, retried
):
    def overtake():
        pool.submit(cluster.complete, "the", max_tokens=1, priority=-1)
        wait_for(lambda: not any(flight._request.params.priority != -1 for flight in cluster.router._flights.copy()))

    with ThreadPoolExecutor() as pool:
        assert last_error(lines_after_pings(cluster, path, overtake))[key] == retried


@pytest.mark.parametrize(
    ("error", "code", "kind"),
    [
        (UnavailableError("no worker"), "server_error", "overloaded_error"),
        (InvalidRequestError("bad grammar"), "invalid_prompt", "invalid_request_error"),
        (ContextLengthError("prompt is too long"), "context_length_exceeded", "invalid_request_error"),
    ],
)
def test_a_late_refusal_says_whether_another_try_can_help(cluster, quick_pings, error, code, kind):
    async def refuse():
        for reply in cluster.router._replies:
            reply.close(error)

    assert last_error(lines_after_pings(cluster, RESPONSES, lambda: run(refuse())))["code"] == code
    assert last_error(lines_after_pings(cluster, MESSAGES, lambda: run(refuse())))["type"] == kind


@each_dialect
def test_a_client_that_leaves_between_pings_frees_its_place_and_ends_them(cluster, quick_pings, monkeypatch, path):
    ping_if_quiet = sending._EventStream._ping_if_quiet
    ticks = []
    monkeypatch.setattr(sending._EventStream, "_ping_if_quiet", lambda self: ticks.append(ping_if_quiet(self)))

    async def is_pinging():
        ticks.clear()
        await asyncio.sleep(3 * sending.PING_INTERVAL_S)  # the loop runs its timers in order
        return bool(ticks)

    with paused(cluster):
        with cluster.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
            lines = response.iter_lines()
            assert PINGS[path] in lines
            assert cluster.router._admission.num_queued == 1 and run(is_pinging())
        wait_for(lambda: not cluster.router._admission.num_queued and not cluster.router._replies)
        wait_for(lambda: not run(is_pinging()))


@each_dialect
def test_a_refusal_before_the_first_ping_keeps_its_status(cluster, monkeypatch, path):
    monkeypatch.setattr(sending, "PING_INTERVAL_S", 600)
    with ThreadPoolExecutor() as pool, paused(cluster):
        pool.submit(cluster.complete, "the", max_tokens=1)
        wait_for(lambda: cluster.router._admission.num_queued)
        response = cluster.http.post(path, json=BODIES[path] | {"stream": True})
    assert response.status_code == 429 and "retry-after" in response.headers


def test_the_packages_read_streams_with_pings_before_and_inside_the_reply(cluster, quick_pings, monkeypatch):
    def completion():
        with cluster.openai.completions.create(model="tiny", prompt="the", stream=True) as chunks:
            return "".join(chunk.choices[0].text for chunk in chunks)

    def response():
        with cluster.openai.responses.stream(model="tiny", input=HELLO) as streaming:
            return streaming.get_final_response().output_text

    def message():
        with claude(cluster) as client, client.messages.stream(model="tiny", max_tokens=9, messages=HELLO) as streaming:
            return streaming.get_final_text()

    for read in completion, response, message:
        for position in 0, 3:
            with holding(monkeypatch, position, lambda: asyncio.sleep(5 * sending.PING_INTERVAL_S)):
                assert read() == "".join(SCRIPT)
