"""Tiny checkpoints, written by transformers."""

import tokenizers
import torch
import transformers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_ID = 1
OTHER_END_ID = 2
VOCAB_SIZE = 333  # more than the tokenizer has, and no multiple of a vector
MAX_POSITIONS = 512

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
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
}

_CORPUS = ["the quick brown fox jumps over the lazy dog and then the fox rests in the other forest"] * 4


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


def save_tiny_model(folder, seed=0, dtype=torch.bfloat16, max_shard_size="1GB", family="llama", **overrides):
    """Its sizes are awkward on purpose: none is a multiple of what the kernels work in."""
    settings = {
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
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.7, 1.3)
        elif "bias" in name:
            parameter.data.normal_()
    model.generation_config.eos_token_id = [OTHER_END_ID]
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer(), eos_token="</s>")
    wrapped.save_pretrained(folder)
    return str(folder)


def load_reference(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def reference_logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].numpy()
