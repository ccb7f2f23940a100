"""Edges of the handoff that have broken other split servers."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from baton import SamplingParams
from baton.client import generate_request
from baton.ctx_worker import service as context_service
from baton.gen_worker.service import GenerationService
from baton.models.hub import describe
from baton.worker import channel
from tests.support.clusters import in_process, wait_for
from tests.support.models import save_tiny_model
from tests.support.workloads import bits, random_prompt

SETTINGS = SamplingParams(max_tokens=4, seed=0, ignore_eos=True, logprobs=0)


def test_leaving_between_the_two_calls_frees_the_handoff(tiny, monkeypatch):
    monkeypatch.setattr(GenerationService, "_decode", lambda *_: asyncio.Event().wait())
    with in_process(tiny, kv_blocks=4) as cluster:
        for first in range(3, 9):
            call = cluster.client._stubs[0].GenerateStream(generate_request([first] * 50, SETTINGS))
            wait_for(lambda: cluster.total("blocks_in_use", "context") == 4 and not cluster.total("running"))
            call.cancel()
            cluster.assert_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_the_context_worker_refuses_is_a_400_and_is_never_decoded(tiny, monkeypatch, stream):
    decoded = []
    monkeypatch.setattr(GenerationService, "_decode", lambda *given: decoded.append(given))
    with in_process(tiny, on_context={"max_model_len": 32}) as cluster:
        reply = cluster.http.post("/v1/completions", json={"prompt": [5] * 40, "stream": stream})
    assert (reply.status_code, "context length" in reply.text, decoded) == (400, True, [])


@pytest.mark.parametrize("transport", ["grpc", "auto"])
def test_all_of_a_prompt_one_token_longer_than_a_chunk_arrives(tiny, baseline, transport):
    prompt = random_prompt(random.Random(0), 33)
    with in_process(tiny, max_num_tokens=32, kv_transport=transport) as cluster:
        assert bits(cluster.client.generate(prompt, SETTINGS)) == bits(baseline.client.generate(prompt, SETTINGS))
        assert [cluster.total("prompt_tokens_computed", role) for role in ("context", "generation")] == [33, 0]


def test_a_transfer_that_loses_its_last_frame_is_never_decoded_from_or_cached(tiny, baseline, monkeypatch):
    prompt = random_prompt(random.Random(0), 48)
    frames = context_service.to_frames
    sent = []

    def all_but_the_last(block, layout):
        ((header, data),) = frames(block, layout)
        sent.append(header)
        return [(header, data[:100]), (b"", data[100:])][: 1 if len(sent) == 3 else 2]

    monkeypatch.setattr(context_service, "to_frames", all_but_the_last)
    with in_process(tiny, kv_transport="grpc") as cluster:
        assert bits(cluster.client.generate(prompt, SETTINGS)) == bits(baseline.client.generate(prompt, SETTINGS))
        assert (cluster.total("failed_transfers"), cluster.total("prompt_tokens_computed", "generation")) == (1, 48)


def test_no_message_of_a_prompt_near_the_context_limit_nears_4_mib(tmp_path, monkeypatch):
    sizes = []

    def measured(kind):
        return lambda **fields: sizes.append(message := kind(**fields)) or message

    model = describe(save_tiny_model(tmp_path, max_position_embeddings=8192))
    with in_process(model, kv_transport="grpc", kv_dtype="float32", max_num_tokens=8192) as cluster:
        for module, name in [(context_service, "FetchKvResponse"), (channel, "WorkerFrame")]:
            kinds = vars(module.pb)
            monkeypatch.setattr(module, "pb", SimpleNamespace(**kinds | {name: measured(kinds[name])}))
        output = cluster.client.generate([5] * 8190, SETTINGS, prompt_logprobs=20, return_context_logits=True)
        assert (len(output.context_logits), cluster.total("kv_bytes_received")) == (8190, 8 * 2**20)
    assert 2**19 < max(message.ByteSize() for message in sizes) < 2**21 + 2**16
