from dataclasses import replace

import pytest

from baton.config import EngineConfig
from baton.deploy.cli.banner import inexactness
from baton.deploy.deployment import WorkerSummary
from baton.transport.members import Member


def worker(processor="znver5", **engine):
    return WorkerSummary(Member("id", "generation", 1, "a:1"), EngineConfig(**engine), processor, 8)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (worker(max_num_tokens=7, threads=3, speculation="ngram"), []),
        (worker("neoverse-v2"), ["processor"]),
        (replace(worker(pipeline_parallel_size=2), stage_processors=("neoverse-v2",)), ["processor"]),
        (worker(tensor_parallel_size=2, pipeline_parallel_size=3), []),
        (replace(worker(tensor_parallel_size=3), has_exact_degree=False), ["--tensor-parallel-size 3"]),
        (worker(speculation="ngram", draft_acceptance="rejection"), ["rejection"]),
        (worker(backend="tensorrt_llm"), ["TensorRT-LLM"]),
    ],
)
def test_a_cluster_outside_the_promise_of_exactness_says_why(other, named):
    reasons = inexactness([worker(), other])
    assert all(word in reason for word, reason in zip(named, reasons, strict=True))
