"""Whether a model suits a worker's options and memory, known before its weights are fetched or read."""

from dataclasses import replace
from functools import partial

from baton.config import EngineConfig
from baton.config.options import OptionError
from baton.engine.core.collectors import MAX_DEVICE_ROWS
from baton.engine.devices import count_gpus, gpu_memory_bytes
from baton.engine.runner import GRAPH_ROWS
from baton.engine.sampling.sampler import MAX_SLOTS
from baton.errors import StartupError
from baton.models.adapters import values_per_rank
from baton.models.architecture import Architecture, Attention, DeltaNet, Experts, LatentAttention, Mixer, Mlp
from baton.models.caches import Cache, blocks_within, caches_of
from baton.models.tensors.sharding import check_degree, rank_block_bytes, rank_weight_bytes, whole_bytes
from baton.worker import resources

_LEAST_SHARED_BYTES = 2**25  # less is packed in a moment
# What a rank takes of its GPU besides tensors:
_CONTEXT_BYTES = 2**29  # its process's CUDA context, which exists before the worker measures the free memory
_KERNELS_BYTES = 2**28  # the kernels' code, their graphs, and attention's partial results
_RANK_BYTES = 2**31  # a child's CUDA context, and NCCL's buffers
_SAMPLER_BYTES = 32  # for each logit of a slot, while the likeliest tokens are found


class DoesNotFitError(StartupError):
    """The workers need more memory than their machine or their GPU has. Fewer of them might fit."""


def is_compiled(config: EngineConfig) -> bool:
    return config.device != "cuda" and config.tensor_parallel_size == 1


def shares_weights(model: Architecture, config: EngineConfig) -> bool:
    """Whether the workers of a machine map one copy of them."""
    return is_compiled(config) and config.cache_weights and weight_bytes(model, config) >= _LEAST_SHARED_BYTES


def num_copies(config: EngineConfig, num_workers: int) -> int:
    return 1 if is_compiled(config) and config.cache_weights else num_workers


def check_options(model: Architecture, config: EngineConfig, is_draft: bool = False) -> None:
    """`config` has its device settled."""
    if is_draft and model.has_state:
        raise OptionError("draft_model", "has recurrent state, which cannot take back a rejected draft")
    if not is_draft:
        check_degree(model, config.tensor_parallel_size)
        if config.compute_dtype == "float16" and model.overflows_float16:
            raise OptionError("compute_dtype", "float16 cannot hold this model's activations: use bfloat16")
        if config.state_blocks and not model.has_state:
            raise OptionError("state_blocks", "has no effect on a model without recurrent state")
        if config.enable_return_routed_experts and not model.routes:
            raise OptionError("enable_return_routed_experts", "needs a mixture of experts")
    if config.enable_lora and config.device == "cpu" and config.compute_dtype == "bfloat16":
        raise OptionError("enable_lora", "is not implemented with --compute-dtype bfloat16 on a CPU")
    if config.device == "cpu" and model.is_quantized:
        if config.quantization != "none":
            raise OptionError("quantization", "would round a checkpoint that is quantized already")
        if config.compute_dtype == "bfloat16":
            raise OptionError("compute_dtype", "bfloat16 is not implemented for a quantized checkpoint on a CPU")


def weight_bytes(model: Architecture, config: EngineConfig, stored: str = "bfloat16") -> int:
    """On one GPU, or in all ranks of a CPU worker. `stored` is the type of the checkpoint's floats."""
    degree = config.tensor_parallel_size
    if not is_compiled(config):
        width = 2 if config.device == "cuda" and config.compute_dtype != "float32" else 4
        in_rank = rank_weight_bytes(model, degree, width) + whole_bytes(model.embedding, width)
        if config.enable_lora:
            in_rank += width * (config.max_loras + 1) * config.max_lora_rank * values_per_rank(model)
        return in_rank if config.device == "cuda" else degree * in_rank
    packed = "bfloat16" if config.compute_dtype == "bfloat16" else stored
    widths = {"bfloat16": 1.5 if config.squeeze_weights else 2, "float16": 2, "float32": 4}
    packed_width = 1 if config.quantization == "int8" else widths[packed]
    head = whole_bytes(model.head, packed_width) if model.tied_embeddings else 0
    embedding = whole_bytes(model.embedding, 4 if stored == "float32" else 2)
    return rank_weight_bytes(model, 1, packed_width) + head + embedding


