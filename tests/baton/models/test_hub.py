"""Checkpoints whose labels and files disagree."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.torch import load_file, save_file

from baton import StartupError
from baton.models.hub import describe
from baton.models.tokenizer import Tokenizer
from tests.support.clusters import in_process
from tests.support.models import load_reference, reference_logits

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
    with in_process(model, context=0, kv_dtype="float32") as cluster:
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
