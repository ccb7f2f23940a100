"""Tiny settings of the families with sparse attention, and of GLM-4.7-Flash.

Their indexers have many heads. With few, scores of exactly zero would tie, and transformers breaks ties in any way.
"""

_EXPERTS = {"n_routed_experts": 6, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
_NARROW = {
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 12,
    "v_head_dim": 18,
    **_EXPERTS,
}
_MANY_HEADS = {
    "num_attention_heads": 36,  # more than one task of the CPU takes
    "num_key_value_heads": 36,
    "q_lora_rank": 44,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 36,
    "head_dim": 36,
    "v_head_dim": 4,
    **_EXPERTS,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_SMALL_INDEXER = {"index_n_heads": 18, "index_head_dim": 20, "index_topk": 11, "first_k_dense_replace": 1}
_LARGE_INDEXER = {"index_n_heads": 35, "index_head_dim": 70, "index_topk": 29, "first_k_dense_replace": 0}
SPARSE_FAMILIES = {
    "deepseek-v3.2": {"family": "deepseek_v32", **_NARROW, **_SMALL_INDEXER, "rope_parameters": _YARN},
    "deepseek-v3.2-many-heads": {"family": "deepseek_v32", **_MANY_HEADS, **_LARGE_INDEXER},
    "glm-5": {"family": "glm_moe_dsa", **_MANY_HEADS, **_SMALL_INDEXER, "index_head_dim": 36},
    "glm-5.2": {
        "family": "glm_moe_dsa",
        **_NARROW,
        **_LARGE_INDEXER,
        "index_topk": 9,
        "num_hidden_layers": 4,
        "indexer_types": ["full", "shared", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
    },
    "glm-4.7-flash": {"family": "glm4_moe_lite", **_NARROW},
    "glm-4.7-flash-many-heads": {"family": "glm4_moe_lite", **_MANY_HEADS, "mlp_layer_types": ["sparse", "dense"]},
}
