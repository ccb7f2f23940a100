"""SmolLM3: Llama, with some layers that do not rotate their queries and keys."""

from baton.models.architecture import Architecture
from baton.models.families import parts
from baton.models.rope import NO_ROTATION

ARCHITECTURES = {"smollm3": "SmolLM3ForCausalLM"}


def describe(config: parts.Config) -> Architecture:
    branches = []
    for index, layer in parts.layers(config):
        rope = config.rope_parameters if config.no_rope_layers[index] else NO_ROTATION  # a 1 there means a rope
        attention = parts.attention(config, layer, rope=rope, window=parts.window(config, index))
        branches += parts.pre_norm_layer(config, layer, attention, parts.mlp(config, f"{layer}.mlp"))
    return parts.decoder(config, branches)
