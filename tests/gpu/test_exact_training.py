"""A patched model on the GPU has a GPU cluster's logprobs, and transformers' gradient."""

import copy

import pytest
import torch

from baton.models.hub import describe
from baton.trainers import exact
from tests.support.gpus import on_gpus
from tests.support.models import FAMILIES, load_reference, save_tiny_model
from tests.support.rollouts import padded_logprobs, roll_out, sampled

NAMES = ["llama3", "gemma3", "olmo2", "gpt-oss", "deepseek-v3", "qwen3.5-moe", "nemotron-3"]


@pytest.mark.parametrize("name", NAMES)
def test_no_gap_under_the_defaults(name, tmp_path):
    folder = save_tiny_model(tmp_path, **FAMILIES[name])
    model = exact.patch(load_reference(folder)).cuda()
    with on_gpus(describe(folder)) as cluster:
        exact.check(model, cluster.client)
        rollouts = roll_out(cluster)
    assert padded_logprobs(model, rollouts) == sampled(rollouts)


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_is_that_of_transformers(name, tmp_path):
    twin = load_reference(save_tiny_model(tmp_path, **FAMILIES[name])).cuda()
    model = exact.patch(copy.deepcopy(twin), compute_dtype="float32", kv_dtype="float32")
    ids = torch.arange(3, 143, device="cuda").view(2, 70)
    for each in (model, twin):
        each(ids, labels=ids).loss.backward()
    ours, expected = (torch.cat([part.grad.flatten() for part in each.parameters()]) for each in (model, twin))
    assert torch.cosine_similarity(ours, expected, 0) > 0.999
