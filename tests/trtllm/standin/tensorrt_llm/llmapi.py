from tensorrt_llm.executor.result import RequestError
from tensorrt_llm.llm import LLM
from tensorrt_llm.params import (
    CacheTransceiverConfig,
    DisaggregatedParams,
    GuidedDecodingParams,
    KvCacheConfig,
    SamplingParams,
)

__all__ = [
    "LLM",
    "CacheTransceiverConfig",
    "DisaggregatedParams",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "RequestError",
    "SamplingParams",
]
