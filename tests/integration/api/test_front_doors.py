"""HTTP and gRPC: the same answers, the same refusals."""

import base64
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from baton.client import generate_request
from baton.outputs import collect
from baton.transport import rpc, wire
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from tests.support.clusters import in_process, wait_for
from tests.support.models import END_ID, MAX_POSITIONS, OTHER_END_ID, VOCAB_SIZE
from tests.support.workloads import bits, random_prompt, random_requests

NEIGHBOUR = {"prompt": "the quick brown fox", "max_tokens": 60, "seed": 1, "ignore_eos": True}


def channel(cluster):
    return grpc.insecure_channel(cluster.grpc_address, rpc.CHANNEL_OPTIONS)


def stream(cluster, prompt, **fields):
    response = cluster.http.post("/v1/completions", json={"prompt": prompt, "stream": True, **fields})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *events, done, rest = (event for event in response.text.split("\n\n") if event != ": ping")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: "), parse_constant=pytest.fail) for event in events]


def raw_logits(parts):
    return b"".join(base64.b64decode(part["data"]) for part in parts if part)


@pytest.mark.parametrize(("prompt", "params"), random_requests(seed=2, count=40), ids=lambda _: "")
def test_every_entry_point_gives_the_same_answer_streamed_or_not(split, prompt, params):
    expected = split.client.generate(prompt, params)
    unary = InferenceStub(channel(split)).Generate(generate_request(prompt, params))
    assert bits(collect("", wire.PieceReader().read(unary))) == bits(expected)

    fields = asdict(params) | {"return_token_ids": True}
    whole = split.complete(prompt, **fields)
    chunks = stream(split, prompt, stream_options={"include_usage": True}, **fields)
    assert whole["usage"] == chunks[-1]["usage"]
    assert whole["usage"]["completion_tokens"] == expected.usage.completion_tokens
    assert [chunk for chunk in chunks if "usage" in chunk or not chunk["choices"]] == chunks[-1:]
    for choices in (whole["choices"], [choice for chunk in chunks for choice in chunk["choices"]]):
        context = raw_logits(choice.get("context_logits") for choice in choices)
        assert context == (b"" if expected.context_logits is None else expected.context_logits.tobytes())
        for output in expected.outputs:
            parts = [choice for choice in choices if choice["index"] == output.index]
            assert "".join(part["text"] for part in parts) == output.text
            assert [token_id for part in parts for token_id in part["token_ids"]] == output.token_ids
            assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [output.finish_reason]
            if params.logprobs is not None:
                logprobs = [each for part in parts for each in part["logprobs"]["token_logprobs"]]
                assert logprobs == ([None, *expected.prompt_logprobs] if params.echo else []) + output.logprobs
            if params.return_generation_logits:
                assert raw_logits(part.get("generation_logits") for part in parts) == output.generation_logits.tobytes()


def test_an_end_id_is_counted_and_listed_but_absent_from_the_text(split):
    (chunk,) = stream(split, "the", logit_bias={END_ID: 100}, return_token_ids=True, skip_special_tokens=False)
    (choice,) = chunk["choices"]
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [END_ID], "stop")


def test_echo_puts_the_prompt_and_its_logprobs_first(split):
    (choice,) = split.complete("the é", echo=True, logprobs=1, max_tokens=3, guided_decoding={"regex": "QZQZ"})[
        "choices"
    ]
    logprobs = choice["logprobs"]
    assert choice["text"] == "the éQZQ"
    assert logprobs["tokens"] == ["the", " ", "bytes:\\xc3", "bytes:\\xa9", "Q", "Z", "Q"]
    assert logprobs["text_offset"] == [0, 3, 4, 5, 5, 6, 7]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for token, logprob, top in list(zip(*list(logprobs.values())[:3], strict=True))[1:]:
        assert top[token] == logprob <= max(top.values())


def test_a_skipped_special_token_takes_no_room_in_the_text(split):
    (choice,) = split.complete("the", logit_bias={0: 100}, logprobs=0, max_tokens=3)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("", [0, 0, 0])


def test_prompt_logprobs_have_vllms_form(split):
    expected = split.client.generate([5, 6, 7], max_tokens=1, prompt_logprobs=1)
    first, *rest = split.complete([5, 6, 7], max_tokens=1, prompt_logprobs=1)["choices"][0]["prompt_logprobs"]
    assert first is None
    assert [entry[key]["logprob"] for entry, key in zip(rest, "67", strict=True)] == expected.prompt_logprobs
    best = [[int(key) for key, each in entry.items() if each["rank"] == 1] for entry in rest]
    assert best == [list(top) for top in expected.prompt_top_logprobs]


