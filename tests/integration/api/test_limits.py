"""Each stated limit, at ten times its size."""

import base64
import json
import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import psutil
import pytest

from baton import InvalidRequestError, OverloadedError, SamplingParams
from baton.outputs import ModelInfo
from baton.requests.builder import encode_prompt
from baton.router.intake.intake import Intake, IntakeSetup
from baton.transport import rpc
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from tests.support.chats import HELLO, chat_fixture, save_chat_model, tool
from tests.support.clusters import run, served
from tests.support.workloads import bits

cluster = chat_fixture("qwen", max_model_len=2048)

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
MIB = 2**20
CAP_BYTES = 2**30  # more than a process has when it is idle


def nested(depth):
    return '{"items": ' * depth + "{}" + "}" * depth


def guided(**guide):
    return {"guided_decoding": guide}


# By the limit: what is sent, and what the refusal names. Each is made only when it is needed.
SETTINGS = {
    "choices": (lambda: {"n": 1280}, "n must"),
    "beams": (lambda: {"use_beam_search": True, "best_of": 320}, "best_of"),
    "stop strings": (lambda: {"stop": ["a"] * 640}, "stop"),
    "a stop string": (lambda: {"stop": ["a" * 10_240]}, "stop"),
    "stop ids": (lambda: {"stop_token_ids": [5] * 640}, "stop_token_ids"),
    "stop sequences": (lambda: {"stop_token_sequences": [[5]] * 640}, "stop_token_sequences"),
    "a stop sequence": (lambda: {"stop_token_sequences": [[5] * 2560]}, "stop_token_sequences"),
    "bad words": (lambda: {"bad": ["a"] * 10_240}, "bad"),
    "a bad word": (lambda: {"bad": ["a" * 640]}, "bad"),
    "bad ids": (lambda: {"bad_token_ids": [5] * 655_360}, "bad_token_ids"),
    "biases": (lambda: {"logit_bias": dict.fromkeys(range(40_960), 1)}, "logit_bias"),
    "logprobs": (lambda: {"logprobs": 200}, "logprobs"),
    "prompt logprobs": (lambda: {"prompt_logprobs": 200}, "prompt_logprobs"),
    "a salt": (lambda: {"cache_salt": "a" * 10_240}, "cache_salt"),
    "a schema's size": (lambda: guided(json=json.dumps({"title": "a" * 5_000_000})), "500000"),
    "a schema's depth": (lambda: guided(json=nested(1000)), "100 levels"),
    "a schema's refs": (lambda: guided(json=json.dumps({"anyOf": [{"$ref": "#"}] * 20_000})), "2000 rules"),
    "a grammar's rules": (lambda: guided(grammar="".join(f"a{i}: a{i + 1}\n" for i in range(20_000))), "2000 rules"),
    "a regex": (lambda: guided(regex="a" * 5_000_000), "regex"),
    "a list of choices": (lambda: guided(choice=["a"] * 40_960), "choice"),
    "the context": (lambda: {"prompt": [5] * 20_480}, "context length"),
    "the context, by the longest text": (lambda: {"prompt": "a " * 2**23}, "context length"),
}
BODIES = {
    "prompts": (COMPLETIONS, lambda: {"prompt": ["a"] * 10_240}, "1024"),
    "a prompt's characters": (COMPLETIONS, lambda: {"prompt": "a" * 160 * MIB}, "32 MiB"),
    "brackets": (COMPLETIONS, lambda: {"prompt": [[]] * 10_000_000}, "brackets"),  # all that the body has room for
    "prompt logprobs in a reply": (
        COMPLETIONS,
        lambda: {"prompt": [[5] * 2000] * 8, "n": 128, "prompt_logprobs": 20},
        "4194304",
    ),
    "messages": (CHAT, lambda: {"messages": HELLO * 40_960}, "4096"),
    "parts": (
        CHAT,
        lambda: {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 196_608}]},
        "65536",  # ten times as many would be too many strings
    ),
    "strings": (COMPLETIONS, lambda: {"prompt": "a", "stop": [""] * 10_000_000}, "strings"),
    "tools": (CHAT, lambda: {"messages": HELLO, "tools": [tool(f"t{i}") for i in range(5120)]}, "512"),
    "template variables": (CHAT, lambda: {"messages": HELLO, "chat_template_kwargs": {"a": "a" * 10 * MIB}}, "1048576"),
    "the context, by a chat": (
        CHAT,
        lambda: {"messages": [{"role": "user", "content": "a " * 2**22}]},
        "context length",
    ),
    "ids to detokenize": ("/detokenize", lambda: {"tokens": [5] * 10 * MIB}, "1048576"),
    "text to tokenize": ("/tokenize", lambda: {"prompt": "a " * 5 * MIB}, "at once"),
}
# These run only under the cap.
SLOW = {"a prompt's characters", "text to tokenize", "ids to detokenize", "brackets", "strings", "parts"}
# Protobuf joins the lists of messages that are sent one after another, so each of these can be repeated as bytes.
FLOODS = {
    "messages": pb.ChatRequest(messages=[{}] * 1000),
    "tool calls": pb.ChatRequest(messages=[{"tool_calls": [{}] * 1000}]),
    "stop sequences": pb.ChatRequest(params={"stop_token_sequences": [{}] * 1000}),
}


