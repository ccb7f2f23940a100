"""Checkpoints whose labels and files disagree."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from baton import StartupError
from baton.config import EngineConfig
from baton.models.hub import describe
from baton.models.tokenizer import Tokenizer
from baton.worker.loaders import describe_draft
from tests.baton.engine.cpu.test_model import all_logits, make_runner
from tests.support.clusters import in_process
from tests.support.models import FAMILIES, YARN, load_reference, reference_logits, save_tiny_model
from tests.support.quantized import SPARED, save_quantized_model

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


def change(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize(("head", "tied"), [("different", False), ("equal", True), ("alone", True)])
def test_a_stored_head_is_used_even_if_the_config_says_tied(folder, reference, caplog, head, tied):
    tensors = load_file(folder / "model.safetensors")
    if head != "different":
        tensors[EMBEDDING] = tensors[HEAD].clone()
    save_file(tensors, folder / "model.safetensors")
    expected = reference_logits(load_reference(folder), [5, 6, 7])  # while the config still says untied
    if head == "alone":
        del tensors[EMBEDDING]
        save_file(tensors, folder / "model.safetensors")
    change(folder / "config.json", tie_word_embeddings=True)
    model = describe(str(folder))
    assert (model.architecture.tied_embeddings, f"{HEAD} differs" in caplog.text) == (tied, not tied)
    with in_process(model, context=0, kv_dtype="float32", compute_dtype="float32") as cluster:
        logits = cluster.client.generate([5, 6, 7], max_tokens=1, return_context_logits=True).context_logits
    np.testing.assert_allclose(logits, expected, atol=1e-3)


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2"])
def test_the_tokenizer_is_the_files_own_whatever_its_label(folder, label, model_type):
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    by_case = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r" ?\p{L}{1,2}|\S"), "isolated")  # no class has this
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    own.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([by_case, bytewise])
    own.save(str(folder / "tokenizer.json"))
    change(folder / "tokenizer_config.json", tokenizer_class=label, legacy=True)
    change(folder / "config.json", model_type=model_type, architectures=None, transformers_version="4.43.0")
    ours = Tokenizer(describe(str(folder), with_weights=False).tokenizer_json)
    text = "the quick brown fox, the other é 123\n"
    assert ours.encode(text) == own.encode(text).ids
    assert b"".join(map(ours.token_bytes, ours.encode(text))).decode() == text


@pytest.mark.parametrize(
    ("files", "name", "named"),
    [
        (["m.gguf"], "m.gguf", "GGUF"),
        (["m.GGUF"], "", "GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "LoRA adapter"),
        (["model.safetensors"], "model.safetensors", "name the folder"),
    ],
)
def test_another_format_is_named(tmp_path, files, name, named):
    for file in files:
        (tmp_path / file).write_text("{}")
    with pytest.raises(StartupError, match=named):
        describe(str(tmp_path / name))


def test_weights_in_pickles_are_named(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="pickles"):
        describe(str(folder))


def test_the_configs_end_id_counts_if_no_other_file_has_one(folder):
    (folder / "generation_config.json").write_text("{}")
    (folder / "special_tokens_map.json").unlink(missing_ok=True)
    change(folder / "tokenizer_config.json", eos_token=None)
    change(folder / "config.json", eos_token_id=7)
    assert describe(str(folder), with_weights=False).end_ids == {7}


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


def test_tensors_that_are_known_to_be_harmless_are_left_out(folder, tiny, caplog):
    harmless = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6),
        "model.rotary_emb.cos_cached": torch.ones(8, 12),
        "model.layers.0.mlp.up_proj.bias": torch.zeros(100, dtype=torch.float16),
        "model.layers.1.mlp.up_proj.bias": torch.zeros(100, dtype=torch.bfloat16),
        "model.layers.0.mlp.up_proj.weight_zero_point": torch.zeros(100, 1, dtype=torch.int8),
        "model.layers.0.mlp.up_proj.input_scale": torch.ones(1),
        "model.layers.1.mlp.up_proj.act_scale": torch.ones(1),
        "model.layers.0.self_attn.q_scale": torch.ones(1),
        "model.layers.2.eh_proj.weight": torch.ones(72, 144),  # multi-token prediction that the config does not count
        "model.layers.2.mlp.up_proj.weight": torch.ones(100, 72),
        "v_head.summary.weight": torch.ones(1, 72),
    }
    add_tensors(folder, harmless)
    assert make_runner(describe(str(folder))).fingerprint == make_runner(tiny).fingerprint
    assert not caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.mlp.up_proj.bias",
        "model.layers.1.mlp.up_proj.weight_scale",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.k_zero_point",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.2.input_layernorm.weight",
        "model.eh_proj.weight",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused_in_a_model_and_in_a_draft_model(folder, tiny, name):
    add_tensors(folder, {name: torch.ones(100).half()})
    with pytest.raises(StartupError, match=f"has the tensor {name}, which its config.json does not explain"):
        describe(str(folder))
    with pytest.raises(StartupError, match=name):
        describe_draft(EngineConfig(speculation="draft", draft_model=str(folder), kv_dtype="fp8"), tiny)


def test_a_gptq_override_is_refused_only_if_it_changes_the_format(tmp_path):
    folder, _ = save_quantized_model(tmp_path, "gptq", spared=(*SPARED, "q_proj", "k_proj", "v_proj", "o_proj"))
    config = Path(folder, "config.json")
    settings = json.loads(config.read_text())["quantization_config"]
    expected = describe(folder).architecture
    for dynamic in [{"lm_head": {}, "-:.*attn.*": {}}, {"-:.*attn.*": {}, "+:.*mlp.*": {"bits": 4, "mse": 2.4}}]:
        change(config, quantization_config=settings | {"dynamic": dynamic})
        assert describe(folder).architecture == expected
        assert describe(folder, with_weights=False).architecture == expected  # which the early estimate goes by
    for overrides, named in [({"bits": 8}, "bits to 8"), ({"group_size": 16}, "dynamic"), ({"desc_act": True}, "desc")]:
        change(config, quantization_config=settings | {"dynamic": {".*down_proj": overrides}})
        with pytest.raises(StartupError, match=named):
            describe(folder)


@pytest.mark.parametrize(
    ("form", "end", "damage", "named"),
    [
        ("gptq", "g_idx", lambda tensor: tensor.flip(0), "desc_act"),
        ("fp8-blocks", "weight", lambda tensor: torch.full_like(tensor, torch.nan), "not numbers"),
        ("awq", "scales", lambda tensor: tensor[1:].clone(), "has shape"),
    ],
)
def test_a_quantized_tensor_that_the_config_does_not_explain_is_named(tmp_path, form, end, damage, named):
    folder, _ = save_quantized_model(tmp_path, form)
    tensors = load_file(file := f"{folder}/model.safetensors")
    name = f"model.layers.1.mlp.up_proj.{end}"
    save_file(tensors | {name: damage(tensors[name])}, file)
    with pytest.raises(StartupError, match=f"layers.1.mlp.up_proj.*{named}"):
        make_runner(describe(folder))


def test_yarn_lengthens_a_model_whose_config_keeps_its_old_positions(folder):
    change(folder / "config.json", max_position_embeddings=128, rope_parameters=YARN)
    assert describe(str(folder)).architecture.max_positions == 512


def test_yarns_own_factor_can_cancel_its_magnitude_and_an_unknown_key_is_refused(folder):
    change(folder / "config.json", rope_parameters=YARN | {"attn_factor": 1 / (1 + 0.1 * np.log(4))})
    assert describe(str(folder)).architecture.mixers[0].rope.magnitude == pytest.approx(1)
    change(folder / "config.json", rope_parameters=YARN | {"long_mscale": 1.2})
    with pytest.raises(StartupError, match="long_mscale"):
        describe(str(folder))


def test_a_mistral_with_layer_types_loads_though_transformers_renames_it(folder):
    kinds = ["full_attention", "sliding_attention"]
    change(
        folder / "config.json",
        model_type="mistral",
        architectures=["MistralForCausalLM"],
        layer_types=kinds,
        sliding_window=9,
    )
    assert [each.window > 9 for each in describe(str(folder)).architecture.mixers] == [True, False]


def test_a_file_of_modelopt_that_names_no_format_is_refused(folder):
    (folder / "hf_quant_config.json").write_text("{}")
    with pytest.raises(StartupError, match="modelopt"):
        describe(str(folder))


def test_kimi_is_read_as_deepseek(tmp_path):
    folder = save_tiny_model(tmp_path, **FAMILIES["deepseek-v3"])
    expected = describe(folder).architecture
    change(tmp_path / "config.json", model_type="kimi_k2", auto_map={"AutoConfig": "absent.Config"})
    assert describe(folder).architecture == expected


@pytest.mark.parametrize(("max_model_len", "seen_by_transformers"), [(32, 20), (33, 40), (None, 40)])
def test_longrope_follows_the_configured_length_and_never_the_request(tmp_path, max_model_len, seen_by_transformers):
    """Transformers switches factors by a sequence's length, which is 32 here."""
    folder = save_tiny_model(tmp_path, **FAMILIES["phi4-longrope"])
    token_ids = list(range(5, 5 + seen_by_transformers))
    ours = all_logits(make_runner(describe(folder, max_model_len=max_model_len), kv_dtype="float32"), token_ids[:20])
    np.testing.assert_allclose(ours, reference_logits(load_reference(folder), token_ids)[:20], atol=1e-3)


def test_a_second_start_imports_neither_transformers_nor_torch_until_a_file_changes(folder):
    script = "import sys; from baton.models.hub import describe; model = describe(sys.argv[1]); "
    script += "print(model.architecture.max_positions, {'transformers', 'torch'} & set(sys.modules))"
    describe(str(folder))
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "512 set()\n"
    change(folder / "config.json", max_position_embeddings=64)
    assert describe(str(folder)).architecture.max_positions == 64
