"""DeepSeek V4's attention, under the names that transformers has for it in memory."""

from dataclasses import replace

from baton.errors import UnsupportedError
from baton.models.architecture import CompressedAttention, Compressor, EntryIndexer, Linear, Unpooled, Vector
from baton.models.families import parts
from baton.models.rope import Rope

_PLAIN = "sliding_attention"
_SPARSE = "compressed_sparse_attention"


def attention(config: parts.Config, index: int, layer: str) -> CompressedAttention:
    parts.require(config, "attention_bias", False)
    parts.require(config, "num_key_value_heads", 1)
    _require_positive("sliding_window", config.sliding_window)
    if config.o_groups < 1 or config.num_attention_heads % config.o_groups:
        raise UnsupportedError("o_groups", config.o_groups)
    module = f"{layer}.self_attn"
    kind = config.layer_types[index]
    hidden = config.hidden_size
    all_heads = config.num_attention_heads * config.head_dim
    narrowed = config.o_groups * config.o_lora_rank
    rope_parameters = config.rope_parameters["main" if kind == _PLAIN else "compress"]
    rope = replace(Rope.of(rope_parameters, config.head_dim, config.max_position_embeddings), interleaved=True)
    return CompressedAttention(
        query_down=Linear(f"{module}.q_a_proj", config.q_lora_rank, hidden),
        query_norm=parts.norm(config, f"{module}.q_a_norm", config.q_lora_rank),
        query=Linear(f"{module}.q_b_proj", all_heads, config.q_lora_rank),
        key=Linear(f"{module}.kv_proj", config.head_dim, hidden),
        key_norm=parts.norm(config, f"{module}.kv_norm", config.head_dim),
        sinks=Vector(f"{module}.sinks", config.num_attention_heads),
        out_down=Linear(f"{module}.o_a_proj", narrowed, all_heads // config.o_groups),
        out=Linear(f"{module}.o_b_proj", hidden, narrowed),
        rope=rope,
        window=config.sliding_window,
        compressor=None if kind == _PLAIN else _compressor(config, f"{module}.compressor", kind, config.head_dim),
        indexer=_indexer(config, f"{module}.compressor.indexer", rope) if kind == _SPARSE else None,
    )


def _compressor(config: parts.Config, module: str, kind: str, size: int) -> Compressor:
    stride = config.compress_rates.get(kind)
    _require_positive(f"the compress_rates of {kind}", stride)
    overlaps = kind == _SPARSE
    features = 2 * size if overlaps else size
    value, gate = (Linear(f"{module}.{name}", features, config.hidden_size) for name in ("kv_proj", "gate_proj"))
    return Compressor(
        unpooled=Unpooled(value, gate, stride, overlaps),
        position_bias=Vector(f"{module}.position_bias", stride, (features,)),
        norm=parts.norm(config, f"{module}.kv_norm", size),
    )


def _indexer(config: parts.Config, module: str, rope: Rope) -> EntryIndexer:
    _require_positive("index_topk", config.index_topk)
    if config.index_head_dim < 2 * len(rope.frequencies) or config.index_head_dim % 2:
        raise UnsupportedError("index_head_dim", config.index_head_dim)
    return EntryIndexer(
        keys=_compressor(config, module, _SPARSE, config.index_head_dim),
        query=Linear(f"{module}.q_b_proj", config.index_n_heads * config.index_head_dim, config.q_lora_rank),
        head_weights=Linear(f"{module}.scorer.weights_proj", config.index_n_heads, config.hidden_size),
        top_k=config.index_topk,
    )


def _require_positive(key: str, value: int | None) -> None:
    if value is None or value < 1:
        raise UnsupportedError(key, value)
