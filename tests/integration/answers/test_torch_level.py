"""Clusters of the model that GPUs run, on a CPU: its degrees and stages, and its Triton kernels."""

import random

import numpy as np
import pytest
import torch

from baton import SamplingParams
from tests.support.clusters import in_process
from tests.support.torch_ranks import INTERPRETED_KERNELS, ranks_in_threads, torch_workers
from tests.support.workloads import bits, random_prompt

PROMPT = random_prompt(random.Random(0), 50)
WANTED = {"max_tokens": 6, "seed": 3, "ignore_eos": True, "return_generation_logits": True}
REQUESTS = [
    (PROMPT, SamplingParams(temperature=0, **WANTED)),
    (PROMPT + PROMPT[:9], SamplingParams(n=3, top_p=0.9, repetition_penalty=1.2, **WANTED)),
    (PROMPT[::-1], SamplingParams(n=3, use_beam_search=True, **WANTED)),
]


def check_handed_off(cluster):
    assert cluster.total("kv_bytes_received", "generation") > 0
    assert cluster.total("prompt_tokens_computed", "generation") == 0


def check_same_answers(cluster, baseline):
    for request in REQUESTS:
        assert bits(cluster.client.generate(*request)) == bits(baseline.client.generate(*request))
    check_handed_off(cluster)


@pytest.mark.slow
def test_two_ranks_hand_off_to_two_stages_with_the_bits_of_one_rank(tiny):
    on_context = {"tensor_parallel_size": 2, "pipeline_parallel_size": 1}
    with (
        torch_workers(),
        ranks_in_threads(),
        in_process(tiny, context=0) as baseline,
        in_process(tiny, pipeline_parallel_size=2, on_context=on_context) as cluster,
    ):
        check_same_answers(cluster, baseline)
        context, generation = (each._engine.runner for each in cluster.backends)
        assert (context.rank.group.degree, generation.num_stages) == (2, 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these kernels on the GPU")
def test_the_triton_kernels_generate_through_a_handoff(tiny, precise):
    pytest.importorskip("triton")
    from baton.engine.torch.routines import CudaRoutines

    workers = torch_workers(INTERPRETED_KERNELS, lambda size: CudaRoutines(size, torch.device("cpu")))
    with workers, in_process(tiny, kv_dtype="float32", kv_transport="grpc") as cluster:
        # One request at a time: the interpreter cannot sample in two threads at once.
        request = PROMPT[:20], SamplingParams(n=2, top_k=9, **WANTED | {"max_tokens": 4})
        ours, expected = (each.client.generate(*request).outputs for each in (cluster, precise))
        assert [each.token_ids for each in ours] == [each.token_ids for each in expected]
        for one, other in zip(ours, expected, strict=True):
            np.testing.assert_allclose(one.generation_logits, other.generation_logits, atol=1e-3)
        check_handed_off(cluster)
        assert [each._engine.runner.spec.kernels for each in cluster.backends] == [INTERPRETED_KERNELS] * 2
