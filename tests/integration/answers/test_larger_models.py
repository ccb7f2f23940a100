"""Real models of a billion weights and more. They download several gigabytes."""

import json
import os
import pickle
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from baton import SamplingParams
from baton.models.hub import describe
from baton.models.tokenizer.loading import load_tokenizer
from tests.support.chats import tool
from tests.support.clusters import served
from tests.support.faults import num_recoveries, streamed
from tests.support.models import load_reference
from tests.support.workloads import bits, generate_together

pytestmark = pytest.mark.acceptance

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Der schnelle braune Fuchs springt über",
    "A router sends each token to a few experts, and adds what they give. " * 6,
]


@pytest.mark.parametrize("name", [GRANITE, "allenai/OLMo-2-0425-1B-Instruct"])
def test_greedy_tokens_equal_transformers_and_keep_their_bits_however_served(name):
    folder = str(Path(describe(name).weight_files[0]).parent)
    prompts = load_tokenizer(folder)(PROMPTS).input_ids
    reference = load_reference(folder)
    reference.generation_config.eos_token_id = None
    expected = [
        reference.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0].tolist() for ids in prompts
    ]
    del reference
    params = SamplingParams(max_tokens=24, temperature=0, seed=0, ignore_eos=True, logprobs=3)
    flags = "--kv-dtype", "float32", "--compute-dtype", "float32", "--kv-blocks", 128, "--max-local-prefill-length", 0
    with served(name, *flags, "--context", 0, "--no-enable-prefix-caching") as cluster:
        alone = [cluster.client.generate(ids, params) for ids in prompts]
    assert [ids + list(reply.outputs[0].token_ids) for ids, reply in zip(prompts, alone, strict=True)] == expected

    with served(name, *flags, "--max-num-tokens", 13) as cluster:
        for cached in (False, True):
            with cluster.counting("context") as context, cluster.counting("generation") as generation:
                replies = generate_together(cluster.client, [(ids, params) for ids in prompts])
            assert list(map(bits, replies)) == list(map(bits, alone))
            assert generation["kv_bytes_received"] > 0 == generation["prompt_tokens_computed"]
            assert generation["tokens_generated"] > 1.5 * generation["steps"]
            assert context["prompt_tokens_cached"] > 0 if cached else context["steps"] > len(prompts)

        (worker,) = cluster.workers("generation")
        kill = partial(os.kill, worker["pid"], signal.SIGKILL)
        reply, _ = streamed(cluster.client, prompts[0], replace(params, return_timeline=True), kill, first=4)
        assert (bits(reply), num_recoveries(reply)) == (bits(alone[0]), 1)


@pytest.mark.parametrize("name", [GRANITE, "HuggingFaceTB/SmolLM2-1.7B-Instruct"])
def test_a_model_calls_a_tool_by_its_own_choice_and_uses_the_result(name):
    weather = tool("get_weather", city={"type": "string"})
    weather["function"]["description"] = "Get the current temperature in a city."
    fields = {"tools": [weather], "temperature": 0, "seed": 0, "max_tokens": 80}
    messages = [{"role": "user", "content": "What is the temperature in Oslo right now?"}]
    with served(name, "--kv-blocks", 256) as cluster:
        (asked,) = cluster.client.chat(messages, **fields).outputs
        print(repr(asked.text))
        (call,) = asked.message["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
            "get_weather",
            {"city": "Oslo"},
        )

        (worker,) = cluster.workers("generation")
        parts = []
        text = ""
        for news in cluster.client.stream_chat(messages, return_timeline=True, **fields):
            parts += [part for each in news.outputs for part in each.message.get("tool_calls", ())]
            text += "".join(each.text for each in news.outputs)
            if worker and "city" in text:  # Granite writes a call's name last, so no part has come by then
                os.kill(worker["pid"], signal.SIGKILL)
                worker = None
        assert (parts[0]["id"], num_recoveries(news)) == (call["id"], 1)
        assert "".join(part["function"]["arguments"] for part in parts) == call["function"]["arguments"]

        messages += [asked.message, {"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 17}'}]
        (answer,) = cluster.client.chat(messages, **fields).outputs
        print(repr(answer.text))
        assert "17" in answer.message["content"] and not answer.message.get("tool_calls")


_LOAD = """
import pickle, sys, psutil
from baton.config import EngineConfig
from baton.engine.loading import load_backend
model = pickle.load(sys.stdin.buffer)
before = psutil.Process().memory_info().rss
load_backend("generation", model, EngineConfig(device="cpu", kv_blocks=1))
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) - before)
"""


def test_loading_takes_little_more_than_the_weights_at_its_peak():
    model = describe("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    grown = int(subprocess.check_output([sys.executable, "-c", _LOAD], input=pickle.dumps(model)))
    size = sum(map(os.path.getsize, model.weight_files))
    print(f"{grown / 1e9:.2f} GB for {size / 1e9:.2f} GB of weights")
    assert 0.7 * size < grown < 1.2 * size
