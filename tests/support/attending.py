"""Tiny settings of SmolLM3, MiniMax M2, MiMo V2 and Gemma 4, each at two unlike shapes."""

_OTHER_SIZES = {"hidden_size": 40, "intermediate_size": 52, "num_attention_heads": 4, "num_key_value_heads": 4}

ATTENDING = {
    "smollm3": {"family": "smollm3", "pad_token_id": 0, "no_rope_layer_interval": 2},
    "smollm3-windows": {
        "family": "smollm3",
        **_OTHER_SIZES,
        "pad_token_id": 0,
        "head_dim": 70,
        "num_hidden_layers": 3,
        "no_rope_layers": [0, 1, 0],
        "use_sliding_window": True,
        "sliding_window": 11,
        "tie_word_embeddings": False,
    },
    "minimax-m2": {"family": "minimax_m2", "rotary_dim": 6, "num_local_experts": 5, "num_experts_per_tok": 2},
    "minimax-m2-wide": {
        "family": "minimax_m2",
        **_OTHER_SIZES,
        "head_dim": 72,
        "rotary_dim": 36,
        "num_local_experts": 37,
        "num_experts_per_tok": 8,
    },
}
