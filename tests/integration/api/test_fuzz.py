"""No input gives a 5xx, a hang or a dead worker."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import grpc
import jsonschema
import msgpack
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from baton.errors import TransferError
from baton.router.http.routes import POSTS
from baton.transport import rpc
from baton.transport.tensors import TensorReader, new_floats, to_frames
from baton.v1 import inference_pb2 as pb
from tests.integration.answers.test_settings import VALUES
from tests.support.chats import HELLO, TOOLS, chat_fixture, events
from tests.support.workloads import bits

cluster = chat_fixture("qwen", max_model_len=400)

RUNS = [80, pytest.param(1500, marks=[pytest.mark.acceptance, pytest.mark.timeout(1800)])]
TIMEOUT_S = 120
WORDS = [
    *("auto", "required", "none", "user", "assistant", "tool", "function", "text", "object", "json_schema", "tiny"),
    *("type", "properties", "$ref", "#", "x-guidance", "role", "content", "name", "json", "regex", "grammar", "choice"),
    *("weather", "enable_thinking", "{}", "[a-f]+", 'start: "a"', "<think>", "<eot>", "7", ""),
]

texts = st.sampled_from(WORDS) | st.text(max_size=12)
numbers = st.integers(-2, 40) | st.sampled_from([332, 333, 2**31 - 1, -(2**31)])
floats = st.floats(-2, 2) | st.floats()
scalars = st.one_of(st.none(), st.booleans(), numbers, st.integers(), floats, texts, st.just("a\ud800"))
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=6
)

_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
_TURN = {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [_CALL]}
_IDS = {"prompt_token_ids": [0, 5], "generation_token_ids": [6, 2]}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "array", "items": {"type": "null"}}}}
_CHATS = [
    {"messages": HELLO},
    {
        "messages": [*HELLO, _TURN | _IDS, {"role": "tool", "content": "1"}],
        "chat_template_kwargs": {"enable_thinking": True},
    },
    {"messages": [*HELLO, _TURN, *HELLO], "tools": TOOLS[1:], "tool_choice": "required"},
]
_ITEMS = [
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "a"}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
    {"type": "function_call", "call_id": "a", "name": "clock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "1"},
]
_CUSTOM = {"type": "custom", "name": "clock", "format": {"type": "grammar", "definition": "a"}}
_RARE_ITEMS = [
    {"type": "additional_tools", "tools": [{"type": "namespace", "name": "a", "tools": [_CUSTOM]}]},
    {"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "a"}]}},
    {"type": "custom_tool_call", "call_id": "a", "namespace": "a", "name": "clock", "input": "a"},
    {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_file", "file_data": "a"}]},
    {"type": "web_search_call", "action": {"query": "a"}, "results": [{"type": "image"}]},
]
_RARE_BLOCKS = [
    {"type": "compaction", "content": "a"},
    {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "a", "content": {"type": "a"}},
    {"type": "document", "source": {"type": "content", "content": [{"type": "image"}]}},
    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "clock"}}},
]
_USED = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "a", "name": "clock", "input": {}}]
_RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "1"}]}
_MESSAGES = [
    {"messages": HELLO, "system": [{"type": "text", "text": "a"}], "thinking": {"type": "enabled", "budget_tokens": 1}},
    {"messages": [*HELLO, {"role": "assistant", "content": "a"}], "stop_sequences": ["b"]},
    {"messages": [{"role": "assistant", "content": _RARE_BLOCKS}, *HELLO]},
    {
        "messages": [*HELLO, {"role": "assistant", "content": _USED}, {"role": "user", "content": [_RESULT]}],
        "tools": [{"name": "clock", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any"},
    },
]
GOOD_BODIES = {
    "/v1/responses": [
        {"input": [*HELLO, *_RARE_ITEMS]},
        {"input": "the", "instructions": "a", "text": {"format": {"type": "json_schema", **_FORMAT["json_schema"]}}},
        {
            "input": [*HELLO, *_ITEMS],
            "tools": [{"type": "function", "name": "clock"}, {"type": "web_search"}],
            "tool_choice": {"type": "function", "name": "clock"},
        },
    ],
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/v1/completions": [{"prompt": "the"}, {"prompt": [[5, 6], "a"], "response_format": _FORMAT}],
    "/v1/chat/completions": [*_CHATS, {"messages": HELLO, "response_format": _FORMAT, "tools": TOOLS[1:]}],
    "/tokenize": [*_CHATS, {"prompt": "the"}],
    "/detokenize": [{"tokens": [5, 6]}],
}


def examples(count):
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def places(value):
    """Every container in a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@st.composite
def bodies(draw, path):
    """A good request with a few things changed, so that most get past the first check."""
    body = dict(draw(st.sampled_from(GOOD_BODIES[path])))
    known = list(POSTS[path].body.schema["properties"])
    if "max_tokens" in known:
        body |= {"max_tokens": 3, "stream": draw(st.booleans()) and "count" not in path}
        for name in draw(st.lists(st.sampled_from([each for each in VALUES if each in known]), max_size=4)):
            body |= {name: VALUES[name][0], **VALUES[name][1]}
    body = json.loads(json.dumps(body))
    for _ in range(draw(st.integers(0, 2))):
        container, key = draw(st.sampled_from(places(body)) | st.tuples(st.just(body), st.sampled_from(known)))
        container[key] = draw(values)
    return body


