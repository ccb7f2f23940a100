"""The parts that most families share, under the names and config keys that most of them use."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from baton.errors import UnsupportedError
from baton.models.architecture import (
    EXPERT,
    NO_WINDOW,
    TANH_GELU,
    Activation,
    Architecture,
    Attention,
    Branch,
    Experts,
    Fusion,
    Linear,
    Mixer,
    Mlp,
    Norm,
    Routing,
    Stack,
    Tap,
    Vector,
)
from baton.models.rope import Rope

Config = Any  # transformers' config of a text model

# The text model beside a vision tower, as transformers has it in memory and as it is published.
WITHOUT_VISION = (
    ("model.language_model.model.", "model."),  # as transformers 5.5 saves Gemma 3
    ("model.language_model.", "model."),
    ("language_model.", ""),
)

_ACTIVATIONS = {"silu": Activation(), "gelu_pytorch_tanh": TANH_GELU}


def require(config: Config, key: str, *allowed: Any) -> None:
    """A missing key counts as the first value."""
    if (value := getattr(config, key, allowed[0])) not in allowed:
        raise UnsupportedError(key, value)


def towers(*modules: str) -> tuple[str, ...]:
    """Return the starts of the names in modules for images or audio, which may lie beside `model` or inside it."""
    return tuple(f"{start}{module}." for start in ("", "model.") for module in modules)


def layers(config: Config) -> list[tuple[int, str]]:
    """Each layer's number and module."""
    return [(index, f"model.layers.{index}") for index in range(config.num_hidden_layers)]


def head_dim(config: Config) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def norm(config: Config, module: str, size: int | None = None, offset: float = 0.0) -> Norm:
    return Norm(Vector(f"{module}.weight", size or config.hidden_size), config.rms_norm_eps, offset)


def window(config: Config, index: int) -> int:
    """Without `layer_types`, a `sliding_window` holds for every layer."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[index] not in ("full_attention", "sliding_attention"):
        raise UnsupportedError("layer_types", kinds[index])
    if config.sliding_window is None or (kinds and kinds[index] == "full_attention"):
        return NO_WINDOW
    if config.sliding_window < 1:
        raise UnsupportedError("sliding_window", config.sliding_window)
    return int(config.sliding_window)


def ropes_by_layer_type(config: Config) -> Mapping[str, Mapping[str, Any]]:
    """Return each kind of layer's rope. Transformers lets a `rope_scaling` in config.json overwrite them all."""
    ropes = config.rope_parameters or {}
    if not ropes.keys() >= set(config.layer_types):
        raise UnsupportedError("rope_scaling or rope_parameters", config.rope_parameters)
    return ropes


def attends(config: Config, index: int) -> bool:
    """Tell whether a layer has attention, in a model whose other layers are recurrent. Some layer must have it."""
    kinds = set(config.layer_types)
    if "full_attention" not in kinds or kinds - {"full_attention", "linear_attention"}:
        raise UnsupportedError("layer_types", sorted(kinds))
    return bool(config.layer_types[index] == "full_attention")


