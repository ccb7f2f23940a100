"""Phi-3 and Phi-4: Llama with fused projections."""

from dataclasses import replace

from baton.models.architecture import Architecture
from baton.models.families import parts

ARCHITECTURES = {"phi3": "Phi3ForCausalLM"}


def describe(config: parts.Config) -> Architecture:
    branches = []
    for index, layer in parts.layers(config):
        attention = parts.attention(config, layer, bias=False, window=parts.window(config, index))
        query, key, value = parts.fused(f"{layer}.self_attn.qkv_proj", attention.query, attention.key, attention.value)
        attention = replace(attention, query=query, key=key, value=value)
        mlp = parts.mlp(config, f"{layer}.mlp")
        gate, up = parts.fused(f"{layer}.mlp.gate_up_proj", *mlp.gate_and_up)
        branches += parts.pre_norm_layer(config, layer, attention, replace(mlp, gate=gate, up=up))
    return parts.decoder(config, branches)
