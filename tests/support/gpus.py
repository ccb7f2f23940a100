"""Clusters on GPUs, and how the CPU's tests are run on them."""

import inspect
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import transformers

from baton.engine import loading
from baton.models.configs import architecture_of
from baton.models.description import ModelDescription
from tests.support import clusters
from tests.support.models import byte_level_tokenizer

LLAMA_8B_SIZES = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e5,
    "max_position_embeddings": 131_072,
}


def like_llama_8b(family="llama", **changes):
    return architecture_of(transformers.AutoConfig.for_model(family, **LLAMA_8B_SIZES | changes))


LLAMA_8B = like_llama_8b()


def with_random_weights(architecture):
    return ModelDescription("random", architecture, frozenset(), byte_level_tokenizer().to_str(), ())


def _num_gpus(settings):
    return settings.get("tensor_parallel_size", 1) * settings.get("pipeline_parallel_size", 1)


@contextmanager
def on_gpus(model, on_context=None, **settings):
    """`in_process`, with context workers on the first GPU and, where there are enough, the others after them."""
    on_context = dict(on_context or {}) | {"threads": None}
    first = _num_gpus(settings | on_context)
    apart = first + _num_gpus(settings) <= torch.cuda.device_count()
    load = loading.load_backend

    def load_apart(role, *arguments):
        with torch.cuda.device(first if apart and role == "generation" else 0):
            return load(role, *arguments)

    settings |= {"device": "cuda", "threads": None, "on_context": on_context}
    with patch.object(loading, "load_backend", load_apart), clusters.in_process(model, **settings) as cluster:
        yield cluster


def reused(module, without=()):
    """A module's tests and fixtures, for another's `globals()`. The clusters that they start are on GPUs."""

    @pytest.fixture(autouse=True)
    def starting_on_gpus(request, monkeypatch):
        monkeypatch.setattr(module, "in_process", on_gpus, raising=False)
        source = inspect.getsource(request.function)
        if not clusters.HAS_HTTP and (".http." in source or ".complete(" in source):
            pytest.skip("needs FastAPI")
        if "served(" in source:
            pytest.importorskip("ray")

    kept = {
        name: value
        for name, value in vars(module).items()
        if (name.startswith("test_") and name not in without) or "Fixture" in type(value).__name__
    }
    return kept | {"starting_on_gpus": starting_on_gpus}
