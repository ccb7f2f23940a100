"""All that a patched model would compute otherwise than its cluster is refused by name."""

from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from baton.config.arithmetic import LOGITS_FIELDS
from baton.errors import BatonError, PeerMismatchError, UnavailableError
from baton.models.hub import describe
from baton.trainers import exact
from tests.support.adapters import adapted_model
from tests.support.clusters import in_process
from tests.support.models import FAMILIES, load_reference, save_tiny_model

IDS = torch.arange(8)[None]


def patched(model, **options):
    return exact.patch(model, **{"device": "cpu"} | options)


@pytest.fixture(scope="module")
def model(tiny_folder):
    return patched(load_reference(tiny_folder))


def test_a_cluster_tells_its_arithmetic_at_each_door(split):
    told = split.client.model_info().arithmetic
    assert told.keys() == set(LOGITS_FIELDS)
    assert (told["kv_dtype"], told["device"], told["num_slices"]) == ("float16", "cpu", "6")
    assert split.http.get("/v1/models").json()["data"][0]["arithmetic"] == told


def test_each_option_that_differs_from_the_clusters_is_named(precise, tiny_folder):
    model = patched(load_reference(tiny_folder), compute_dtype="bfloat16", kv_dtype="fp8")
    with pytest.raises(PeerMismatchError) as refusal:
        exact.check(model, precise.client)
    assert "compute_dtype is bfloat16 in the trainer and float32 in the cluster" in str(refusal.value)
    assert "kv_dtype is fp8 in the trainer and float32 in the cluster" in str(refusal.value)
    assert str(refusal.value).count(" in the trainer") == 2


def test_a_config_that_was_changed_at_loading_differs_from_the_clusters(split, tiny_folder):
    model = patched(transformers.AutoModelForCausalLM.from_pretrained(tiny_folder, rms_norm_eps=1e-4))
    with pytest.raises(PeerMismatchError, match="differently: layers is"):
        exact.check(model, split.client)


def test_a_degree_that_is_not_exact_is_named_even_in_one_role(tmp_path):
    folder = save_tiny_model(tmp_path, num_attention_heads=9, num_key_value_heads=1)
    with (
        in_process(describe(folder), on_context={"tensor_parallel_size": 9}) as cluster,
        pytest.raises(PeerMismatchError, match="num_slices is 3 in the trainer and 3 and 9 in the cluster"),
    ):
        exact.check(patched(load_reference(folder)), cluster.client)


@pytest.mark.parametrize("field", ["backend", "version", "device", "processor", "kernels"])
def test_another_release_or_machine_is_named(field, model, split):
    info = split.client.model_info()
    other = replace(info, arithmetic=info.arithmetic | {field: "other"})
    with pytest.raises(PeerMismatchError, match=f"differently: {field} is .* in the trainer and other in the cluster"):
        exact.check(model, SimpleNamespace(model_info=lambda: other))
    with pytest.raises(UnavailableError, match="tells no arithmetic"):
        exact.check(model, SimpleNamespace(model_info=lambda: replace(info, arithmetic={})))


def test_a_model_without_the_patch_is_not_taken_for_one(reference, model, split):
    assert exact.is_patched(torch.nn.DataParallel(model)) and not exact.is_patched(reference)
    for call in (lambda: exact.logprobs(reference, IDS), lambda: exact.check(reference, split.client)):
        with pytest.raises(BatonError, match=r"give it to exact\.patch first"):
            call()


def from_config(family, loader=transformers.AutoModelForCausalLM, **settings):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    return loader.from_config(transformers.AutoConfig.for_model(family, **sizes | settings))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "needs a transformers model, and this is a Linear"),
        (lambda: from_config("gpt2"), {}, "sets model_type to 'gpt2'"),
        (lambda: from_config("llama", hidden_act="relu"), {}, "sets hidden_act to 'relu'"),
        (lambda: from_config("llama", quantization_config={"quant_method": "fp8"}), {}, "quantization_config"),
        (lambda: from_config("llama", transformers.AutoModelForSequenceClassification), {}, "a head of tokens"),
        (lambda: from_config("llama", attention_dropout=0.1), {}, "attention_dropout 0.1"),
        (lambda: from_config("llama"), {}, "not loaded from one: give the cluster's compute_dtype"),
        (lambda: from_config("llama"), {"compute_dtype": "float16"}, "float16 is not implemented on a CPU"),
        (lambda: from_config("llama"), {"kv_dtype": "int4"}, "kv-dtype"),
    ],
)
def test_a_model_that_is_not_covered_is_refused(make, options, message):
    with pytest.raises(BatonError, match=message):
        patched(make(), **options)


