"""Whether a model suits a worker's options and memory, known before its weights are fetched or read.

A worker's stages hold unequal shares of the weights and of each block, but all have the same number of blocks. So the
stage with the least room decides the size of the pools.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from baton.config import EngineConfig
from baton.config.options import OptionError
from baton.engine.core.collectors import MAX_DEVICE_ROWS
from baton.engine.cpu.tower.sizes import MOST_KEPT_BYTES, tower_weight_bytes
from baton.engine.devices import count_gpus, gpu_memory_bytes
from baton.engine.image_rows import most_prompt_rows
from baton.engine.runner import GRAPH_ROWS, MAX_INDEX_SCORES
from baton.engine.sampling.sampler import MAX_SLOTS
from baton.errors import StartupError
from baton.models.adapters import values_per_rank
from baton.models.architecture import (
    Architecture,
    Attention,
    CompressedAttention,
    Experts,
    LatentAttention,
    Mixer,
    Mlp,
    Recurrent,
)
from baton.models.caches import Cache, blocks_within, caches_of
from baton.models.images.gpu_memory import gpu_tower_scratch_bytes, gpu_tower_weight_bytes
from baton.models.stages import Stage, check_stages
from baton.models.tensors.sharding import check_degree, rank_block_bytes, rank_weight_bytes, whole_bytes
from baton.worker import resources

_MOST_BYTES_BETWEEN_STAGES = 3 * 2**28  # in a step. Its message, with drafts and tables, may have 1 GiB
_LEAST_SHARED_BYTES = 2**25  # less is packed in a moment
# What a rank takes of its GPU besides tensors:
CONTEXT_BYTES = 2**29  # its process's CUDA context, which exists before the worker measures the free memory
_KERNELS_BYTES = 2**28  # the kernels' code, their graphs, and attention's partial results
_RANK_BYTES = 2**31  # a child's CUDA context, and NCCL's buffers
_SAMPLER_BYTES = 32  # for each logit of a slot, while the likeliest tokens are found

PoolBytes = Callable[[Cache, EngineConfig], int]


class DoesNotFitError(StartupError):
    """The workers need more memory than their machine or their GPU has. Fewer of them might fit."""


def shares_weights(model: Architecture, config: EngineConfig, share: float = 1.0) -> bool:
    """Tell whether the workers of a machine map one copy of the weights, or of the `share` that an update changes."""
    return is_worth_sharing(config, share * weight_bytes(model, config))


def is_worth_sharing(config: EngineConfig, num_bytes: float) -> bool:
    return config.device != "cuda" and config.cache_weights and num_bytes >= _LEAST_SHARED_BYTES


def num_copies(config: EngineConfig, num_workers: int) -> int:
    return 1 if config.device != "cuda" and config.cache_weights else num_workers


def check_options(model: Architecture, config: EngineConfig, is_draft: bool = False) -> None:
    """`config` has its device settled."""
    if is_draft and model.has_state:
        raise OptionError("draft_model", "has recurrent state, which cannot take back a rejected draft")
    if is_draft and any(keeper.kept.is_unpooled for keeper in model.keepers):
        raise OptionError("draft_model", "has compressed attention, whose caches cannot share a drafter's one table")
    if not is_draft:
        check_degree(model, config.tensor_parallel_size)
        check_stages(model, config.pipeline_parallel_size)
        if config.pipeline_parallel_size > 1:
            _check_steps_fit_a_message(model, config)
        if config.compute_dtype == "float16" and model.overflows_float16:
            raise OptionError("compute_dtype", "float16 cannot hold this model's activations: use bfloat16")
        if config.compute_dtype == "int8" and not (model.takes_int8 or config.quantization == "int8"):
            raise OptionError("compute_dtype", "int8 needs a checkpoint in four bits or int8, or --quantization int8")
        if config.compute_dtype == "fp8" and not model.has_fp8:
            raise OptionError("compute_dtype", "fp8 needs a checkpoint in FP8")
        if config.compute_dtype == "bfloat16" and config.device == "cpu" and model.is_quantized:
            raise OptionError("compute_dtype", "bfloat16 is not implemented for a quantized checkpoint on a CPU")
        if config.state_blocks and not model.has_state:
            raise OptionError("state_blocks", "has no effect on a model without recurrent state")
        if config.enable_return_routed_experts and not model.routes:
            raise OptionError("enable_return_routed_experts", "needs a mixture of experts")
    if config.device == "cpu" and model.is_quantized and config.quantization != "none":
        raise OptionError("quantization", "would round a checkpoint that is quantized already")


def weight_bytes(model: Architecture, config: EngineConfig, stored: str = "bfloat16", stage: Stage = Stage()) -> int:
    """Return a stage's weights on one GPU, or in all its ranks on a CPU. By default, the stage is the whole model.

    `stored` is the type of the checkpoint's floats. A CPU packs a tower apart, which only `cpu_weight_bytes` counts.
    """
    degree = config.tensor_parallel_size
    has_tied_head = stage.is_last and model.tied_embeddings
    if config.device == "cuda":
        width = 4 if config.compute_dtype == "float32" else 2
        in_rank = rank_weight_bytes(model, degree, width, stage)
        if stage.is_first or has_tied_head:
            in_rank += whole_bytes(model.embedding, width)
        if config.enable_lora:
            own = stage.branches(model)
            num_values = values_per_rank(replace(model, branches=model.branches[own.start : own.stop]))
            in_rank += width * (config.max_loras + 1) * config.max_lora_rank * num_values
        if stage.is_last and model.tower:  # it lies whole on the first GPU, which is then the fullest
            in_rank += gpu_tower_weight_bytes(model.tower, config)
        return in_rank
    packed = "bfloat16" if config.compute_dtype == "bfloat16" else stored
    widths = {"bfloat16": 1.5 if config.squeeze_weights else 2, "float16": 2, "float32": 4}
    packed_width = 1 if config.quantization == "int8" else widths[packed]
    head = whole_bytes(model.head, packed_width) if has_tied_head else 0
    embedding = whole_bytes(model.embedding, 4 if stored == "float32" else 2) if stage.is_first else 0
    return degree * rank_weight_bytes(model, degree, packed_width, stage) + head + embedding


def cpu_weight_bytes(
    model: Architecture,
    config: EngineConfig,
    draft: Architecture | None,
    stages: Sequence[Stage],
    stored: Sequence[str] = ("bfloat16", "bfloat16"),
) -> int:
    """Return the weights of some stages of a CPU worker. A tower and a draft model lie whole with the last stage.

    `stored` has the type of the model's floats, and then that of the draft model's.
    """
    total = sum(weight_bytes(model, config, stored[0], stage) for stage in stages)
    has_last = any(stage.is_last for stage in stages)
    if model.tower and has_last:
        total += tower_weight_bytes(model.tower, config, stored[0])
    if draft and has_last:
        total += weight_bytes(draft, replace(config, tensor_parallel_size=1), stored[1])
    return total


def cpu_image_bytes(model: Architecture, config: EngineConfig, stages: Sequence[Stage]) -> int:
    """Return what one CPU worker keeps for images, beside the weights: a tile's scratch, and its cache."""
    if not (model.tower and any(stage.is_last for stage in stages)):
        return 0
    return MOST_KEPT_BYTES + config.encoder_cache_bytes


