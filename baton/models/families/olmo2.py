"""OLMo 2: each norm comes after its branch, and queries and keys are normalized over all heads together."""

from baton.models.architecture import Architecture, Branch
from baton.models.families import parts

ARCHITECTURES = {"olmo2": "Olmo2ForCausalLM"}


def describe(config: parts.Config) -> Architecture:
    branches = []
    for _, layer in parts.layers(config):
        attention = parts.attention(config, layer, **parts.norms_over_all_heads(config, layer))
        mlp = parts.mlp(config, f"{layer}.mlp")
        branches += [
            Branch(None, attention, after=parts.norm(config, f"{layer}.post_attention_layernorm")),
            Branch(None, mlp, after=parts.norm(config, f"{layer}.post_feedforward_layernorm")),
        ]
    return parts.decoder(config, branches)
