"""A cluster's settings: frozen, and checked when they are made. Each field is a flag of `baton serve`."""

from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

from baton.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_MULTIPLE = 16  # attention reads keys 16 positions at a time

Role = Literal["context", "generation"]
KvDtype = Literal["float16", "bfloat16", "float32"]
ComputeDtype = Literal["float32", "bfloat16"]
Quantization = Literal["none", "int8"]
LoadFormat = Literal["safetensors", "dummy"]
Speculation = Literal["none", "ngram", "draft"]
Acceptance = Literal["exact", "rejection"]
Routing = Literal["round_robin", "load_balancing", "kv_cache_aware"]
KvTransport = Literal["auto", "grpc"]


def _refuse(name: str, problem: str) -> StartupError:
    return StartupError(f"--{name.replace('_', '-')} {problem}")


def _check(config: Any, **minimums: int) -> None:
    for name, kind in get_type_hints(type(config)).items():
        value = getattr(config, name)
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise _refuse(name, f"must be one of {', '.join(get_args(kind))}, not {value!r}")
        if name in minimums and value is not None and value < minimums[name]:
            raise _refuse(name, f"must be at least {minimums[name]}, not {value}")


@dataclass(frozen=True)
class EngineConfig:
    """What one worker's engine is built from."""

    load_format: LoadFormat = "safetensors"
    quantization: Quantization = "none"
    compute_dtype: ComputeDtype = "float32"
    squeeze_weights: bool = True
    kv_dtype: KvDtype = "float16"
    block_size: int = 16
    kv_blocks: int | None = None
    kv_memory_fraction: float = 0.25
    max_model_len: int | None = None
    max_num_tokens: int = 192
    max_batch_size: int = 1024
    enable_prefix_caching: bool = True
    kv_transport: KvTransport = "auto"
    threads: int | None = None
    speculation: Speculation = "none"
    draft_model: str | None = None
    max_draft_len: int = 7
    draft_acceptance: Acceptance = "exact"

    def __post_init__(self) -> None:
        _check(self, kv_blocks=1, max_model_len=2, max_num_tokens=1, max_batch_size=1, threads=1, max_draft_len=1)
        if self.block_size < 1 or self.block_size % BLOCK_MULTIPLE:
            raise _refuse("block_size", f"must be a positive multiple of {BLOCK_MULTIPLE}, not {self.block_size}")
        if not 0 < self.kv_memory_fraction <= 1:
            raise _refuse("kv_memory_fraction", f"must be above 0 and at most 1, not {self.kv_memory_fraction}")
        if self.kv_blocks and self.kv_memory_fraction != EngineConfig.kv_memory_fraction:
            raise _refuse("kv_memory_fraction", "has no effect with --kv-blocks")
        if self.quantization != "none" and self.compute_dtype != "float32":
            raise _refuse("compute_dtype", f"has no effect with --quantization {self.quantization}")
        if (self.speculation == "draft") != (self.draft_model is not None):
            raise _refuse("draft_model", "and --speculation draft go together")
        for name in ("max_draft_len", "draft_acceptance"):
            if self.speculation == "none" and getattr(self, name) != getattr(EngineConfig, name):
                raise _refuse(name, "needs --speculation")

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)


@dataclass(frozen=True)
class RouterConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 8001
    routing: Routing = "kv_cache_aware"
    max_local_prefill_length: int = 64

    def __post_init__(self) -> None:
        _check(self, max_local_prefill_length=0)
        for name in ("port", "grpc_port"):
            if not 0 <= getattr(self, name) < 2**16:
                raise _refuse(name, f"must be from 0 to 65535, not {getattr(self, name)}")
        if self.port == self.grpc_port != 0:
            raise _refuse("port", f"and --grpc-port are both {self.port}")


@dataclass(frozen=True)
class ClusterConfig:
    model: str = DEFAULT_MODEL
    context: int = 1
    generation: int = 1
    engine: EngineConfig = EngineConfig()
    router: RouterConfig = RouterConfig()

    def __post_init__(self) -> None:
        _check(self, context=0, generation=1)


@dataclass(frozen=True)
class Member:
    """A running worker."""

    id: str
    role: Role
    pid: int
    address: str
