"""The installed TensorRT-LLM: the names that Baton uses from it."""

import hashlib
import os
import socket
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from baton.errors import StartupError

RELEASE = "1.3.0rc29"  # the oldest that Baton takes; earlier samplers accept some settings and ignore them


@dataclass(frozen=True)
class Package:
    version: str
    LLM: Any
    SamplingParams: Any
    GuidedDecodingParams: Any
    DisaggregatedParams: Any
    KvCacheConfig: Any
    CacheTransceiverConfig: Any
    Logprob: Any
    RequestError: type[Exception]

    @classmethod
    def load(cls) -> "Package":
        os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")  # or it reports to NVIDIA
        # Open MPI 5 cannot spawn under a long host name. Each node needs a name of its own.
        os.environ.setdefault("PMIX_HOSTNAME", "n-" + hashlib.sha256(socket.gethostname().encode()).hexdigest()[:12])
        try:
            import tensorrt_llm

            if Version(tensorrt_llm.__version__) < Version(RELEASE):
                raise StartupError(
                    f"--backend tensorrt_llm needs TensorRT-LLM {RELEASE} or later, and {tensorrt_llm.__version__} is "
                    "installed: run `pip install '.[trtllm]'` in Baton's folder"
                )
            from tensorrt_llm import llmapi
            from tensorrt_llm.executor.result import Logprob
        except ImportError as error:
            raise StartupError(
                f"--backend tensorrt_llm needs TensorRT-LLM, which cannot be imported ({error}): "
                "run `pip install '.[trtllm]'` in Baton's folder, and see docs/tensorrt-llm.md"
            ) from error
        return cls(
            tensorrt_llm.__version__,
            llmapi.LLM,
            llmapi.SamplingParams,
            llmapi.GuidedDecodingParams,
            llmapi.DisaggregatedParams,
            llmapi.KvCacheConfig,
            llmapi.CacheTransceiverConfig,
            Logprob,
            llmapi.RequestError,
        )