def check_workers_fit(
    model: Architecture, config: EngineConfig, num_workers: int, draft: Architecture | None = None, min_tokens: int = 2
) -> None:
    """Refuse workers that even an empty machine cannot hold. `config` has its device settled.

    On a GPU, this is the check that each worker repeats with the memory that is really free. Without
    `--max-model-len`, its pool must hold a sequence of `min_tokens`, or the model's longest if that is shorter.
    """
    if config.device != "cuda":
        check_memory_holds(sum(weight_bytes(each, config) for each in (model, draft) if each), config, num_workers)
        return
    ranks_per_gpu = -(-num_workers * config.tensor_parallel_size // count_gpus())
    room_bytes = gpu_memory_bytes() // ranks_per_gpu - _CONTEXT_BYTES
    affordable = gpu_blocks_that_fit(config, model, draft, room_bytes)
    sized_for_pool(config, model, affordable, has_draft=draft is not None, min_tokens=min_tokens)


def sized_for_pool(
    config: EngineConfig, model: Architecture, affordable_blocks: int, has_draft: bool, min_tokens: int = 2
) -> EngineConfig:
    """Settle `kv_blocks` and `max_model_len`, for a worker whose memory holds `affordable_blocks`."""
    longest = config.max_model_len or model.max_positions
    if longest:  # more than a full batch can use would only be cache
        affordable_blocks = min(affordable_blocks, config.max_batch_size * config.blocks_for(longest))
    kv_blocks = config.kv_blocks or affordable_blocks
    fits = kv_blocks * config.block_size
    if longest and kv_blocks and not has_draft:
        caches = caches_of(model, config.with_blocks(kv_blocks))
        # A window gives its blocks back, so a sequence can be longer than its pool.
        if all(cache.policy.peak_blocks(longest) <= cache.num_blocks for cache in caches):
            fits = longest
    wanted = 2 if config.kv_blocks else min(min_tokens, longest or min_tokens)
    if fits < (config.max_model_len or wanted):
        lower = "--max-model-len or --state-blocks" if model.has_state else "--max-model-len"
        gpu_share = "--gpu-memory-utilization" if config.gpu_memory_utilization else "--free-gpu-memory-fraction"
        share = gpu_share if config.device == "cuda" else "--kv-memory-fraction"
        error = StartupError if config.kv_blocks else DoesNotFitError  # fewer workers would not enlarge a given pool
        raise error(f"a KV pool holds {fits} tokens, which is too few: lower {lower}, or raise --kv-blocks or {share}")
    return replace(config.with_blocks(kv_blocks), max_model_len=min(longest or fits, fits))


def check_memory_holds(num_bytes: int, config: EngineConfig, num_workers: int) -> None:
    """Refuse CPU workers whose weights, of `num_bytes` a copy, even an empty machine cannot hold."""
    copies = num_copies(config, num_workers)
    total = resources.memory().total
    if copies * num_bytes > total:
        each = f" in each worker, {copies * num_bytes / 1e9:.1f} GB in all" if copies > 1 else ""
        fewer = ", or use fewer workers (--context 0)" if copies > 1 else ""
        raise DoesNotFitError(
            f"the weights need {num_bytes / 1e9:.1f} GB{each}, and there are {total / 1e9:.1f} GB: "
            f"serve a quantized checkpoint{fewer}"
        )


def rank_bytes(model: Architecture, config: EngineConfig, degree: int) -> int:
    """Estimate all that a rank needs on its GPU, apart from its pool."""
    width = 4 if config.compute_dtype == "float32" else 2
    weights = weight_bytes(model, replace(config, tensor_parallel_size=degree))
    inner = max(_widest(branch.body, degree) for branch in model.branches)
    activations = 2 * width * (inner + (4 + degree) * model.hidden_size)
    logits = 4 * model.vocab_size * (1 if degree == 1 else 3)  # every row of a prompt may be scored
    num_rows = config.token_budget + config.max_batch_size + GRAPH_ROWS[-1]
    buffers = num_rows * (activations + logits) + MAX_SLOTS * model.vocab_size * _SAMPLER_BYTES
    buffers += MAX_DEVICE_ROWS * 4 * model.vocab_size
    return weights + buffers + _KERNELS_BYTES + _RANK_BYTES * (degree > 1)


def _widest(body: Mixer | Mlp | Experts, degree: int) -> int:
    """The values of one row that a branch holds at once."""
    if isinstance(body, Experts):
        each = body.template.down
        return body.routing.top_k * (each.depth // degree + each.features) + 4 * body.count + each.features
    if isinstance(body, LatentAttention):
        return (body.query.features + 3 * body.num_heads * body.latent.features) // degree + body.query.depth
    if isinstance(body, DeltaNet):
        return 6 * (body.key.features + body.value.features) // degree
    return 5 * body.query.features // degree if isinstance(body, Attention) else body.down.depth // degree


def gpu_blocks_that_fit(config: EngineConfig, model: Architecture, draft: Architecture | None, room_bytes: int) -> int:
    """`room_bytes` is this worker's share of each GPU. A draft model lies whole on the first."""
    pool_fraction = config.free_gpu_memory_fraction
    if config.gpu_memory_utilization:  # it caps the weights, the buffers and the pool together
        room_bytes = int(config.gpu_memory_utilization * room_bytes)
        pool_fraction = 1.0
    held = [(model, config.tensor_parallel_size), *([(draft, 1)] if draft else [])]
    needed = sum(rank_bytes(each, config, degree) for each, degree in held)
    if needed >= room_bytes:
        raise DoesNotFitError(
            f"the weights and a step's buffers need {needed / 1e9:.1f} GB of a GPU, and this worker's share is "
            f"{room_bytes / 1e9:.1f} GB: use fewer workers on a GPU (--context 0), a higher --tensor-parallel-size, "
            "a lower --max-num-tokens or a quantized checkpoint"
        )
    within = partial(blocks_within, model, draft, config, _gpu_pool_bytes)
    if config.kv_blocks and config.kv_blocks > (most := within(room_bytes - needed)):
        raise DoesNotFitError(f"--kv-blocks is {config.kv_blocks}, but this worker's share of a GPU holds {most}")
    return within(pool_fraction * (room_bytes - needed))


def _gpu_pool_bytes(cache: Cache, config: EngineConfig) -> int:
    degree = config.tensor_parallel_size if cache.policy.is_divided_by_ranks else 1
    return cache.num_blocks * rank_block_bytes(cache, config, degree)