def attention(
    config: Config,
    layer: str,
    *,
    module: str | None = None,
    bias: bool | None = None,
    head_norms: bool = False,
    rope: Rope | Mapping[str, Any] | None = None,
    num_kv_heads: int | None = None,
    value_dim: int | None = None,
    **changes: Any,
) -> Attention:
    """With `bias` given, it holds for queries, keys and values alone. `changes` are fields of the result.

    `rope` takes the place of the config's `rope_parameters`. It is a mapping like those, or a rope such as NO_ROTATION.
    """
    module = module or f"{layer}.self_attn"
    size = head_dim(config)
    hidden = config.hidden_size
    num_kv_heads = num_kv_heads or config.num_key_value_heads
    value_dim = value_dim or size
    if config.num_attention_heads % num_kv_heads:
        raise UnsupportedError("num_key_value_heads", num_kv_heads)
    if not isinstance(rope, Rope):
        rope = Rope.of(rope or config.rope_parameters, size, config.max_position_embeddings)
    if size % 2:
        raise UnsupportedError("head_dim", size)
    if value_dim % 2 or value_dim > size:
        raise UnsupportedError(f"v_head_dim, with keys of {size},", value_dim)
    out_bias = bias is None and getattr(config, "attention_bias", False)
    bias = bias or out_bias
    usual: dict[str, Any] = {
        "query": Linear(f"{module}.q_proj", config.num_attention_heads * size, hidden, bias),
        "key": Linear(f"{module}.k_proj", num_kv_heads * size, hidden, bias),
        "value": Linear(f"{module}.v_proj", num_kv_heads * value_dim, hidden, bias),
        "out": Linear(f"{module}.o_proj", hidden, config.num_attention_heads * value_dim, out_bias),
        "head_dim": size,
        "rope": rope,
        "scale": size**-0.5,
        "query_norm": norm(config, f"{module}.q_norm", size) if head_norms else None,
        "key_norm": norm(config, f"{module}.k_norm", size) if head_norms else None,
    }
    return Attention(**usual | changes)


def norms_over_all_heads(config: Config, layer: str) -> dict[str, Any]:
    """Return the changes to `attention` that norm all query heads together, and all key heads."""
    size = head_dim(config)
    return {
        "query_norm": norm(config, f"{layer}.self_attn.q_norm", config.num_attention_heads * size),
        "key_norm": norm(config, f"{layer}.self_attn.k_norm", config.num_key_value_heads * size),
    }


def mlp(
    config: Config,
    module: str,
    size: int | None = None,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    activation_key: str = "hidden_act",
) -> Mlp:
    require(config, activation_key, *_ACTIVATIONS)
    gate, up, down = (f"{module}.{name}" for name in names)
    inner = size or config.intermediate_size
    bias = getattr(config, "mlp_bias", False)
    return Mlp(
        gate=Linear(gate, inner, config.hidden_size, bias),
        up=Linear(up, inner, config.hidden_size, bias),
        down=Linear(down, config.hidden_size, inner, bias),
        activation=_ACTIVATIONS[getattr(config, activation_key)],
    )


def check_routing(routing: Routing, count: int) -> None:
    group_size, rest = divmod(count, routing.num_groups)
    if rest or not 0 < routing.top_groups <= routing.num_groups or (routing.num_groups > 1 and group_size < 2):
        raise UnsupportedError("n_group and topk_group", (routing.num_groups, routing.top_groups))
    if not 0 < routing.top_k <= routing.top_groups * group_size:
        raise UnsupportedError("num_experts_per_tok", routing.top_k)


def experts(
    config: Config,
    module: str,
    *,
    count: int,
    size: int,
    routing: Routing,
    router: str = "gate",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    shared: Mlp | None = None,
    activation_key: str = "hidden_act",
) -> Experts:
    """Checkpoints have tensors for each expert, or the stacks that transformers keeps in memory."""
    check_routing(routing, count)
    each = mlp(config, f"{module}.experts.{EXPERT}", size, names, activation_key)
    stacks = (
        Stack(f"{module}.experts.gate_up_proj", tuple(linear.module for linear in each.gate_and_up)),
        Stack(f"{module}.experts.down_proj", (each.down.module,)),
    )
    return Experts(Linear(f"{module}.{router}", count, config.hidden_size), routing, each, stacks, shared)


def grouped_routing(config: Config, module: str) -> Routing:
    """DeepSeek's routing: by sigmoid scores and a bias, from the best groups of experts."""
    return Routing(
        top_k=config.num_experts_per_tok,
        scoring="sigmoid",
        normalized=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        choice_bias=Vector(f"{module}.gate.e_score_correction_bias", config.n_routed_experts),
        num_groups=config.n_group,
        top_groups=config.topk_group,
    )


