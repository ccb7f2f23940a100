"""Sparse attention: which tokens are chosen, and that nothing else is read."""

import json
import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from baton import StartupError
from baton.config.options import OptionError
from baton.engine.runner import Chunk
from baton.models.hub import describe
from baton.models.stages import Stage, check_stages
from baton.worker.cores import Cores
from tests.baton.engine.cpu.test_model import make_runner
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model
from tests.support.runners import (
    all_logits,
    check_same_bits_in_any_chunk_and_batch,
    pools_of,
    relative_error,
    torch_runner,
)
from tests.support.workloads import random_prompt

TOKENS = random_prompt(random.Random(0), 300)
PATHS = ["compiled", "plain"]


def runner_on(path, folder):
    if path == "compiled":
        return closing(make_runner(describe(folder), Cores(2), kv_dtype="float32"))
    return torch_runner(describe(folder), kv_dtype="float32")


def test_a_list_of_several_runs_matches_transformers_and_has_the_same_bits_in_any_chunk(tmp_path):
    folder = save_tiny_model(tmp_path / "sparse", **FAMILIES["glm-5"] | {"index_topk": 130})
    dense = save_tiny_model(tmp_path / "dense", **FAMILIES["glm-5"] | {"index_topk": 300})
    with runner_on("compiled", folder) as runner:
        ours = all_logits(runner, TOKENS)
        check_same_bits_in_any_chunk_and_batch(runner, TOKENS, [1, 1, 5, 70], [0, 1, 9], ours)
    np.testing.assert_allclose(ours, reference_logits(load_reference(folder), TOKENS), atol=1e-3)
    assert relative_error(ours[200:], reference_logits(load_reference(dense), TOKENS)[200:]) > 0.1


@pytest.mark.parametrize("path", PATHS)
def test_of_equal_scores_the_earliest_are_chosen_and_a_step_reads_no_other_latent(tmp_path, path):
    """Weights of zero give every token the same score. So a step needs the first 16 latents, which fill one block."""
    folder = save_tiny_model(tmp_path, **FAMILIES["deepseek-v3.2"] | {"index_topk": 16})
    tensors = load_file(Path(folder, "model.safetensors"))
    tensors |= {name: 0 * tensor for name, tensor in tensors.items() if "weights_proj" in name}
    save_file(tensors, Path(folder, "model.safetensors"))
    with runner_on(path, folder) as runner:
        expected = all_logits(runner, TOKENS[:120])[-1:]
        latents, _ = pools_of(runner)
        step = [Chunk(TOKENS[119:120], 119, [list(range(8))] * 2, 1)]
        latents[1:] = np.nan
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(runner.to_host(runner.forward(step)), expected)
        latents[0] = np.nan
        assert np.isnan(runner.to_host(runner.forward(step))).all()


def test_a_stage_keeps_the_layers_that_share_a_choice_with_their_indexer(tmp_path):
    kinds = ["full", "shared", "shared", "full"]
    model = describe(save_tiny_model(tmp_path, **FAMILIES["glm-5.2"] | {"indexer_types": kinds})).architecture
    assert [stage.branches(model) for stage in Stage.all(2)] == [range(6), range(6, 8)]
    with pytest.raises(OptionError, match="only 2 layers have an indexer"):
        check_stages(model, 3)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("glm-5", "indexer_types", ["shared", "full"]),
        ("glm-5", "indexer_rope_interleave", False),
        ("glm-5", "rope_interleave", False),
        ("glm-5", "index_topk", 0),
        ("deepseek-v3.2", "indexer_rope_interleave", True),
        ("deepseek-v3.2", "index_topk_freq", 4),
        ("deepseek-v3.2", "index_head_dim", 8),
        ("deepseek-v4", "index_head_dim", 21),
    ],
)
def test_a_key_that_would_change_the_choice_is_refused_by_name(tmp_path, family, key, value):
    file = Path(save_tiny_model(tmp_path, **FAMILIES[family]), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    with pytest.raises(StartupError, match=f"sets {key} to"):
        describe(str(tmp_path))