def messages(descriptor):
    """Any protobuf message of this type, with few fields set, as keywords."""
    kinds = {
        Field.TYPE_STRING: texts,
        Field.TYPE_BOOL: st.booleans(),
        Field.TYPE_DOUBLE: floats,
        Field.TYPE_FLOAT: floats,
        Field.TYPE_UINT64: st.integers(0, 2**64 - 1),
    }

    def value(field):
        if field.name == "logit_bias":
            return st.dictionaries(numbers, floats, max_size=2)
        one = messages(field.message_type) if field.message_type else kinds.get(field.type, numbers)
        return st.lists(one, max_size=2) if field.is_repeated else one

    pairs = st.one_of(st.tuples(st.just(field.name), value(field)) for field in descriptor.fields)
    return st.lists(pairs, max_size=3).map(dict)


@pytest.fixture
def unharmed(cluster):
    before = bits(cluster.client.chat(HELLO, seed=0, max_tokens=20))
    yield
    cluster.assert_idle()
    assert [each["state"] for each in cluster.workers()] == ["ready", "ready"]
    assert bits(cluster.client.chat(HELLO, seed=0, max_tokens=20)) == before


@pytest.mark.parametrize("count", RUNS)
@pytest.mark.parametrize("path", POSTS)
def test_http_answers_or_refuses_any_body(cluster, unharmed, path, count):
    described = cluster.http.get("/openapi.json").json()["paths"][path]["post"]["requestBody"]["content"]
    validator = jsonschema.Draft202012Validator(described["application/json"]["schema"])
    statuses = []

    @examples(count)
    @given(bodies(path))
    def send(body):
        response = cluster.http.post(path, content=json.dumps(body), timeout=TIMEOUT_S)
        statuses.append(response.status_code)
        assert response.status_code in (200, 400, 404, 408), response.text
        if response.status_code == 200:
            validator.validate(body)
            streams = body.get("stream") and "count" not in path
            chunks = events(response) if streams else [json.loads(response.text, parse_constant=pytest.fail)]
            errors = {chunk["error"]["type"] for chunk in chunks if chunk.get("error")}
            assert not errors & {"server_error", "api_error"}

    send()
    assert min(statuses.count(200), statuses.count(400)) > (len(statuses) / 20 if "/v1/" in path else 0)


@pytest.mark.parametrize("count", RUNS)
@pytest.mark.parametrize("method", ["Generate", "ChatStream"])
def test_grpc_answers_or_refuses_any_message(cluster, unharmed, method, count):
    kind = pb.GenerateRequest if method == "Generate" else pb.ChatRequest
    start = {"text": "the"} if method == "Generate" else {"messages": HELLO}
    codes = []
    refusals = {"INVALID_ARGUMENT", "NOT_FOUND", "DEADLINE_EXCEEDED", "FAILED_PRECONDITION"}
    with rpc.client_channel(cluster.grpc_address) as channel:
        call = channel.unary_stream(f"/baton.v1.Inference/{method}")

        @examples(count)
        @given(messages(pb.SamplingParams.DESCRIPTOR), st.just({}) | messages(kind.DESCRIPTOR))
        def send(params, fields):
            message = kind(**start, params={"max_tokens": 3} | params)
            message.MergeFrom(kind(**fields))
            stream = call(message.SerializeToString(), timeout=TIMEOUT_S)
            with suppress(grpc.RpcError):
                list(stream)
            codes.append(stream.code().name)
            assert codes[-1] == "OK" or codes[-1] in refusals, stream.details()
            assert stream.time_remaining() > 0

        send()
    assert min(codes.count("OK"), codes.count("INVALID_ARGUMENT")) > len(codes) / 20


@pytest.mark.parametrize("count", RUNS)
def test_tensor_frames_give_the_tensor_that_was_sent_or_a_transfer_error(count):
    tensor = np.arange(6, dtype=np.float32).reshape(2, 3)
    ((header, data),) = to_frames(tensor)
    fields = msgpack.unpackb(header)
    packable = st.recursive(st.one_of(st.none(), st.booleans(), numbers, floats, texts), st.lists, max_leaves=70)
    changed = st.dictionaries(st.sampled_from(list(fields)), packable | st.lists(numbers | floats), max_size=2)
    headers = st.sampled_from([header, b""]) | st.binary() | changed.map(lambda each: msgpack.packb(fields | each))
    parts = st.sampled_from([data, data[:8], data[8:], b""]) | st.binary()
    received = []

    @examples(4 * count)
    @given(st.lists(st.builds(pb.TensorFrame, header=headers, data=parts), max_size=4))
    def read(frames):
        reader = TensorReader(new_floats(2**20))
        with suppress(TransferError):
            for frame in frames:
                if (array := reader.add(frame)) is not None:
                    received.append(array)
                    assert array.tobytes() == data
            reader.close()

    read()
    assert received


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_schema(cluster, unharmed, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{cluster.http.base_url}/openapi.json"]
    options = ["--checks", f"{checks},negative_data_rejection", "--max-examples", "100", "--seed", "0", "--no-color"]
    with cluster.counting() as growth:
        subprocess.run([*command, *options, "--request-timeout", str(TIMEOUT_S)], cwd=tmp_path, check=True)
    assert growth["tokens_generated"]
