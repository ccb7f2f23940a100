"""Recurrent state in chunks, on the compiled model."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from baton.engine.runner import Chunk
from baton.errors import StartupError
from baton.models.hub import describe
from baton.models.tensors.weights import Weights
from tests.baton.engine.cpu.test_model import TOKENS, all_logits, check_same_bits, make_runner
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model
from tests.support.recurrent import RECURRENT_FAMILIES


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, change):
    path = f"{folder}/model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path, {"format": "pt"})


@pytest.mark.parametrize("family", RECURRENT_FAMILIES)
def test_a_prompt_with_snapshots_matches_transformers(tmp_path, family):
    folder = save_tiny_model(tmp_path, **FAMILIES[family])
    ours = all_logits(make_runner(describe(folder), kv_dtype="float32"))
    np.testing.assert_allclose(ours, reference_logits(load_reference(folder), TOKENS), atol=1e-3)


@pytest.mark.parametrize("family", ["nemotron-h", "granite-4", "qwen3-next-dense"])
def test_a_row_has_the_same_bits_at_any_split(tmp_path, family):
    check_same_bits(describe(save_tiny_model(tmp_path, **FAMILIES[family])))


@pytest.mark.parametrize("family", ["granite-4-dense", "qwen3.5"])
def test_fast_decays_and_one_repeated_token_match_transformers(tmp_path, family):
    """A chunk's decays then underflow, and all of its keys are the same."""
    folder = save_tiny_model(tmp_path, **FAMILIES[family])

    def with_a_fast_head(tensors):
        for name in tensors:
            if name.endswith("A_log"):
                tensors[name][0] = 3
        return tensors

    change_tensors(folder, with_a_fast_head)
    tokens = TOKENS[:20] + [7] * 40
    ours = all_logits(make_runner(describe(folder), kv_dtype="float32"), tokens)
    np.testing.assert_allclose(ours, reference_logits(load_reference(folder), tokens), atol=1e-3)


@pytest.mark.parametrize("family", ["nemotron-h", "qwen3.5"])
def test_decoding_writes_the_matrices_once_a_chunk(tmp_path, family):
    model = describe(save_tiny_model(tmp_path, **FAMILIES[family]))
    runner = make_runner(model)
    matrices = runner.ranks[0].pools[1][0, ..., model.architecture.mixers[0].state_layout.matrices :]
    written = []
    for position, token in enumerate(TOKENS[:40]):
        before = matrices.copy()
        runner.forward([Chunk([token], position, [[0, 1, 2], [0]], 1)])
        if not np.array_equal(matrices, before):
            written.append(position)
    assert written == [15, 31]


def test_nemotron_loads_under_its_published_names_and_leaves_its_drafting_layers(tmp_path):
    folder = save_tiny_model(tmp_path, **FAMILIES["nemotron-3"])

    def with_drafting_layers(tensors):
        assert {"backbone.embeddings.weight", "backbone.layers.1.mixer.experts.5.up_proj.weight"} < tensors.keys()
        return tensors | {"mtp.layers.0.eh_proj.weight": tensors["lm_head.weight"].clone()}

    change_tensors(folder, with_drafting_layers)
    assert Weights(describe(folder)).unread() == []


@pytest.mark.parametrize("kinds", [["mamba", "attention", "mamba"], ["attention"] * 3], ids=str)
def test_granite_takes_the_published_names_of_its_layers(tmp_path, kinds):
    folder = save_tiny_model(tmp_path, **FAMILIES["granite-4"] | {"layer_types": kinds})
    change_config(tmp_path, layer_types=kinds)
    assert [mixer.kept.is_state for mixer in describe(folder).architecture.mixers] == [
        each == "mamba" for each in kinds
    ]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("nemotron-h", "time_step_limit", [0.001, 100.0]),
        ("nemotron-h", "mamba_hidden_act", "gelu"),
        ("nemotron-h", "mlp_hidden_act", "silu"),
        ("nemotron-h", "conv_kernel", 5),
        ("nemotron-h", "n_groups", 5),
        ("nemotron-h", "layers_block_type", ["linear_attention", "mlp"]),
        ("nemotron-3", "n_shared_experts", 2),
        ("granite-4", "position_embedding_type", "alibi"),
        ("granite-4", "layer_types", ["linear_attention"] * 3),
        ("qwen3-next", "decoder_sparse_step", 2),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, family, key, value):
    folder = save_tiny_model(tmp_path, **FAMILIES[family])
    change_config(tmp_path, **{key: value})
    with pytest.raises(StartupError, match=f"{key}.*not supported"):
        describe(folder)