def test_a_parameter_that_no_cluster_has_is_refused(tiny_folder):
    model = load_reference(tiny_folder)
    model.model.layers[0].gain = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(BatonError, match=r"parameter model\.layers\.0\.gain"):
        patched(model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "q_proj has PEFT's DoraLinearVariant"),
        (peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.05), "lora_dropout 0.05"),
        (peft.LoraConfig(target_modules=["q_proj"], lora_bias=True), "lora_bias"),
        (peft.LoraConfig(target_modules=["lm_head"]), "lm_head has PEFT's Linear"),
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), "ModulesToSaveWrapper"),
        (peft.LoraConfig(target_modules=[], target_parameters=["mlp.experts.down_proj"]), "experts has PEFT's Param"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "only LoRA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "inputs_embeds"),
    ],
)
def test_what_peft_adds_after_the_patch_is_refused_if_no_cluster_takes_it(config, message, tmp_path):
    model = patched(load_reference(save_tiny_model(tmp_path, **FAMILIES["mixtral"])))
    with pytest.raises(BatonError, match=message):
        peft.get_peft_model(model, config).train()(input_ids=IDS)


def test_two_active_adapters_are_refused(tiny_folder):
    model = patched(adapted_model(tiny_folder))
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(BatonError, match="default and second are active at once"):
        model(IDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_hidden_states": True}, "does not take output_hidden_states"),
        ({"pixel_values": torch.zeros(1)}, "does not take pixel_values"),
        ({"token_type_ids": torch.ones_like(IDS)}, "does not take token_type_ids"),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 8])}, "cu_seq_lens_q starts a sequence where"),
        ({"seq_idx": IDS // 4, "position_ids": IDS}, "seq_idx starts a sequence where"),
        ({"position_ids": IDS + 20}, "must start at 0"),
        ({"attention_mask": torch.ones(1, 1, 8, 8)}, "attention_mask must be a tensor in the shape of input_ids"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 2, 2, 2]])}, "only 0 and 1"),
        ({"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1, 1]])}, "padding inside a sequence"),
        ({"attention_mask": torch.zeros_like(IDS)}, "no token that is not padding"),
        ({"position_ids": 2 * IDS}, "count up by one"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(arguments, message, model):
    with pytest.raises(BatonError, match=message):
        model(IDS, **arguments)


def test_the_hints_that_trainers_send_change_nothing(model):
    hints = {"use_cache": True, "output_attentions": False, "inputs_embeds": None, "token_type_ids": 0 * IDS}
    hints |= {
        "position_ids": IDS,
        "max_length_q": 8,
        "flash_attn_kwargs": {},
        "attention_mask": torch.ones(1, 8, dtype=torch.bool),
    }
    assert torch.equal(model(IDS, **hints).logits, model(IDS).logits)


def test_the_marks_of_packing_and_transformers_own_positions_are_taken(model):
    marks = {"cu_seq_lens_q": torch.tensor([0, 4, 8]), "seq_idx": IDS // 4}
    assert torch.equal(model(IDS, position_ids=IDS % 4, **marks).logits.view(2, 4, -1), model(IDS.view(2, 4)).logits)
    padded = model(IDS, attention_mask=IDS >= 3, position_ids=IDS).logits
    assert torch.equal(padded[:, 3:], model(IDS[:, 3:]).logits)


def test_what_peft_does_inside_its_own_layers_is_refused(tiny_folder):
    model = patched(adapted_model(tiny_folder))
    with pytest.raises(BatonError, match="does not take adapter_names"):
        model(IDS, adapter_names=["__base__"])
    model = patched(adapted_model(tiny_folder))
    model.merge_adapter()
    with model.disable_adapter(), pytest.raises(BatonError, match="unmerge_adapter"):
        model(IDS)


def test_a_cache_or_a_part_of_the_model_alone_is_refused(model):
    with pytest.raises(BatonError, match=r"does not take (past_key_values|cache)"):
        model.generate(IDS, max_new_tokens=2)
    with pytest.raises(BatonError, match="only inside the whole model's forward pass"):
        model.model(IDS)


def test_a_resized_tensor_is_refused(tiny_folder):
    model = patched(load_reference(tiny_folder))
    model.resize_token_embeddings(400, mean_resizing=False)
    with pytest.raises(BatonError, match=r"embed_tokens\.weight is a Parameter \[400, 72\]"):
        model(IDS)


@pytest.mark.parametrize(
    ("logits", "token_ids", "temperature", "message"),
    [
        (torch.zeros(2, 5, dtype=torch.bfloat16), [0, 1], 1, "float32"),
        (torch.zeros(2, 5), [0], 1, r"need token_ids \[2\]"),
        (torch.zeros(2, 5), [0, -100], 1, "from 0 to 4"),
        (torch.zeros(2, 5), [0, 1], 0, "greedy"),
        (torch.zeros(2, 5), [0, 1], -1, "temperature"),
    ],
)
def test_logits_that_no_sampler_has_are_refused(logits, token_ids, temperature, message):
    with pytest.raises(BatonError, match=message):
        exact.logprobs_from_logits(logits, torch.tensor(token_ids), temperature)
