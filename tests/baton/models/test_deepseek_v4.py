"""DeepSeek V4's published names, SGLang's configs, its tables of experts, and what Baton refuses of it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.engine.runner import Chunk
from baton.errors import StartupError
from baton.models import configs, heads
from baton.models.architecture import Routing, parts_of
from baton.models.hub import describe
from tests.baton.engine.cpu.test_model import all_logits, make_runner
from tests.baton.models.test_hub import change
from tests.baton.models.test_published import TOKENS, assert_matches
from tests.support.heads import Eagle3
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model, skip_with_old_transformers
from tests.support.runners import torch_runner
from tests.support.torch_ranks import ranks_in_threads

TABLE = "model.layers.2.ffn.gate.tid2eid"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **FAMILIES["deepseek-v4"])


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "model"))


def as_published(name):
    """Transformers saves most of DeepSeek's spelling, but for these."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return name.replace(".attn.norm.", ".attn.kv_norm.")


def test_deepseeks_own_names_load_and_its_layer_of_multi_token_prediction_is_left_out(folder):
    expected = reference_logits(load_reference(folder), TOKENS)
    tensors = {as_published(name): each for name, each in load_file(folder / "model.safetensors").items()}
    of_the_real_model = {
        *("embed.weight", "head.weight", "norm.weight", "hc_head_fn", "layers.0.hc_attn_scale"),
        *("layers.0.ffn.gate.tid2eid", "layers.1.ffn.gate.bias", "layers.0.ffn.experts.0.w1.weight"),
        *("layers.0.attn.kv_norm.weight", "layers.0.attn.attn_sink", "layers.1.attn.indexer.compressor.ape"),
    }
    assert of_the_real_model <= tensors.keys()
    drafting = {"mtp.0.e_proj.weight": torch.ones(72, 72), "mtp.0.hc_head_fn": torch.ones(4, 288)}
    save_file(tensors | drafting, folder / "model.safetensors")
    assert_matches(folder, expected)


@pytest.mark.parametrize(("num_layers", "num_experts", "factor"), [(43, 256, 1.5), (61, 384, 2.5)])
def test_sglangs_configs_get_the_factor_of_deepseeks_own(tmp_path, num_layers, num_experts, factor):
    skip_with_old_transformers("deepseek_ref")
    file = tmp_path / "config.json"
    settings = {"model_type": "deepseek_ref", "num_hidden_layers": num_layers, "n_routed_experts": num_experts}
    file.write_text(json.dumps(settings))

    def factors():
        return {each.scale for each in parts_of(configs.architecture_of(configs.read_config(tmp_path)), Routing)}

    assert factors() == {factor}
    change(file, n_routed_experts=128)
    with pytest.raises(StartupError, match="has no routed_scaling_factor"):
        factors()
    change(file, routed_scaling_factor=2.0)
    assert factors() == {2.0}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("scoring_func", "softmax"),
        ("norm_topk_prob", False),
        ("n_shared_experts", 2),
        ("mlp_bias", True),
        ("hc_mult", 9),
        ("hc_sinkhorn_iters", 0),
        ("swiglu_limit", 0.0),
    ],
)
def test_a_key_that_is_not_implemented_is_refused(folder, key, value):
    change(folder / "config.json", **{key: value})
    with pytest.raises(StartupError, match=key):
        describe(str(folder))


@pytest.mark.parametrize("expert", [-1, 11, 2**32])
def test_a_table_that_names_a_missing_expert_is_refused(folder, expert):
    tensors = load_file(folder / "model.safetensors")
    tensors[TABLE][300, 1] = expert
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=re.escape("layers.2.mlp.gate.tid2eid") + ".* has ids outside of 0 to 10"):
        make_runner(describe(str(folder)))


def test_random_weights_have_a_table_of_real_experts(saved):
    assert np.isfinite(all_logits(make_runner(describe(saved, with_weights=False)), TOKENS)).all()


def test_drafting_heads_are_refused(saved, tmp_path):
    model = describe(saved)
    with pytest.raises(StartupError, match=r"mtp needs .* deepseek_v4"):
        heads.describe_mtp(model, None)
    with pytest.raises(StartupError, match="reads one residual stream"):
        heads.describe_eagle3(str(Eagle3(tmp_path).head_folder), model, None)


def test_every_rank_routes_by_the_token_that_only_the_first_has_drawn(saved):
    with ranks_in_threads(), torch_runner(describe(saved), tensor_parallel_size=2, kv_blocks=32) as runner:
        tables = [[0]] * len(runner.caches)
        known, unknown = (runner.to_host(runner.forward([Chunk([token], 0, tables, 1)])) for token in (7, 0))
        drawn = runner.to_host(runner.forward([Chunk([0], 0, tables, 1, draw=1)], [torch.tensor([3, 7])]))
    assert drawn.tobytes() == known.tobytes() != unknown.tobytes()