def test_a_list_of_prompts_numbers_its_choices_in_order(split):
    fields = {"n": 2, "seed": 0, "max_tokens": 5}
    reply = split.complete(["the fox", [7, 8]], **fields)
    alone = [each.text for prompt in ("the fox", [7, 8]) for each in split.client.generate(prompt, **fields).outputs]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(alone))


def test_what_load_tools_send_is_accepted(split):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {
        "stop": None,
        "logprobs": None,
        "max_completion_tokens": 4,
        "ignore_eos": True,
        "user": "u",
        "suffix": None,
    }
    chunks = stream(split, ["the"], stream_options=options, model=split.client.model_info().model, **fields)
    assert all(chunk["usage"] and chunk["object"] == "text_completion" for chunk in chunks)
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 4)


@pytest.mark.parametrize("fields", [{"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}], ids=str)
def test_extreme_values_are_greedy(split, fields):
    greedy = split.complete("the", max_tokens=9, temperature=0)
    assert split.complete("the", max_tokens=9, **fields)["choices"][0]["text"] == greedy["choices"][0]["text"]


BAD_ON_BOTH = [
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt is empty"),
    ({"prompt": [5] * MAX_POSITIONS}, "context length"),
    ({"prompt": "a b " * MAX_POSITIONS}, "context length"),
    ({"prompt": [5, VOCAB_SIZE]}, "vocabulary"),
    ({"prompt": [-1]}, "vocabulary"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_p": float("nan")}, "top_p"),
    ({"repetition_penalty": float("inf")}, "repetition_penalty"),
    ({"logit_bias": {5: float("nan")}}, "logit_bias"),
    ({"logit_bias": {999999: 1}}, "logit_bias"),
    ({"logit_bias": {-1: 1}}, "logit_bias"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"min_tokens": 9, "max_tokens": 3}, "min_tokens"),
    ({"min_tokens": MAX_POSITIONS}, "min_tokens"),
    ({"top_k": -2}, "top_k"),
    ({"n": 10_000}, "n must"),
    ({"n": 3, "best_of": 2}, "best_of"),
    ({"logprobs": 60_000}, "logprobs"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
    ({"use_beam_search": True, "top_p": 0.5}, "top_p"),
    ({"length_penalty": 2}, "use_beam_search"),
    ({"logits_chunk_size": 2}, "return_generation_logits"),
    ({"bad_token_ids": list(range(VOCAB_SIZE))}, "no token is allowed"),
    ({"guided_decoding": {}}, "exactly one"),
    ({"guided_decoding": {"grammar": "".join(f"a{i} ::= a{i + 1}\n" for i in range(2001))}}, "2000 rules"),
    ({"guided_decoding": {"regex": "("}}, "guided_decoding"),
    ({"guided_decoding": {"grammar": "start: nothing"}}, "guided_decoding"),
    ({"guided_decoding": {"json": "{"}}, "guided_decoding"),
    ({"guided_decoding": {"json": '{"type": "wat"}'}, "prompt_logprobs": 1}, "guided_decoding"),
]
BAD_IN_JSON = [
    ({"prompt": None}, "prompt"),
    ({"prompt": [""]}, "prompt"),
    ({"prompt": ["fine", []]}, "prompt"),
    ({"prompt": [1.5]}, "prompt"),
    ({"prompt": [2**70]}, "vocabulary"),
    ({"prompt": "a\ud800"}, "surrogate"),
    ({"prompt": ["a"] * 9, "n": 128}, "prompts times n"),
    ({"guided_decoding": {"choice": ["a" * 4000] * 1100}}, "choice"),
    ({"top_k": 0.5}, "top_k"),
    ({"seed": 2**64}, "seed"),
    ({"n": True}, "n must"),
    ({"temperature": "1"}, "temperature"),
    ({"temperature": 10**400}, "temperature"),
    ({"logit_bias": {"abc": 1}}, "logit_bias"),
    ({"top_logprobs": 3}, "top_logprobs"),
    ({"max_tokens": 2, "max_completion_tokens": 3}, "disagree"),
    ({"response_format": {"type": "yaml"}}, "response_format"),
    ({"response_format": {"type": "json_schema", "json_schema": {}}}, "schema"),
]


@pytest.fixture
def neighbour(split):
    """A request that runs beside the test, and must not notice."""
    expected = split.client.generate(**NEIGHBOUR)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(split.client.generate, **NEIGHBOUR)
        yield
        assert bits(running.result()) == bits(expected)


@pytest.mark.parametrize(("fields", "named"), BAD_ON_BOTH + BAD_IN_JSON, ids=lambda value: ascii(value)[:40])
def test_http_refuses_bad_input_before_any_stream(split, neighbour, fields, named):
    for streamed in (False, True):
        response = split.http.post(
            "/v1/completions", content=json.dumps({"prompt": "the", "stream": streamed} | fields)
        )
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
        assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(("fields", "named"), BAD_ON_BOTH, ids=lambda value: ascii(value)[:40])
def test_grpc_refuses_bad_input_before_any_stream(split, neighbour, fields, named):
    params = dict(fields)
    prompt = params.pop("prompt", "the")
    request = pb.GenerateRequest(
        params=params, **{"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    )
    stub = InferenceStub(channel(split))
    for call in (stub.Generate, lambda request: next(stub.GenerateStream(request))):
        with pytest.raises(grpc.RpcError) as refusal:
            call(request)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert named in refusal.value.details()


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b"[" * 100_000, b" " * 2**26], ids=lambda body: len(body))
def test_a_body_that_is_no_json_object_is_refused(split, body):
    assert split.http.post("/v1/completions", content=body).status_code == 400


def test_a_schema_nested_to_any_depth_is_refused(split):
    for depth in range(900, 1000):
        body = '{"prompt": "a", "guided_decoding": {"json": ' + '{"items": ' * depth + "{}" + "}" * (depth + 2)
        assert split.http.post("/v1/completions", content=body).status_code == 400


def test_another_model_and_another_route_are_not_found(split):
    for response in (split.http.post("/v1/completions", json={"prompt": "a", "model": "gpt"}), split.http.get("/v2")):
        assert (response.status_code, response.json()["error"]["type"]) == (404, "invalid_request_error")


def test_logits_too_large_for_one_message_need_the_stream(split):
    request = pb.GenerateRequest(text="the", params={"n": 8, "return_generation_logits": True})
    with pytest.raises(grpc.RpcError, match="GenerateStream"):
        InferenceStub(channel(split)).Generate(request)


@pytest.mark.parametrize("streamed", [True, False])
def test_an_http_client_that_leaves_cancels_its_request(tiny, streamed):
    body = json.dumps({"prompt": random_prompt(random.Random(0), 20), "n": 128, "ignore_eos": True, "stream": streamed})
    with in_process(tiny, max_batch_size=1, kv_blocks=40) as cluster:
        url = cluster.http.base_url
        with socket.create_connection((url.host, url.port)) as link:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            link.sendall((head + body).encode())
            wait_for(lambda: cluster.total("tokens_generated"))
        cluster.assert_idle()
        assert cluster.total("tokens_generated") < 64 * (MAX_POSITIONS - 20)


def test_the_model_and_the_cluster_describe_themselves(split, tiny):
    info = split.client.model_info()
    assert (info.vocab_size, info.max_model_len, info.end_ids) == (VOCAB_SIZE, MAX_POSITIONS, {END_ID, OTHER_END_ID})
    assert split.http.get("/v1/models").json()["data"][0]["id"] == info.model == tiny.name
    assert split.http.get("/health").status_code == 200
    promised = {"id", "role", "state", "pid", "address", "running", "blocks_in_use", "kv_bytes_received"}
    assert [(each["role"], promised - set(each)) for each in split.workers()] == [
        ("context", set()),
        ("generation", set()),
    ]


def test_grpc_has_standard_health_and_reflection(split):
    link = channel(split)
    for service in ("", "baton.v1.Inference"):
        reply = health_pb2_grpc.HealthStub(link).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(link)
    service, _ = database.FindFileContainingSymbol("baton.v1.Inference").service
    assert {"baton.v1.Inference", "baton.v1.Batch", "baton.v1.Admin"} <= set(database.get_services())
    assert [method.name for method in service.method] == [
        "Generate",
        "GenerateStream",
        "Chat",
        "ChatStream",
        "ChatStreamInPieces",
        "GetModelInfo",
    ]