def grouped_experts(config: Config, index: int, module: str) -> Mlp | Experts:
    """A layer's part of DeepSeek's mixture, which other families have taken over."""
    kinds = getattr(config, "mlp_layer_types", None)  # it lacks the layers of multi-token prediction
    is_dense = kinds[index : index + 1] not in ([], ["sparse"]) if kinds else index < config.first_k_dense_replace
    if is_dense:
        return mlp(config, module)
    routing = grouped_routing(config, module)
    size = config.moe_intermediate_size
    shared = (
        mlp(config, f"{module}.shared_experts", size * config.n_shared_experts) if config.n_shared_experts else None
    )
    return experts(config, module, count=config.n_routed_experts, size=size, routing=routing, shared=shared)


def drafting_layers(config: Config, count_key: str = "num_nextn_predict_layers") -> tuple[str, ...]:
    """The layers of multi-token prediction, which follow the model's own."""
    count = getattr(config, count_key, 0) or 0
    return tuple(f"model.layers.{config.num_hidden_layers + index}." for index in range(count))


def mtp_head(
    model: Architecture, branches: list[Branch], norms: tuple[Norm, Norm, Norm], projection: str
) -> Architecture:
    """A layer of multi-token prediction. `norms` are of the embedding, of the state and before the logits."""
    embedding_norm, state_norm, last_norm = norms
    fusion = Fusion(
        taps=(Tap(len(model.branches), model.hidden_size),),
        lift=model.norm,
        embedding_norm=embedding_norm,
        state_norm=state_norm,
        projection=Linear(projection, model.hidden_size, 2 * model.hidden_size),
        norms_output=True,
    )
    return replace(model, branches=tuple(branches), norm=last_norm, fusion=fusion)


def next_layer_head(config: Config, model: Architecture, mixer: Callable[[Config, str], Mixer]) -> Architecture:
    """DeepSeek's multi-token prediction: the first of the `drafting_layers`."""
    index = config.num_hidden_layers
    layer = f"model.layers.{index}"
    branches = pre_norm_layer(config, layer, mixer(config, layer), grouped_experts(config, index, f"{layer}.mlp"))
    norms = norm(config, f"{layer}.enorm"), norm(config, f"{layer}.hnorm"), norm(config, f"{layer}.shared_head.norm")
    return mtp_head(model, branches, norms, f"{layer}.eh_proj")


def pre_norm_layer(
    config: Config, layer: str, mixer: Mixer, feed_forward: Mlp | Experts, scale: float = 1.0, offset: float = 0.0
) -> list[Branch]:
    """Llama's layer."""
    return [
        Branch(norm(config, f"{layer}.input_layernorm", offset=offset), mixer, scale=scale),
        Branch(norm(config, f"{layer}.post_attention_layernorm", offset=offset), feed_forward, scale=scale),
    ]


def fused(module: str, *linears: Linear) -> list[Linear]:
    """The same matrices, as the rows of one module."""
    sizes = [linear.features for linear in linears]
    return [
        replace(linear, module=module, first=sum(sizes[:index]), fused_features=sum(sizes))
        for index, linear in enumerate(linears)
    ]


def decoder(config: Config, branches: Iterable[Branch], **changes: Any) -> Architecture:
    """`changes` are fields of the result."""
    embedding = Linear("model.embed_tokens", config.vocab_size, config.hidden_size)
    is_tied = getattr(config, "tie_word_embeddings", False)
    usual: dict[str, Any] = {
        "embedding": embedding,
        "branches": tuple(branches),
        "norm": changes.get("norm") or norm(config, "model.norm"),
        "head": embedding if is_tied else Linear("lm_head", config.vocab_size, config.hidden_size),
        "max_positions": _max_positions(config),
    }
    return Architecture(**usual | changes)


def _max_positions(config: Config) -> int:
    """Qwen's long-context setting adds YaRN, and leaves `max_position_embeddings` as it was."""
    parameters = getattr(config, "rope_parameters", None) or {}
    ropes = [parameters, *parameters.values()]  # each kind of layer may have its own
    yarns = [each for each in ropes if isinstance(each, Mapping) and each.get("rope_type") == "yarn"]
    stretched = [each.get("original_max_position_embeddings", 0) * (each.get("factor") or 0) for each in yarns]
    return int(max([config.max_position_embeddings, *stretched]))
