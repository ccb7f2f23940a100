"""Settings of the families with Mamba2 or DeltaNet: tiny ones for `save_tiny_model`, and real mixers' sizes."""

import transformers

from baton.models import families

_NEMOTRON = {"family": "nemotron_h", "mamba_head_dim": 20, "ssm_state_size": 24, "chunk_size": 32}
_NEMOTRON_EXPERTS = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "moe_shared_expert_intermediate_size": 30,
    "routed_scaling_factor": 2.5,
}
_GRANITE = {
    "family": "granitemoehybrid",
    "num_hidden_layers": 3,
    "shared_intermediate_size": 30,
    "mamba_chunk_size": 32,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
_QWEN = {
    "family": "qwen3_next",
    "num_hidden_layers": 3,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 30,
}
RECURRENT_FAMILIES = {
    "nemotron-h": {
        **_NEMOTRON,
        "hybrid_override_pattern": "M-M*-",
        "mamba_num_heads": 12,
        "n_groups": 3,  # so the second of two ranks starts inside a group
        "conv_kernel": 3,
        "use_conv_bias": False,
        "use_bias": True,
    },
    "nemotron-3": {
        **_NEMOTRON,
        **_NEMOTRON_EXPERTS,
        "hybrid_override_pattern": "ME*EM",
        "mamba_num_heads": 4,
        "mamba_head_dim": 36,
        "ssm_state_size": 40,
        "n_groups": 2,
        "moe_latent_size": 28,
    },
    "granite-4": {
        **_GRANITE,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "position_embedding_type": "nope",
        "num_local_experts": 5,
        "intermediate_size": 22,
        "mamba_n_heads": 6,
        "mamba_d_state": 20,
        "tie_word_embeddings": True,
    },
    "granite-4-dense": {
        **_GRANITE,
        "layer_types": ["full_attention", "linear_attention", "linear_attention"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "mamba_n_heads": 4,
        "mamba_n_groups": 2,
        "mamba_d_state": 70,
        "mamba_d_conv": 2,
    },
    "qwen3-next": {
        **_QWEN,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "head_dim": 40,
        "norm_topk_prob": False,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 36,
    },
    "qwen3-next-dense": {
        **_QWEN,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 16,
        "num_experts": 0,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 12,
        "linear_key_head_dim": 40,
        "linear_value_head_dim": 10,
    },
}
REAL_SIZES = {
    "qwen3-next": {"model_type": "qwen3_next"},
    "nemotron-3-super": {"model_type": "nemotron_h", "mamba_num_heads": 128},
    "nemotron-h-56b": {"model_type": "nemotron_h", "mamba_num_heads": 256, "ssm_state_size": 256},
    "granite-4-small": {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_d_state": 128,
    },
}


def mixer_of(**settings):
    """Describe the first mixer of a model whose other settings are transformers' defaults."""
    config = transformers.AutoConfig.for_model(**settings)
    return families.by_model_type()[config.model_type].describe(config).mixers[0]
