"""The experts that each token took, against transformers' routers, however the reply was served."""

import base64
import random

import numpy as np
import pytest
import torch

from baton import InvalidRequestError, SamplingParams
from baton.models.hub import describe
from tests.support.clusters import in_process, run
from tests.support.faults import num_recoveries, sever, streamed
from tests.support.models import FAMILIES, load_reference, save_tiny_model
from tests.support.workloads import random_prompt

PROMPT = random_prompt(random.Random(0), 40)
FIELDS = {"n": 2, "seed": 0, "ignore_eos": True, "allowed_token_ids": [7, 20, 21], "return_routed_experts": True}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), **FAMILIES["qwen3-moe"])
    reference = load_reference(folder)

    @torch.no_grad()
    def routes(token_ids):
        logits = reference(torch.tensor([token_ids]), output_router_logits=True).router_logits
        return torch.stack([each.topk(5).indices.sort().values for each in logits], 1).numpy()

    return describe(folder), routes


def assert_routes(reply, routes):
    for output in reply.outputs:
        ours = np.concatenate([reply.prompt_routed_experts, output.routed_experts])
        expected = routes(PROMPT + output.token_ids[:-1])
        assert ours.shape == expected.shape
        assert (ours == expected).all(2).mean() > 0.99  # a near tie may fall the other way


def test_through_a_handoff_a_cache_hit_a_tree_of_drafts_and_a_recovery(mixture):
    model, routes = mixture
    settings = {
        "enable_return_routed_experts": True,
        "kv_dtype": "float32",
        "compute_dtype": "float32",
        "speculation": "suffix",
    }
    with in_process(model, generation=2, max_num_tokens=24, **settings) as cluster:
        short = cluster.client.generate(PROMPT, max_tokens=1, **FIELDS)
        assert (short.prompt_routed_experts == routes(PROMPT)).all()
        assert [each.routed_experts for each in short.outputs] == [None] * 2
        params = SamplingParams(max_tokens=250, temperature=4, return_timeline=True, **FIELDS)
        reply, _ = streamed(cluster.client, PROMPT, params, lambda: run(sever(cluster, "generation")), first=24)
        assert_routes(reply, routes)
        assert num_recoveries(reply) == 1
        assert cluster.total("prompt_tokens_cached", "context") > 0 < cluster.total("draft_branches_taken")
        ranked = cluster.client.generate(PROMPT, max_tokens=9, best_of=4, temperature=4, **FIELDS)
        assert_routes(ranked, routes)
        first, second = cluster.complete(PROMPT, max_tokens=9, best_of=4, temperature=4, **FIELDS)["choices"]
    for tensor, expected in [
        (first["prompt_routed_experts"], ranked.prompt_routed_experts),
        (second["routed_experts"], ranked.outputs[1].routed_experts),
    ]:
        assert (
            np.frombuffer(base64.b64decode(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"]) == expected
        ).all()


@pytest.mark.slow
def test_on_two_ranks(mixture):
    model, routes = mixture
    settings = {
        "enable_return_routed_experts": True,
        "kv_dtype": "float32",
        "compute_dtype": "float32",
        "on_context": {"tensor_parallel_size": 1},
    }
    with in_process(model, tensor_parallel_size=2, threads=None, **settings) as cluster:
        assert_routes(cluster.client.generate(PROMPT, max_tokens=6, **FIELDS), routes)


def test_a_server_that_does_not_keep_them_says_so(split):
    with pytest.raises(InvalidRequestError, match="--enable-return-routed-experts"):
        split.client.generate(PROMPT, **FIELDS)
