"""What drafts ask of each runner: trees with the bits of plain sequences, and heads that match their definitions."""

import json
import os
import random
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import StartupError
from baton.config import EngineConfig
from baton.engine import torch_loading
from baton.engine.runner import Chunk
from baton.engine.stage_loading import load_stage
from baton.models import heads
from baton.models.hub import describe
from baton.models.stages import Stage
from tests.support.heads import EAGLE3_VARIANTS, MTP_FAMILIES, Eagle3, reference_drafts, tiny_head
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.runners import check_a_tree_has_the_bits_of_its_paths, relative_error
from tests.support.torch_ranks import PLAIN_KERNELS, load_on_cpu_ranks
from tests.support.workloads import random_prompt

TOKENS = random_prompt(random.Random(0), 60)
KERNELS = {"plain": PLAIN_KERNELS, "triton": torch_loading.CUDA_KERNELS}


@contextmanager
def parts_on(path, device, model, draft=None, **settings):
    config = EngineConfig(device=device, kv_blocks=64, max_model_len=128, compute_dtype="float32", **settings)
    arguments = heads.with_taps(model, draft), config, draft
    if device == "cuda":
        parts = torch_loading.load_on_gpus(*arguments, lambda *_: None)
    elif path == "compiled":
        parts = load_stage(*arguments[:2], Stage(), draft=draft)
    else:
        parts = load_on_cpu_ranks(*arguments, KERNELS[path])
    with ExitStack() as stack:
        for runner in filter(None, parts[:2]):
            stack.callback(runner.close)
        yield parts


