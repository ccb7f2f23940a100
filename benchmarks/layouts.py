"""What ranks and stages cost on two cores, against one rank with two threads. The argument is a model."""

import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from baton.bench.workloads import Workload, synthetic
from baton.config import EngineConfig
from baton.engine.cpu.runner import CpuRunner
from baton.models.caches import caches_of
from baton.models.description import ModelDescription
from baton.models.hub import describe
from baton.models.stages import Stage
from baton.models.tensors.weights import Weights
from baton.worker.cores import Cores
from benchmarks.common import bench, new_prompts, without_drafts

ROUNDS = 3
LAYOUTS = {
    "one rank": ("--threads", 2),
    "two ranks": ("--threads", 1, "--tensor-parallel-size", 2),
    "two stages": ("--threads", 1, "--pipeline-parallel-size", 2),
}


def solo(cluster: Any) -> float:
    return 1000 / bench(cluster, Workload(synthetic(new_prompts(), 1, 64, 64)))["per_token_ms"]["p50"]


def prefill(num_tokens: int, cluster: Any) -> float:
    return bench(cluster, Workload(synthetic(new_prompts(), 1, num_tokens, 1)))["input_tok_s"]


def batch(cluster: Any) -> float:
    """The standard workload would take a large model several minutes, so this one has fewer and shorter requests."""
    return bench(cluster, Workload(synthetic(new_prompts(), 16, 64, 64)))["output_tok_s"]


MEASURES: dict[str, tuple[Callable[[Any], float], list[str]]] = {
    "solo": (solo, ["two ranks", "two stages"]),
    "prefill of 1,024": (partial(prefill, 1024), ["two ranks"]),
    "prefill of 2,048": (partial(prefill, 2048), ["two stages"]),
    "batch": (batch, ["two stages"]),
}


def packed_bytes(model: ModelDescription, degree: int, num_stages: int) -> list[int]:
    """Return the size of each rank's packed weights."""
    config = EngineConfig(device="cpu", kv_blocks=1, max_model_len=16, cache_weights=False, compute_dtype="float32")
    sizes = []
    for stage in Stage.all(num_stages):
        caches = stage.caches(model.architecture, caches_of(model.architecture, config))
        with closing(CpuRunner(Weights(model, stage=stage), config, Cores(1), caches, degree)) as runner:
            sizes += [
                sum(array.nbytes for record in each.records for array in record.arrays) for each in runner._models
            ]
    return sizes


def main(name: str) -> None:
    with ExitStack() as stack:
        common = name, "--context", 0, "--kv-blocks", 320
        clusters = {layout: stack.enter_context(without_drafts(*common, *flags)) for layout, flags in LAYOUTS.items()}
        for cluster in clusters.values():
            prefill(32, cluster)
        for workload, (measure, others) in MEASURES.items():
            rounds = [{layout: measure(clusters[layout]) for layout in ["one rank", *others]} for _ in range(ROUNDS)]
            print(f"{workload}: one rank {statistics.median(each['one rank'] for each in rounds):.1f} tok/s")
            for layout in others:
                ratios = sorted(each[layout] / each["one rank"] for each in rounds)
                print(f"  {layout}: {statistics.median(ratios):.0%} ({ratios[0]:.0%} to {ratios[-1]:.0%})", flush=True)
    model = describe(name)
    (whole,) = packed_bytes(model, 1, 1)
    for degree, num_stages in [(2, 1), (4, 1), (1, 2), (1, 4)]:
        sizes = packed_bytes(model, degree, num_stages)
        share = max(sizes) * len(sizes) / whole
        print(
            f"degree {degree}, {num_stages} stages: the largest rank has {max(sizes) / 1e9:.2f} GB, {share:.2f} shares"
        )


if __name__ == "__main__":
    main(sys.argv[1])
