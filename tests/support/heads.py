"""Tiny drafting heads in their published layouts, each with a plain torch statement of what it computes."""

import json
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from baton.models import heads
from baton.models.hub import describe
from tests.support.models import FAMILIES, VOCAB_SIZE, load_reference, save_tiny_model

HIDDEN = 72
# The tests' requests favour the first three, so even a random head is often right.
DRAFT_TOKENS = [7, 20, 21, 50, 111, 332]
# Settings for a head of `speculators`. It trains the first by default, but for the window's size.
EAGLE3_VARIANTS = {
    "normed": {"norm_before_fc": True, "norm_output": True, "sliding_window": 6},
    "each-tap-normed": {"fc_norm": True},
}
MTP_FAMILIES = [
    "deepseek-v3",
    "deepseek-v3.2",
    "glm-4.5",
    "glm-4.7-flash",
    "glm-5",
    "qwen3.5",
    "qwen3.5-moe",
    "qwen3-next",
]


def rms(rows, gains):
    return rows * (rows.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gains


def random_tensors(shapes):
    return {
        name: (torch.rand(shape) * 0.6 + 0.7 if len(shape) == 1 else torch.randn(shape) * 0.15).bfloat16()
        for name, shape in shapes.items()
    }


class _Head:
    @cached_property
    def reference(self):
        """Transformers' version of the target."""
        return load_reference(self.folder)


class Eagle3(_Head):
    """The authors' layout borrows the model's embedding. That of `speculators` has its own, and norms the residual."""

    def __init__(self, folder, layout="authors", save=save_tiny_model):
        self.is_authors = layout == "authors"
        self.variant = EAGLE3_VARIANTS.get(layout, {})
        self.layers = [2, 3, 4] if self.is_authors else [1, 2, 5]
        self.folder = save(folder / "model", num_hidden_layers=7)
        self.head_folder = folder / "head"
        self.head_folder.mkdir()
        layer = "midlayer" if self.is_authors else "layers.0"
        shapes = {
            "fc": (HIDDEN, 3 * HIDDEN),
            **{f"{layer}.{name}": (HIDDEN,) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")},
            f"{layer}.self_attn.q_proj": (4 * 18, 2 * HIDDEN),
            f"{layer}.self_attn.k_proj": (2 * 18, 2 * HIDDEN),
            f"{layer}.self_attn.v_proj": (2 * 18, 2 * HIDDEN),
            f"{layer}.self_attn.o_proj": (HIDDEN, 4 * 18),
            f"{layer}.mlp.gate_proj": (50, HIDDEN),
            f"{layer}.mlp.up_proj": (50, HIDDEN),
            f"{layer}.mlp.down_proj": (HIDDEN, 50),
            "norm": (HIDDEN,),
            "lm_head": (len(DRAFT_TOKENS), HIDDEN),
            **({} if self.is_authors else {"embed_tokens": (VOCAB_SIZE, HIDDEN)}),
        }
        if "norm_before_fc" in self.variant:
            shapes["input_norm"] = (3 * HIDDEN,)
        if "fc_norm" in self.variant:
            shapes |= {f"fc_norm.{index}": (HIDDEN,) for index in range(3)}
        tensors = random_tensors(shapes)
        self.weights = {name.rpartition(".")[2]: tensor.float() for name, tensor in tensors.items()}
        kept = torch.tensor(DRAFT_TOKENS)
        maps = {"d2t": kept - torch.arange(len(kept)), "t2d": kept.bincount(minlength=VOCAB_SIZE) > 0}
        save_file(
            {f"{name}.weight": each for name, each in tensors.items()} | maps, self.head_folder / "model.safetensors"
        )
        sizes = {"hidden_size": HIDDEN, "intermediate_size": 50, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = {"model_type": "llama", "num_hidden_layers": 1, "rms_norm_eps": 1e-6, "rope_theta": 500.0, **sizes}
        if window := self.variant.get("sliding_window"):
            config |= {"sliding_window": window, "layer_types": ["sliding_attention"]}
        if not self.is_authors:
            config = {
                "speculators_model_type": "eagle3",
                "transformer_layer_config": config,
                "norm_before_residual": True,
                "eagle_aux_hidden_state_layer_ids": self.layers,
                **self.variant,
            }
        (self.head_folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(kept)}))
        self.model = describe(self.folder)
        self.draft = heads.describe_eagle3(str(self.head_folder), self.model, None)
        self.settings = {"speculation": "eagle3", "draft_model": self.draft.name, "draft": self.draft}
        self.token_ids = DRAFT_TOKENS

    def states(self, token_ids):
        hidden = self.reference(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        taps = [hidden[layer][0].bfloat16().float() for layer in self.layers]
        if "fc_norm" in self.variant:
            taps = [rms(tap, self.weights[str(index)]) for index, tap in enumerate(taps)]
        joined = torch.cat(taps, 1)
        if "norm_before_fc" in self.variant:
            joined = rms(joined, self.weights["input_norm"])
        return joined @ self.weights["fc"].T

    def predict(self, states, next_ids):
        w = self.weights
        embedded = w.get("embed_tokens", self.reference.model.embed_tokens.weight)[next_ids]
        normed = rms(states, w["hidden_norm"])
        inputs = torch.cat([rms(embedded, w["input_layernorm"]), normed], 1)
        query, key, value = ((inputs @ w[f"{name}_proj"].T).view(len(inputs), -1, 18).transpose(0, 1) for name in "qkv")
        angles = torch.arange(len(inputs))[:, None] * 500.0 ** -(torch.arange(9) / 9)

        def turned(rows):
            x, y = rows.chunk(2, -1)
            return torch.cat([x * angles.cos() - y * angles.sin(), y * angles.cos() + x * angles.sin()], -1)

        attend = torch.nn.functional.scaled_dot_product_attention
        ages = torch.arange(len(inputs))[:, None] - torch.arange(len(inputs))
        seen = (ages >= 0) & (ages < self.variant.get("sliding_window", len(inputs)))
        attended = attend(turned(query), turned(key), value, seen, enable_gqa=True)
        hidden = (states if self.is_authors else normed) + attended.transpose(0, 1).flatten(1) @ w["o_proj"].T
        inputs = rms(hidden, w["post_attention_layernorm"])
        hidden += (torch.nn.functional.silu(inputs @ w["gate_proj"].T) * (inputs @ w["up_proj"].T)) @ w["down_proj"].T
        outputs = rms(hidden, w["norm"])
        return outputs @ w["lm_head"].T, outputs if "norm_output" in self.variant else hidden


class Mtp(_Head):
    """Its layer and last norm are those of a second model, which has one layer. They join `target`, if given."""

    def __init__(self, folder, family, target=None):
        is_qwen = family.startswith("qwen")
        settings = FAMILIES[family]
        self.folder = target or save_tiny_model(folder / "model", num_nextn_predict_layers=1, **settings)
        alone = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
        if family == "glm-4.7-flash":
            alone |= {"mlp_layer_types": ["sparse"]}
        other = save_tiny_model(folder / "layer", seed=1, **settings | alone | {"num_hidden_layers": 1})
        self.layer = load_reference(other).model
        self.offset = float(is_qwen)
        layer = "mtp.layers.0" if is_qwen else f"model.layers.{self.reference.config.num_hidden_layers}"
        names = [f"{layer}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        if is_qwen:
            names = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
        own = random_tensors(dict(zip(names, [(HIDDEN,), (HIDDEN,), (HIDDEN, 2 * HIDDEN)], strict=False)))
        self.embedding_gains, self.state_gains, self.projection = (each.float() for each in own.values())
        tensors = load_file(Path(self.folder, "model.safetensors"))
        tensors |= {f"{name}.weight": tensor for name, tensor in own.items()}
        for name, tensor in load_file(Path(other, "model.safetensors")).items():
            if ".layers.0." in name:
                tensors[f"{layer}.{name.partition('.layers.0.')[2]}"] = tensor
            elif name.endswith("model.norm.weight"):
                tensors[f"{names[3]}.weight"] = tensor
        save_file(tensors, Path(self.folder, "model.safetensors"))
        self.model = describe(self.folder)
        self.draft = heads.describe_mtp(self.model, None)
        self.settings = {"speculation": "mtp", "draft": self.draft}
        self.token_ids = range(VOCAB_SIZE)

    def states(self, token_ids):
        norm = self.reference.model.norm
        with norm.register_forward_pre_hook(lambda _, given: given[0].bfloat16().float()):
            return self.reference.model(torch.tensor([token_ids])).last_hidden_state[0]

    def predict(self, states, next_ids):
        embedded = self.reference.model.embed_tokens.weight[next_ids]
        halves = rms(embedded, self.embedding_gains + self.offset), rms(states, self.state_gains + self.offset)
        hidden = self.layer(inputs_embeds=(torch.cat(halves, 1) @ self.projection.T)[None]).last_hidden_state[0]
        return self.reference.lm_head(hidden), hidden


def tiny_head(folder, name):
    return Mtp(folder, name) if name in MTP_FAMILIES else Eagle3(folder, name)


@torch.no_grad()
def reference_drafts(head, token_ids, depth):
    """The head's logits for every row, of which the last `depth - 1` go on from its greedy guesses; and the guesses."""
    states = head.states(token_ids[:-1])
    guesses = []
    for _ in range(depth):
        logits, outputs = head.predict(states, token_ids[1:] + guesses)
        guesses.append(head.token_ids[logits[-1].argmax()])
        states = torch.cat([states, outputs[-1:]])
    return logits.numpy(), guesses
