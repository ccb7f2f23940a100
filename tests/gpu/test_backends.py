"""What holds for either backend on real GPUs, in 16 bits. TensorRT-LLM is not exact, so these allow for rounding."""

import random

import numpy as np
import pytest
import torch

from baton.config import EngineConfig
from baton.worker.loaders import describe_model
from tests.support.clusters import in_process
from tests.support.gpus import on_gpus
from tests.support.models import END_ID, load_reference, reference_logits, save_tiny_model
from tests.support.workloads import random_prompt

PROMPT = random_prompt(random.Random(0), 70)
ROUNDING = 0.05  # of a logit
WIDTH = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its sizes are those that TensorRT-LLM has kernels for."""
    sizes = {"vocab_size": 384, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
    return save_tiny_model(tmp_path_factory.mktemp("even"), dtype=torch.float16, initializer_range=0.08, **sizes)


@pytest.fixture(scope="module", params=["native", "tensorrt_llm"])
def start(request, folder):
    if request.param == "native":
        return lambda beams: on_gpus(describe_model(folder, EngineConfig()))
    pytest.importorskip("tensorrt_llm", reason="needs the tensorrt_llm package")
    model = describe_model(folder, EngineConfig(backend="tensorrt_llm"))
    settings = {"backend": "tensorrt_llm", "kv_blocks": 512, "block_size": 32, "max_batch_size": 16}
    return lambda beams: in_process(model, backend_args={"max_beam_width": WIDTH} if beams else None, **settings)


@pytest.fixture(scope="module")
def running(start):
    with start(beams=False) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.assert_idle()


def logits_of(folder, token_ids):
    return reference_logits(load_reference(folder), PROMPT + token_ids[:-1])[len(PROMPT) - 1 :]


def test_tokens_and_logits_after_a_handoff_are_those_of_transformers(cluster, folder):
    with cluster.counting("generation") as grew:
        fields = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "return_generation_logits": True}
        (output,) = cluster.client.generate(PROMPT, **fields).outputs
    expected = logits_of(folder, output.token_ids)
    np.testing.assert_allclose(output.generation_logits, expected, atol=ROUNDING)
    assert (expected.max(1) - expected[range(24), output.token_ids] < ROUNDING).all()
    assert grew.get("handoffs_received", grew["kv_bytes_received"]) > 0 == grew["failed_transfers"]


@pytest.mark.parametrize(
    ("fields", "finish_reason"),
    [
        ({"max_tokens": 1}, "length"),
        ({"logit_bias": {END_ID: 100}}, "stop"),
        ({"logit_bias": {9: 100}, "stop_token_ids": [9]}, "stop"),
    ],
    ids=str,
)
def test_the_first_token_can_end_a_request(cluster, fields, finish_reason):
    (output,) = cluster.client.generate(PROMPT, **fields).outputs
    assert (len(output.token_ids), output.finish_reason) == (1, finish_reason)


def test_a_stream_that_is_closed_frees_everything(cluster):
    for count in (1, 2, 5):
        stream = cluster.client.stream(PROMPT, ignore_eos=True)
        assert len([part for _, part in zip(range(count), stream, strict=False)]) == count
        stream.close()
        cluster.assert_idle()


def test_beams_differ_and_have_the_scores_that_transformers_gives_them(start, folder):
    with start(beams=True) as cluster:
        beams = cluster.client.generate(PROMPT, max_tokens=6, n=WIDTH, use_beam_search=True, ignore_eos=True).outputs
    assert len({tuple(beam.token_ids) for beam in beams}) == WIDTH
    for beam in beams:
        logprobs = torch.tensor(logits_of(folder, beam.token_ids)).log_softmax(1)[range(6), beam.token_ids]
        assert beam.score == pytest.approx(logprobs.mean().item(), abs=ROUNDING)
