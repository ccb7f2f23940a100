"""What one worker's engine is built from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from baton.config.options import OptionError, check_options, option

BLOCK_MULTIPLE = 16  # attention reads keys 16 positions at a time
_FRACTIONS = ("kv_memory_fraction", "free_gpu_memory_fraction")

BackendName = Literal["native", "tensorrt_llm"]
Device = Literal["auto", "cpu", "cuda"]
KvDtype = Literal["float16", "bfloat16", "float32", "fp8"]
ComputeDtype = Literal["auto", "float32", "bfloat16", "float16", "int8", "fp8"]
Quantization = Literal["none", "int8"]
LoadFormat = Literal["safetensors", "dummy"]
Speculation = Literal["auto", "none", "ngram", "suffix", "draft", "eagle3", "mtp"]
Acceptance = Literal["exact", "rejection"]
KvTransport = Literal["auto", "grpc", "nixl"]


@dataclass(frozen=True)
class EngineConfig:
    backend: BackendName = option("native", "Model", "What computes the tokens.")
    backend_args: dict[str, Any] | None = option(None, "Model", "More arguments for TensorRT-LLM.", flag=False)
    device: Device = option("auto", "Devices", "auto takes GPUs where there are any.")
    tensor_parallel_size: int = option(1, "Devices", "Ranks that divide each layer, each with a GPU.", minimum=1)
    free_gpu_memory_fraction: float = option(0.9, "Devices", "The KV pools' share of what the weights leave free.")
    gpu_memory_utilization: float | None = option(
        None, "Devices", "In place of that: the share of a GPU for weights, buffers and KV pools together."
    )
    load_format: LoadFormat = option("safetensors", "Model", "dummy makes random weights.")
    quantization: Quantization = option("none", "Model", "Round weights at load time.")
    compute_dtype: ComputeDtype = option("auto", "Model", "Of matmul inputs; auto follows the checkpoint.")
    squeeze_weights: bool = option(True, "Model", "Keep bfloat16 weights in 12 bits, without loss.")
    kv_dtype: KvDtype = option("float16", "KV cache", "How keys and values are stored.")
    block_size: int = option(16, "KV cache", "Tokens in a block; a multiple of 16.")
    kv_blocks: int | None = option(None, "KV cache", "Blocks in each worker's pool.", minimum=1)
    kv_memory_fraction: float = option(0.25, "KV cache", "Without --kv-blocks, all pools' share of free memory.")
    max_model_len: int | None = option(None, "Model", "Prompt plus reply; by default what fits.", minimum=2)
    max_num_tokens: int | None = option(
        None, "Steps", "Prompt tokens in a step; 192 on a CPU, 4096 on a GPU.", minimum=1
    )
    max_batch_size: int = option(1024, "Steps", "Sequences admitted at once.", minimum=1)
    enable_prefix_caching: bool = option(True, "KV cache", "Reuse computed blocks.")
    kv_transport: KvTransport = option("auto", "KV cache", "auto shares memory on one host; nixl can use RDMA.")
    threads: int | None = option(None, "Steps", "For each rank; by default busy workers share all cores.", minimum=1)
    speculation: Speculation = option("auto", "Speculation", "Where drafts come from; auto is suffix.")
    draft_model: str | None = option(None, "Speculation", "A smaller model with the same tokens, or an EAGLE-3 head.")
    max_draft_len: int = option(31, "Speculation", "The most drafts of one sequence in a step.", minimum=1)
    draft_acceptance: Acceptance = option("exact", "Speculation", "rejection keeps the distribution, but not the bits.")
    state_blocks: int | None = option(None, "KV cache", "Recurrent states and snapshots in each worker.", minimum=2)
    cache_weights: bool = option(True, "Model", "On a CPU, workers map one copy of the packed weights from disk.")
    async_scheduling: bool | None = option(
        None, "Steps", "Launch a step before the last one's tokens are read; by default on a GPU."
    )
    kv_offloading_size: float | None = option(None, "KV cache", "GiB of host memory behind each pool.", minimum=0)
    kv_cache_dir: Path | None = option(None, "KV cache", "Keep blocks in this folder too, which workers can share.")
    kv_cache_dir_size: float = option(16.0, "KV cache", "The most GiB in --kv-cache-dir.", minimum=0)
    max_draft_branches: int = option(4, "Speculation", "Of a tree of drafts; 1 makes it a chain.", minimum=1)
    adaptive_drafts: bool = option(True, "Speculation", "Check only the drafts that are likely to save time.")
    enable_lora: bool = option(False, "Adapters", "Let LoRA adapters be loaded; --lora-modules implies it.")
    max_loras: int = option(8, "Adapters", "Adapters that are loaded at once.", minimum=1)
    max_lora_rank: int = option(16, "Adapters", "The highest rank of any adapter.", minimum=1)
    enable_return_routed_experts: bool = option(False, "Model", "Keep the experts that each token took.")
    pipeline_parallel_size: int = option(1, "Devices", "Stages that divide the layers, each with its ranks.", minimum=1)
    language_model_only: bool = option(False, "Model", "Skip the vision tower, and take no images.")
    encoder_cache_gb: float = option(0.5, "KV cache", "GiB of images' embeddings in each worker.", minimum=0)

    def __post_init__(self) -> None:
        check_options(self)
        if self.block_size < 1 or self.block_size % BLOCK_MULTIPLE:
            raise OptionError("block_size", f"must be a positive multiple of {BLOCK_MULTIPLE}, not {self.block_size}")
        for name in _FRACTIONS:
            if not 0 < getattr(self, name) <= 1:
                raise OptionError(name, f"must be above 0 and at most 1, not {getattr(self, name)}")
            if self.kv_blocks and getattr(self, name) != getattr(EngineConfig, name):
                raise OptionError(name, "has no effect with --kv-blocks")
        if (share := self.gpu_memory_utilization) is not None:
            if not 0 < share <= 1:
                raise OptionError("gpu_memory_utilization", f"must be above 0 and at most 1, not {share}")
            if self.sets("free_gpu_memory_fraction"):
                raise OptionError("gpu_memory_utilization", "conflicts with --free-gpu-memory-fraction: set only one")
        if self.quantization != "none" and self.compute_dtype not in ("auto", "int8", "float32"):
            raise OptionError("compute_dtype", f"must be int8 or float32 with --quantization {self.quantization}")
        if (self.speculation in ("draft", "eagle3")) != (self.draft_model is not None):
            raise OptionError("draft_model", "and --speculation draft or eagle3 go together")
        for name in ("max_draft_len", "draft_acceptance", "max_draft_branches", "adaptive_drafts"):
            if self.speculation == "none" and self.sets(name):
                raise OptionError(name, "has no effect with --speculation none")
        for name in ("kv_offloading_size", "kv_cache_dir"):
            if getattr(self, name) and not self.enable_prefix_caching:
                raise OptionError(name, "has no effect without prefix caching")
        if self.encoder_cache_gb and self.sets("encoder_cache_gb") and not self.enable_prefix_caching:
            raise OptionError("encoder_cache_gb", "has no effect without prefix caching")
        if self.kv_cache_dir:  # workers start in another folder
            object.__setattr__(self, "kv_cache_dir", Path(self.kv_cache_dir).expanduser().absolute())
        elif self.kv_cache_dir_size != EngineConfig.kv_cache_dir_size:
            raise OptionError("kv_cache_dir_size", "needs --kv-cache-dir")
        if self.enable_lora and self.quantization != "none":
            raise OptionError("enable_lora", f"is not implemented with --quantization {self.quantization}")
        if self.pipeline_parallel_size > 1 and self.kv_transport == "nixl":
            raise OptionError("kv_transport", "nixl is not implemented with --pipeline-parallel-size")
        if self.backend_args and self.backend == "native":
            raise OptionError("backend_args", "needs --backend tensorrt_llm")

    @property
    def num_ranks(self) -> int:
        """The ranks of one worker, over all its stages."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def token_budget(self) -> int:
        """Prompt tokens in one step."""
        return self.max_num_tokens or (4096 if self.device == "cuda" else 192)

    @property
    def encoder_cache_bytes(self) -> int:
        return int(self.encoder_cache_gb * 2**30) if self.enable_prefix_caching else 0

    @property
    def overlaps(self) -> bool:
        """A CPU computes a step in the loop's own thread, so there is nothing for it to overlap with.

        Stages overlap their steps in another way, whatever this option says.
        """
        if self.pipeline_parallel_size > 1:
            return False
        return self.device == "cuda" if self.async_scheduling is None else self.async_scheduling

    @property
    def has_trained_drafter(self) -> bool:
        return self.speculation in ("draft", "eagle3", "mtp")

    def sets(self, name: str) -> bool:
        """Whether an option differs from its default."""
        return bool(getattr(self, name) != getattr(EngineConfig, name))

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def with_blocks(self, kv_blocks: int) -> "EngineConfig":
        """The fractions of memory have then done their work."""
        fractions = {name: getattr(EngineConfig, name) for name in _FRACTIONS}
        return replace(self, kv_blocks=kv_blocks, **fractions)
