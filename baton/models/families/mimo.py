"""MiMo-7B: Qwen2, with a layer of multi-token prediction that Baton does not use."""

from baton.models.architecture import Architecture
from baton.models.families import parts

ARCHITECTURES = {"mimo": "MiMoForCausalLM"}
KNOWN_AS = {"mimo": "qwen2"}


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "attention_bias", True)
    parts.require(config, "use_mrope", False)
    branches = []
    for index, layer in parts.layers(config):
        attention = parts.attention(config, layer, bias=True, window=parts.window(config, index))
        branches += parts.pre_norm_layer(config, layer, attention, parts.mlp(config, f"{layer}.mlp"))
    return parts.decoder(config, branches, unused=("model.mtp_layers.",))
