from dataclasses import astuple, dataclass

import torch


def require(holds, message):
    if not holds:
        raise ValueError(message)


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int = 32
    bad: list | None = None
    bad_token_ids: list | None = None
    stop: list | None = None
    stop_token_ids: list | None = None
    include_stop_str_in_output: bool = False
    embedding_bias: torch.Tensor | None = None
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None
    min_p: float | None = None
    logprobs: int | None = None
    logprobs_mode: str = "raw"
    logprobs_simple_format: bool = False
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False
    return_perf_metrics: bool = False
    guided_decoding: GuidedDecodingParams | None = None
    ignore_eos: bool = False
    detokenize: bool = True
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool = True

    def __post_init__(self):
        self.best_of = self.best_of or self.n
        require((self.top_k or 0) >= 0, f"require top_k >= 0, got top_k={self.top_k}")
        require(0 <= (self.top_p or 0) <= 1 and 0 <= (self.min_p or 0) <= 1, "top_p and min_p are from 0 to 1")
        require((self.temperature or 0) >= 0, "require temperature >= 0")
        require(self.best_of >= self.n, "best_of cannot be less than n")
        require(self.best_of == 1 or not self.greedy, "greedy decoding does not allow multiple returns")
        require(0 <= (self.seed or 0) < 2**64, "a seed has 64 bits and no sign")
        require(isinstance(self.early_stopping, int | None), "early_stopping is an integer")
        require(self.embedding_bias is None or self.embedding_bias.dtype == torch.float32, "a bias is float32")
        if self.guided_decoding:
            require(sum(map(bool, astuple(self.guided_decoding))) <= 1, "only one guide can be used for a request")
        if self.logprobs_simple_format:
            require(self.logprobs == 0, "logprobs_simple_format=True requires logprobs == 0")
            require(not self.use_beam_search, "logprobs_simple_format is not supported with beam search")

    @property
    def greedy(self):
        unset = self.temperature is None and self.top_p is None and self.top_k is None
        return not self.use_beam_search and (unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0)


@dataclass(slots=True, kw_only=True)
class DisaggregatedParams:
    request_type: str | None = None
    first_gen_tokens: list | None = None
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None
    draft_tokens: list | None = None
    first_gen_log_probs: list | None = None
    first_gen_logits: list | None = None
    disagg_request_id: int | None = None
    ctx_dp_rank: int | None = None
    ctx_info_endpoint: str | None = None

    def __post_init__(self):
        known = (None, "context_only", "generation_only", "context_and_generation")
        require(self.request_type in known, f"Unknown request type: {self.request_type}")


@dataclass(slots=True, kw_only=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float = 0.9
    tokens_per_block: int = 32
    dtype: str = "auto"

    def __post_init__(self):
        require(self.tokens_per_block.bit_count() == 1, "tokens_per_block must be a power of 2")


@dataclass(slots=True, kw_only=True)
class CacheTransceiverConfig:
    backend: str | None = None
    max_tokens_in_buffer: int | None = None
    kv_transfer_timeout_ms: int | None = None

    def __post_init__(self):
        require(self.backend in (None, "DEFAULT", "UCX", "NIXL", "MOONCAKE", "MPI"), f"no backend {self.backend}")
        require(self.kv_transfer_timeout_ms is None or self.kv_transfer_timeout_ms > 0, "a timeout is positive")


@dataclass(slots=True, kw_only=True)
class LlmArgs:
    backend: str = "pytorch"
    dtype: str = "auto"
    load_format: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    max_batch_size: int = 2048
    max_num_tokens: int = 8192
    max_seq_len: int | None = None
    max_beam_width: int = 1
    enable_chunked_prefill: bool = False
    disable_overlap_scheduler: bool = False
    guided_decoding_backend: str | None = None
    cuda_graph_config: dict | None = None
    kv_cache_config: KvCacheConfig | None = None
    cache_transceiver_config: CacheTransceiverConfig | None = None
