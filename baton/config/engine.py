"""What one worker's engine is built from."""

from dataclasses import dataclass
from typing import Any, Literal

from baton.config.options import OptionError, check_options, option

BLOCK_MULTIPLE = 16  # attention reads keys 16 positions at a time

BackendName = Literal["native", "tensorrt_llm"]
Device = Literal["auto", "cpu", "cuda"]
KvDtype = Literal["float16", "bfloat16", "float32"]
ComputeDtype = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["none", "int8"]
LoadFormat = Literal["safetensors", "dummy"]
Speculation = Literal["none", "ngram", "draft"]
Acceptance = Literal["exact", "rejection"]
KvTransport = Literal["auto", "grpc"]


@dataclass(frozen=True)
class EngineConfig:
    backend: BackendName = option("native", "Model", "What computes the tokens.")
    backend_args: dict[str, Any] | None = option(None, "Model", "More arguments for TensorRT-LLM.", flag=False)
    device: Device = option("auto", "Devices", "auto takes GPUs where there are any.")
    tensor_parallel_size: int = option(1, "Devices", "Ranks of one worker, each with a GPU.", minimum=1)
    free_gpu_memory_fraction: float = option(0.9, "Devices", "The KV pools' share of what the weights leave free.")
    load_format: LoadFormat = option("safetensors", "Model", "dummy makes random weights.")
    quantization: Quantization = option("none", "Model", "Round weights at load time.")
    compute_dtype: ComputeDtype = option("auto", "Model", "Of matmul inputs; auto is 32 bits on a CPU, 16 on a GPU.")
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
    kv_transport: KvTransport = option("auto", "KV cache", "auto shares memory on one host.")
    threads: int | None = option(None, "Steps", "For each worker; by default busy workers share all cores.", minimum=1)
    speculation: Speculation = option("none", "Speculation", "Where drafts come from.")
    draft_model: str | None = option(None, "Speculation", "A smaller model with the same tokens.")
    max_draft_len: int = option(7, "Speculation", "Drafts checked in one step.", minimum=1)
    draft_acceptance: Acceptance = option("exact", "Speculation", "rejection keeps the distribution, but not the bits.")

    def __post_init__(self) -> None:
        check_options(self)
        if self.block_size < 1 or self.block_size % BLOCK_MULTIPLE:
            raise OptionError("block_size", f"must be a positive multiple of {BLOCK_MULTIPLE}, not {self.block_size}")
        for name in ("kv_memory_fraction", "free_gpu_memory_fraction"):
            if not 0 < getattr(self, name) <= 1:
                raise OptionError(name, f"must be above 0 and at most 1, not {getattr(self, name)}")
            if self.kv_blocks and getattr(self, name) != getattr(EngineConfig, name):
                raise OptionError(name, "has no effect with --kv-blocks")
        if self.quantization != "none" and self.compute_dtype != "auto":
            raise OptionError("compute_dtype", f"has no effect with --quantization {self.quantization}")
        if (self.speculation == "draft") != (self.draft_model is not None):
            raise OptionError("draft_model", "and --speculation draft go together")
        for name in ("max_draft_len", "draft_acceptance"):
            if self.speculation == "none" and getattr(self, name) != getattr(EngineConfig, name):
                raise OptionError(name, "needs --speculation")
        if self.backend_args and self.backend == "native":
            raise OptionError("backend_args", "needs --backend tensorrt_llm")

    @property
    def token_budget(self) -> int:
        """Prompt tokens in one step."""
        return self.max_num_tokens or (4096 if self.device == "cuda" else 192)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
