"""Tiny checkpoints, written by transformers."""

import copy

import pytest
import tokenizers
import torch
import transformers

from baton.errors import StartupError
from baton.models import families
from baton.models.configs import refuse_old_transformers
from tests.support.attending import ATTENDING
from tests.support.deepseek_v4 import V4_FAMILIES, vary_streams_and_tables
from tests.support.recurrent import RECURRENT_FAMILIES
from tests.support.sparse_models import SPARSE_FAMILIES

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_ID = 1
OTHER_END_ID = 2
VOCAB_SIZE = 333  # more than the tokenizer has, and no multiple of a vector
MAX_POSITIONS = 512
TINY_SETTINGS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": MAX_POSITIONS,
    "initializer_range": 0.25,
    "bos_token_id": 0,
    "eos_token_id": END_ID,
}

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.7],
    "long_factor": [1.2, 5.0, 14.0],
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
    "tie_word_embeddings": True,
}
_GROUPED_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 15,
    "n_group": 5,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 22,
    "routed_scaling_factor": 2.5,
}
_LATENTS = {
    "family": "deepseek_v3",
    "num_key_value_heads": 6,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 12,
    "head_dim": 12,
    "v_head_dim": 18,
    **_GROUPED_EXPERTS,
}
_DELTA_NETS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 40,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.3,
        "mrope_section": [2] * 3,
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
}
_LAST_LAYER_SLIDES = {"use_sliding_window": True, "max_window_layers": 1}
FAMILIES = {  # settings for `save_tiny_model`
    "llama3": {"rope_parameters": LLAMA3_ROPE},
    "qwen2.5": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen2.5-sliding": {"family": "qwen2", "sliding_window": 5, **_LAST_LAYER_SLIDES},
    "qwen3": {"family": "qwen3", "head_dim": 40},
    "qwen3-sliding": {"family": "qwen3", "sliding_window": 64, **_LAST_LAYER_SLIDES},
    "mistral": {"family": "mistral", "sliding_window": None},
    "mistral-sliding": {"family": "mistral", "sliding_window": 37},
    "mistral-alternating": {
        "family": "ministral",
        "sliding_window": 9,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "qwen2.5-yarn": {"family": "qwen2", "rope_parameters": YARN},
    "qwen3-moe": {
        "family": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 70,
        "num_experts_per_tok": 5,
        "moe_intermediate_size": 22,
    },
    "mixtral": {"family": "mixtral", "num_local_experts": 3, "sliding_window": 37},
    "granite": {"family": "granite", **_MULTIPLIERS},
    "granite-moe": {"family": "granitemoe", "num_local_experts": 7, "num_experts_per_tok": 3, **_MULTIPLIERS},
    "glm-4.5": {
        "family": "glm4_moe",
        "num_hidden_layers": 3,
        "attention_bias": True,
        "use_qk_norm": True,
        "head_dim": 20,
        "partial_rotary_factor": 0.3,
        **_GROUPED_EXPERTS,
    },
    "gemma3": {
        "family": "gemma3_text",
        "query_pre_attn_scalar": 20,
        "sliding_window": 21,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {"family": "phi3", "pad_token_id": 0, "sliding_window": 37},
    "phi4-longrope": {
        "family": "phi3",
        "pad_token_id": 0,
        "original_max_position_embeddings": 32,
        "rope_parameters": LONGROPE,
    },
    "olmo2": {"family": "olmo2"},
    **ATTENDING,
    "gpt-oss": {
        "family": "gpt_oss",
        "sliding_window": 21,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
    },
    "deepseek-v3": {**_LATENTS, "q_lora_rank": 28, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek-plain-queries": {**_LATENTS, "q_lora_rank": None, "rope_interleave": False},
    "qwen3.5": {"family": "qwen3_5_text", "tie_word_embeddings": True, **_DELTA_NETS},
    "qwen3.5-moe": {
        "family": "qwen3_5_moe_text",
        **_DELTA_NETS,
        "layer_types": ["full_attention", "linear_attention", "linear_attention"],
        "linear_conv_kernel_dim": 3,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 22,
        "shared_expert_intermediate_size": 30,
    },
    **SPARSE_FAMILIES,
    **RECURRENT_FAMILIES,
    **V4_FAMILIES,
}
MIXTURES = ["qwen3-moe", "mixtral", "granite-moe", "glm-4.5"]
# These have windows, latents, state, indexers or compressed entries.
OTHER_CACHES = ["gpt-oss", "deepseek-v3", "qwen3.5", "qwen3.5-moe", "glm-5.2", "nemotron-3", "deepseek-v4"]
OTHER_CACHES += ["mimo-v2", "gemma4-moe"]  # windows whose heads differ from those of the full layers

_CORPUS = ["the quick brown fox jumps over the lazy dog and then the fox rests in the other forest"] * 4


def with_heads(num_heads, settings):
    """A family's settings, with heads that this many ranks can divide."""
    more = {"num_attention_heads": num_heads, "hidden_size": 12 * num_heads}
    if "kv_lora_rank" in settings:
        more["num_key_value_heads"] = num_heads
    if "linear_num_key_heads" in settings:
        more |= {"linear_num_key_heads": num_heads, "linear_num_value_heads": 2 * num_heads}
    if "mamba_num_heads" in settings:
        more |= {"mamba_num_heads": 2 * num_heads, "n_groups": 2 if num_heads % 2 == 0 else num_heads}
    if "mamba_n_heads" in settings:
        more |= {"mamba_n_heads": 2 * num_heads, "mamba_n_groups": 1 if num_heads % 2 == 0 else num_heads}
    if "o_groups" in settings:  # ranks divide the groups of heads
        more |= {"o_groups": num_heads, "num_attention_heads": 2 * num_heads}
    return settings | more


def byte_level_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>", "<eot>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def skip_with_old_transformers(model_type):
    """One acceptance test runs other tests at the oldest transformers, with which some families are refused."""
    try:
        refuse_old_transformers(model_type)
    except StartupError as error:
        pytest.skip(str(error))


def save_tiny_model(folder, seed=0, dtype=torch.bfloat16, max_shard_size="1GB", family="llama", **overrides):
    """Its sizes are awkward on purpose: none is a multiple of what the kernels work in."""
    if family in families.by_model_type():
        skip_with_old_transformers(family)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(TINY_SETTINGS | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in [*model.named_parameters(), *model.named_buffers()]:
        if "norm" in name or name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            parameter.data.uniform_(0.7, 1.3)
        elif "A_log" in name:  # slow decays, so that state from far back still counts
            parameter.data.uniform_(-6, -1)
        elif "bias" in name or "sinks" in name or name.endswith(".D"):
            parameter.data.normal_(std=0.2 if "correction" in name else 1)
    vary_streams_and_tables(model)
    model.generation_config.eos_token_id = [OTHER_END_ID]
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer(), eos_token="</s>")
    wrapped.save_pretrained(folder)
    return str(folder)


def load_reference(name):
    has_only_wrapper = transformers.AutoConfig.from_pretrained(name).model_type.startswith(("qwen3_vl", "mistral3"))
    loader = transformers.AutoModelForImageTextToText if has_only_wrapper else transformers.AutoModelForCausalLM
    return loader.from_pretrained(name, dtype=torch.float32, experts_implementation="eager").eval()


@torch.no_grad()
def reference_logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].numpy()