def refuse_on_http(cluster, path, content, named):
    body = json.dumps(content, separators=(",", ":")) if isinstance(content, dict) else content
    response = cluster.http.post(path, content=body)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True), response.text


def refuse_setting(cluster, name):
    make, named = SETTINGS[name]
    params = make()
    prompt = params.pop("prompt", "the")
    refuse_on_http(cluster, COMPLETIONS, {"prompt": prompt} | params, named)
    if "stop_token_sequences" in params:
        params["stop_token_sequences"] = [{"ids": each} for each in params["stop_token_sequences"]]
    given = {"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    with rpc.client_channel(cluster.grpc_address) as channel, pytest.raises(grpc.RpcError) as refusal:
        InferenceStub(channel).Generate(pb.GenerateRequest(params=params, **given))
    assert (refusal.value.code().name, named in refusal.value.details()) == ("INVALID_ARGUMENT", True)


def refuse_bytes(cluster, data, named):
    with rpc.client_channel(cluster.grpc_address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/baton.v1.Inference/Chat")(data)
    assert (refusal.value.code().name, named in refusal.value.details()) == ("INVALID_ARGUMENT", True)


def refuse_flood(cluster, name):
    data = FLOODS[name].SerializeToString()
    refuse_bytes(cluster, data * (31 * MIB // len(data)), "524288 fields")


@pytest.mark.parametrize("name", FLOODS)
def test_a_message_of_millions_of_fields_is_refused(cluster, name):
    refuse_flood(cluster, name)


def test_brackets_count_in_the_json_that_a_message_carries(cluster):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 3_000_000})}}
    message = pb.ChatRequest(messages=[{"role": "assistant", "tool_calls": [call] * 2}])
    refuse_bytes(cluster, message.SerializeToString(), "2097152 opening brackets")


def test_bytes_that_are_no_message_are_refused(cluster):
    refuse_bytes(cluster, b'{"messages": []}', "not a baton.v1.ChatRequest")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_past_its_limit_is_refused_on_both_doors(cluster, name):
    refuse_setting(cluster, name)


@pytest.mark.parametrize("name", [each for each in BODIES if each not in SLOW])
def test_a_body_past_a_limit_is_refused(cluster, name):
    path, make, named = BODIES[name]
    refuse_on_http(cluster, path, make(), named)