@pytest.mark.parametrize(
    ("path", "family", "settings"),
    [
        ("compiled", "llama3", {}),
        ("compiled", "gpt-oss", {"block_size": 48}),
        ("compiled", "deepseek-v3", {"kv_dtype": "fp8"}),
        ("plain", "deepseek-v3", {}),
        ("compiled", "glm-5.2", {"kv_dtype": "fp8"}),
        ("plain", "glm-5.2", {}),
        ("compiled", "mimo-v2", {}),
        ("plain", "gemma4-moe", {}),
        ("plain", "mistral-alternating", {"block_size": 32}),
        pytest.param("triton", "llama3", {"kv_dtype": "float32"}, marks=pytest.mark.acceptance),
    ],
    ids=str,
)
def test_a_tree_has_the_bits_of_its_paths(tmp_path, device, path, family, settings):
    """In Triton's interpreter, NumPy rounds a row by its place in the tile."""
    with parts_on(path, device, describe(save_tiny_model(tmp_path, **FAMILIES[family])), **settings) as parts:
        check_a_tree_has_the_bits_of_its_paths(parts.runner, TOKENS, 1e-4 * ((path, device) == ("triton", "cpu")))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        *((path, name) for path in ("compiled", "plain") for name in ("authors", "speculators", *MTP_FAMILIES)),
        *((path, name) for path in ("compiled", "plain") for name in EAGLE3_VARIANTS),
        *(pytest.param("triton", name, marks=pytest.mark.acceptance) for name in EAGLE3_VARIANTS),
        pytest.param("triton", "speculators", marks=pytest.mark.acceptance),
        pytest.param("triton", "glm-4.5", marks=pytest.mark.acceptance),
    ],
)
def test_a_heads_logits_match_its_definition(tmp_path, device, path, name):
    head = tiny_head(tmp_path, name)
    token_ids = TOKENS[:20]
    expected, guesses = reference_drafts(head, token_ids, depth=3)
    with parts_on(path, device, head.model, head.draft, kv_dtype="float32") as (target, drafter, *_):
        target.forward([Chunk(token_ids[:-1], 0, [[3, 1]] * len(target.caches), 1)])
        taps = target.read_taps(-1, [3] * 16 + [1] * 3, [*range(16), 0, 1, 2])
        tables = [[2, 0]] * len(drafter.caches)
        logits, states = drafter.predict([Chunk(token_ids[1:], 0, tables, 15)], taps, are_taps=True)
        ours = [drafter.to_host(logits)]
        for position, guess in enumerate(guesses[:-1], 19):
            logits, states = drafter.predict([Chunk([guess], position, tables, 1)], states[-1:], are_taps=False)
            ours.append(drafter.to_host(logits))
    # A tap that rounds the other way moves a few logits. Triton's interpreter truncates them all.
    limit = 0.05 if (path, device) == ("triton", "cpu") else 0.005
    assert max(map(relative_error, np.concatenate(ours), expected[4:])) < limit


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"num_hidden_layers": 2}, {}, "num_hidden_layers"),
        ({"norm_before_fc": True}, {}, "has no tensor input_norm.weight"),
        ({"norm_before_fc": True, "fc_norm": True}, {}, "fc_norm, beside norm_before_fc"),
        ({"speculators_model_type": "peagle"}, {}, "speculators_model_type"),
        ({}, {"input_norm.weight": lambda _: torch.ones(216)}, "has the tensor input_norm.weight, which"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, {}, "does not suit a model of 7"),
        ({"hidden_size": 144}, {}, "has shape"),
        ({}, {"d2t": None}, "no d2t maps them"),
        ({}, {"d2t": lambda offsets: offsets + 1}, "d2t does not map"),
        ({}, {"fc.weight": None}, "no EAGLE-3 head"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_head_that_does_not_fit_is_refused_by_name(tmp_path, settings, tensors, message):
    head = Eagle3(tmp_path)
    config, weights = head.head_folder / "config.json", head.head_folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    stored = {name: each.clone() for name, each in load_file(weights).items()}
    for name, change in tensors.items():
        stored[name] = change and change(stored.get(name))
    save_file({name: each for name, each in stored.items() if each is not None}, weights)
    with pytest.raises(StartupError, match=message):
        heads.describe_eagle3(str(head.head_folder), head.model, None)


def test_a_head_in_a_pickle_is_read_without_running_any_code(tmp_path, monkeypatch):
    head = Eagle3(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tensors = {name: each.clone() for name, each in load_file(head.head_folder / "model.safetensors").items()}
    tensors["verifier_norm.weight"] = tensors["norm.weight"]  # the two share memory
    (head.head_folder / "model.safetensors").unlink()
    torch.save(tensors, head.head_folder / "pytorch_model.bin")
    draft = heads.describe_eagle3(str(head.head_folder), head.model, None)
    assert draft.architecture == head.draft.architecture
    torch.testing.assert_close(load_file(draft.weight_files[-1]), tensors, rtol=0, atol=0)
    monkeypatch.setattr(torch, "load", None)
    assert heads.describe_eagle3(str(head.head_folder), head.model, None) == draft
    monkeypatch.undo()

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content, named in [(tensors | {"more": MakesFolder()}, "objects besides tensors"), ([1], "names to tensors")]:
        torch.save(content, head.head_folder / "pytorch_model.bin")
        with pytest.raises(StartupError, match=named):
            heads.describe_eagle3(str(head.head_folder), head.model, None)
    assert not (tmp_path / "made").exists()


def test_layer_ids_under_eagle_config_are_of_outputs(tmp_path):
    head = Eagle3(tmp_path)
    config = head.head_folder / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}})
    )
    assert heads.describe_eagle3(str(head.head_folder), head.model, None) == head.draft


def test_mtp_needs_a_family_and_a_checkpoint_that_have_it(tiny, tmp_path):
    with pytest.raises(StartupError, match=r"needs a family that predicts several tokens, not llama"):
        heads.describe_mtp(tiny, None)
    with pytest.raises(StartupError, match=r"needs the layer of multi-token prediction, but .* model\.layers\.3\."):
        heads.describe_mtp(describe(save_tiny_model(tmp_path, **FAMILIES["glm-4.5"])), None)