def pools_of(model: Architecture, stages: Sequence[Stage], pool_bytes: PoolBytes) -> PoolBytes:
    """Return a function like `pool_bytes` that counts only what these stages keep of a cache."""

    def kept_bytes(cache: Cache, config: EngineConfig) -> int:
        if not cache.policy.is_divided_by_ranks:  # it is the drafter's
            return pool_bytes(cache, config) if any(stage.is_last for stage in stages) else 0
        return sum(pool_bytes(part, config) for stage in stages for part in stage.caches(model, (cache,)))

    return kept_bytes


def check_workers_fit(
    model: Architecture, config: EngineConfig, num_workers: int, draft: Architecture | None = None, min_tokens: int = 2
) -> None:
    """Refuse workers that even an empty machine cannot hold. `config` has its device settled.

    On a GPU, this is the check that each worker repeats with the memory that is really free. Without
    `--max-model-len`, its pool must hold a sequence of `min_tokens`, or the model's longest if that is shorter.
    """
    if config.device != "cuda":
        stages = Stage.all(config.pipeline_parallel_size)
        check_memory_holds(cpu_weight_bytes(model, config, draft, stages), config, num_workers)
        return
    ranks_per_gpu = -(-num_workers * config.num_ranks // count_gpus())
    room_bytes = gpu_memory_bytes() // ranks_per_gpu - CONTEXT_BYTES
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
        remedy = f"lower {lower}, or raise --kv-blocks or {share}{or_without_tower(model)}"
        raise error(f"a KV pool holds {fits} tokens, which is too few: {remedy}")
    return replace(config.with_blocks(kv_blocks), max_model_len=min(longest or fits, fits))


def or_without_tower(model: Architecture) -> str:
    """Return the end of an error's advice on how to save memory."""
    return ", or set --language-model-only if you need no images" if model.tower else ""


def check_memory_holds(num_bytes: int, config: EngineConfig, num_workers: int) -> None:
    """Refuse CPU workers whose weights, of `num_bytes` a copy, even an empty machine cannot hold."""
    copies = num_copies(config, num_workers)
    total = resources.memory().total
    if copies * num_bytes > total:
        each = f" in each worker, {copies * num_bytes / 1e9:.1f} GB in all" if copies > 1 else ""
        fewer = ", or use fewer workers (--context 0)" if copies > 1 else ""
        raise DoesNotFitError(
            f"the weights need {num_bytes / 1e9:.1f} GB{each}, and there are {total / 1e9:.1f} GB: "
            f"serve a quantized checkpoint{fewer}, or divide it among machines with `baton up --pipeline-parallel-size`"
        )


def rank_bytes(model: Architecture, config: EngineConfig, degree: int, stage: Stage = Stage()) -> int:
    """Estimate all that a rank of a stage needs on its GPU, apart from its pool."""
    width = 4 if config.compute_dtype == "float32" else 2
    weights = weight_bytes(model, replace(config, tensor_parallel_size=degree), stage=stage)
    inner = max(_widest(model.branches[index].body, degree) for index in stage.branches(model))
    num_rows = most_prompt_rows(model, config) + config.max_batch_size + GRAPH_ROWS[-1]
    buffers = num_rows * 2 * width * (inner + (4 + degree) * model.hidden_size)
    if model.has_indexer:
        buffers += 2 * 4 * MAX_INDEX_SCORES  # the graphs keep theirs, and a larger step takes its own
    if model.merge:
        buffers += num_rows * 2 * 4 * model.residual_size  # the streams in float32, and their first values
    if num_values := _image_values(stage, model):  # and two rows of float32 that place a level among the text
        buffers += num_rows * 4 * (num_values + 2 * model.hidden_size)
    if stage.count > 1:  # the residual stream comes in and goes out as float32
        buffers += num_rows * 2 * 4 * model.residual_size
    if stage.is_last:
        buffers += num_rows * 4 * model.vocab_size * (1 if degree == 1 else 3)  # every row of a prompt may be scored
        buffers += (MAX_SLOTS * _SAMPLER_BYTES + MAX_DEVICE_ROWS * 4) * model.vocab_size
    if stage.is_last and model.tower:
        buffers += gpu_tower_scratch_bytes(model.tower, config)
    return weights + buffers + _table_bytes(model, config) + _KERNELS_BYTES + _RANK_BYTES * (degree > 1)


def _check_steps_fit_a_message(model: Architecture, config: EngineConfig) -> None:
    row_bytes = 4 * max(_values_sent_to(stage, model) for stage in Stage.all(config.pipeline_parallel_size))
    beyond_budget = most_prompt_rows(model, config) - config.token_budget
    most_rows = _MOST_BYTES_BETWEEN_STAGES // row_bytes - beyond_budget
    if config.token_budget + config.max_batch_size > most_rows:
        raise OptionError("max_num_tokens", f"and --max-batch-size may add up to at most {most_rows} with stages")


def _values_sent_to(stage: Stage, model: Architecture) -> int:
    """Count the most values that a stage gets for one row: the residual stream, and an image's embeddings."""
    return (0 if stage.is_first else model.residual_size) + _image_values(stage, model)


def _image_values(stage: Stage, model: Architecture) -> int:
    return len(stage.image_levels(model)) * model.hidden_size


def _table_bytes(model: Architecture, config: EngineConfig) -> int:
    """Size the graphs' input, in which every row has room for the longest sequence's table of each cache."""
    longest = config.max_model_len or model.max_positions or 0
    return 4 * GRAPH_ROWS[-1] * sum(cache.blocks_for(longest) for cache in caches_of(model, config.with_blocks(1)))


def _widest(body: Mixer | Mlp | Experts, degree: int) -> int:
    """The values of one row that a branch holds at once."""
    if isinstance(body, Experts):
        each = body.template.down
        return body.routing.top_k * (each.depth + each.features) + 4 * body.count + each.features
    if isinstance(body, CompressedAttention):
        unpooled = 4 * body.compressor.unpooled.value.features if body.compressor else 0  # in float32
        indexing = 2 * body.indexer.query.features + 2 * body.indexer.top_k if body.indexer else 0
        return 3 * body.query.features // degree + body.query.depth + unpooled + indexing
    if isinstance(body, LatentAttention):
        of_heads = (body.query.features + 3 * body.num_heads * body.latent.features) // degree
        of_indexer = 2 * body.indexer.query.features if body.indexer else 0
        return of_heads + body.query.depth + of_indexer + 2 * (body.top_k or 0)  # a chosen position is an int32
    if isinstance(body, Recurrent):
        return 6 * (body.num_heads * body.key_dim + body.value.features) // degree
    return 5 * body.query.features // degree if isinstance(body, Attention) else body.down.depth // degree


def gpu_blocks_that_fit(
    config: EngineConfig,
    model: Architecture,
    draft: Architecture | None,
    room_bytes: int,
    stages: Sequence[Stage] = (),
) -> int:
    """Return the blocks that each of `stages`, or else every stage, can hold with `room_bytes` of each of its GPUs."""
    pool_fraction = config.free_gpu_memory_fraction
    if config.gpu_memory_utilization:  # it caps the weights, the buffers and the pool together
        room_bytes = int(config.gpu_memory_utilization * room_bytes)
        pool_fraction = 1.0
    needed = {}
    for stage in stages or Stage.all(config.pipeline_parallel_size):
        needed[stage] = rank_bytes(model, config, config.tensor_parallel_size, stage)
        if draft and stage.is_last:  # it lies whole on that stage's first GPU
            needed[stage] += rank_bytes(draft, config, 1)
    if (largest := max(needed.values())) >= room_bytes:
        raise DoesNotFitError(
            f"the weights and a step's buffers need {largest / 1e9:.1f} GB of a GPU, and this worker's share is "
            f"{room_bytes / 1e9:.1f} GB: use fewer workers on a GPU (--context 0), a higher --tensor-parallel-size or "
            f"--pipeline-parallel-size, a lower --max-num-tokens or a quantized checkpoint{or_without_tower(model)}"
        )

    def within(fraction: float) -> int:
        blocks = []
        for stage, taken_bytes in needed.items():
            pools = pools_of(model, [stage], _gpu_pool_bytes)
            blocks.append(blocks_within(model, draft, config, pools, fraction * (room_bytes - taken_bytes)))
        return min(blocks)

    if config.kv_blocks and config.kv_blocks > (most := within(1.0)):
        raise DoesNotFitError(f"--kv-blocks is {config.kv_blocks}, but this worker's share of a GPU holds {most}")
    return within(pool_fraction)


def _gpu_pool_bytes(cache: Cache, config: EngineConfig) -> int:
    degree = config.tensor_parallel_size if cache.policy.is_divided_by_ranks else 1
    return cache.num_blocks * rank_block_bytes(cache, config, degree)