def test_long_requests_that_pile_up_unread_are_refused_and_short_ones_are_served(cluster, monkeypatch):
    text = "a " * (MIB // 2)
    resume = threading.Event()
    with ThreadPoolExecutor(1) as busy, ThreadPoolExecutor(3) as clients:
        monkeypatch.setattr("baton.router.intake.intake.MAX_UNREAD_BYTES", 2.5 * MIB)
        monkeypatch.setattr("baton.concurrency._LONG_WORK", busy)
        busy.submit(resume.wait)
        try:
            posts = [clients.submit(cluster.http.post, COMPLETIONS, json={"prompt": text}) for _ in range(3)]
            (refused,), waiting = wait(posts, 60, "FIRST_COMPLETED")
            assert (refused.result().status_code, refused.result().headers["retry-after"]) == (429, "1")
            with pytest.raises(OverloadedError, match="2 MiB"):
                cluster.client.generate(text)
            with pytest.raises(OverloadedError):
                cluster.client.chat([{"role": "user", "content": text}])
            assert cluster.client.generate("a", max_tokens=1).usage.completion_tokens == 1
        finally:
            resume.set()
        assert [each.result().json()["error"]["code"] for each in waiting] == ["context_length_exceeded"] * 2
        refuse_on_http(cluster, COMPLETIONS, {"prompt": text}, "context length")


def test_a_text_of_100000_tokens_is_taken_where_the_model_has_room(tiny):
    intake = Intake(IntakeSetup("tiny"), tiny, 100_001)
    (request,) = run(intake.build([" forest" * 100_000], SamplingParams(prompt_logprobs=20), False))
    assert request.prompt_ids == intake.tokenizer.encode(" forest") * 100_000 and len(request.prompt_ids) == 100_000
    with pytest.raises(InvalidRequestError, match="100001 tokens"):
        run(intake.build([" forest" * 100_001], SamplingParams(), False))


def status(process, name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@pytest.mark.acceptance
@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux, to cap another process's memory")
def test_under_a_memory_cap_every_limit_is_a_refusal_and_nothing_restarts(tmp_path):
    folder = save_chat_model(tmp_path, "qwen", vocab_size=32_768)
    with served(folder, "--device", "cpu", "--kv-blocks", 256) as cluster:

        def processes():
            return [psutil.Process(each["pid"]) for part in ("routers", "workers") for each in cluster.info()[part]]

        expected = bits(cluster.client.chat(HELLO, seed=0, max_tokens=9))
        before = processes()
        peaks = [status(each, "VmHWM") for each in before]
        for process in before:
            process.rlimit(resource.RLIMIT_DATA, (status(process, "VmData") + CAP_BYTES,) * 2)

        for name in SETTINGS:
            refuse_setting(cluster, name)
        for path, make, named in BODIES.values():
            refuse_on_http(cluster, path, make(), named)
        for name in FLOODS:
            refuse_flood(cluster, name)
        refuse_on_http(cluster, CHAT, (b" " * MIB for _ in range(320)), "32 MiB")
        with pytest.raises(InvalidRequestError, match="larger than max"):
            cluster.client.generate("a" * 320 * MIB)
        with pytest.raises(InvalidRequestError, match="the limit is 2048"):
            cluster.client.generate("a", n=80, max_tokens=2046, return_generation_logits=True)

        print(
            "growth of peak memory, MiB:",
            [(status(each, "VmHWM") - peak) >> 20 for each, peak in zip(before, peaks, strict=True)],
        )
        assert (bits(cluster.client.chat(HELLO, seed=0, max_tokens=9)), processes()) == (expected, before)


def test_tokenizing_a_huge_run_is_refused_after_as_little_work_as_a_completion():
    class Dense:
        """As a vocabulary with a token for 32 spaces."""

        num_read = 0

        def encode(self, text, add_special_tokens):
            self.num_read += len(text)
            return [0] * (len(text) // 32)

    info = ModelInfo("", 9, 8192, frozenset())
    tokenizers = {True: Dense(), False: Dense()}
    for must_fit, tokenizer in tokenizers.items():
        with pytest.raises(InvalidRequestError, match="prompt is too long"):
            encode_prompt(" " * 16_000_000, True, info, tokenizer, must_fit)
    assert tokenizers[False].num_read <= tokenizers[True].num_read < MIB


def test_one_limit_on_logits_holds_for_all_the_prompts_of_a_call(cluster, monkeypatch):
    monkeypatch.setattr("baton.requests.builder.MAX_LOGIT_BYTES", 4 * 333 * 5)
    fields = {"return_context_logits": True, "max_tokens": 1}
    cluster.complete([[5, 6, 7], [5, 6]], **fields)
    refuse_on_http(cluster, COMPLETIONS, {"prompt": [[5, 6, 7]] * 2} | fields, "logits could take")


@pytest.mark.acceptance
def test_a_router_holds_little_more_than_the_logits_that_it_sends():
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    with served() as cluster:
        pid = cluster.info()["routers"][0]["pid"]
        before = peak_bytes()
        logits = cluster.complete(list(range(2000)), max_tokens=1, return_context_logits=True)["choices"][0]
        size = 4 * 2000 * 49_152
        assert len(base64.b64decode(logits["context_logits"]["data"])) == size
        print(f"the router grew by {(peak_bytes() - before) / size:.2f} times the logits")
        assert peak_bytes() - before < 1.5 * size
