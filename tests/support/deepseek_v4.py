"""Tiny checkpoints of DeepSeek V4, for `save_tiny_model`, and hyper-connections for its kernels."""

import torch

from baton.engine.torch.kernels.interface import Connection
from baton.models.architecture import HyperConnection, Vector

_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_COMMON = {
    "family": "deepseek_v4",
    "num_key_value_heads": 1,
    "intermediate_size": 38,  # transformers takes it for `moe_intermediate_size`
    "swiglu_limit": 2.5,  # it clamps about a fifth of the values
}
V4_FAMILIES = {
    "deepseek-v4": {
        **_COMMON,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", _SPARSE, _HEAVY],
        "mlp_layer_types": ["hash_moe", "moe", "hash_moe"],  # a later stage needs the tokens too
        "compress_rates": {_SPARSE: 4, _HEAVY: 32},  # as in the published models, a group outgrows a block
        "sliding_window": 9,
        "head_dim": 40,
        "partial_rotary_factor": 0.3,
        "q_lora_rank": 28,
        "o_groups": 2,
        "o_lora_rank": 22,
        "index_n_heads": 16,
        "index_head_dim": 20,
        "index_topk": 5,
        "n_routed_experts": 11,
        "num_experts_per_tok": 3,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "deepseek-v4-three-streams": {
        **_COMMON,
        "hidden_size": 200,
        "initializer_range": 0.15,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 2,
        "hc_eps": 0.01,
        "layer_types": [_HEAVY, _SPARSE],
        "mlp_layer_types": ["moe", "hash_moe"],
        "compress_rates": {_SPARSE: 4, _HEAVY: 8},
        "sliding_window": 21,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "q_lora_rank": 36,
        "o_groups": 6,
        "o_lora_rank": 10,
        "index_n_heads": 20,
        "index_head_dim": 36,
        "index_topk": 3,
        "n_routed_experts": 70,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 2.5,
    },
}


def vary_streams_and_tables(model):
    """Transformers starts a hyper-connection's vectors as constants, and gives every token expert 0."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(("hc.base", "hc_base")):
            tensor.data.normal_()
        elif name.endswith(("hc.scale", "hc_scale")):
            tensor.data.uniform_(0.1, 0.5)
        elif name.endswith("tid2eid"):  # some tokens get one expert twice
            tensor.random_(model.config.n_routed_experts)


def random_connection(num_streams, size, num_rounds, device="cpu"):
    unnamed = Vector("", 0)
    part = HyperConnection(unnamed, unnamed, unnamed, num_streams, norm_eps=1e-5, eps=1e-3, num_rounds=num_rounds)
    num_gates = sum(part.run_lengths)
    projection = torch.randn(num_gates, num_streams * size) * size**-0.5
    tensors = projection, torch.rand(len(part.run_lengths)), torch.randn(num_gates)
    return Connection(part, *(each.to(device) for each in tensors))
