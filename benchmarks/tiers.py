"""What a folder of KV saves and costs. Arguments: `restart`, `writing`, or `trace FILE` with a trace of Mooncake's."""

import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from baton.bench.workloads import Workload, preset, read_trace, synthetic
from baton.requests.builder import extend_hashes
from benchmarks.common import bench, new_prompts, without_drafts
from tests.support.clusters import wait_for
from tests.support.models import save_tiny_model

BLOCK = 16
# Two of SmolLM2-135M's layers: KV and computing are in the same proportion, and a long trace takes minutes.
TWO_LAYERS = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": 8192,
}
BLOCK_BYTES = 2 * 3 * 2 * 64 * BLOCK * 2


def restart(folder: str) -> None:
    workload = Workload(synthetic(new_prompts(), 1, 4000, 1))
    times_ms = []
    for _ in range(2):
        with without_drafts("--kv-cache-dir", folder) as cluster:
            cluster.complete("Hello", max_tokens=2)
            times_ms.append(bench(cluster, workload)["first_token_ms"]["max"])
            wait_for(lambda: not cluster.total("tier_backlog"))
    cold, warm = times_ms
    print(f"first token of 4,000: {cold:.0f} ms cold, {warm:.0f} ms after a restart, {cold / warm:.0f} times sooner")


def writing(folder: str) -> None:
    """Half of `batch`, which is one full batch."""
    ratios = []
    with without_drafts("--kv-cache-dir", folder) as tiered, without_drafts() as plain:
        for turn in range(10):
            speeds = {}
            for cluster in (tiered, plain)[:: -1 if turn % 2 else 1]:
                workload = preset("batch", new_prompts())
                speeds[cluster] = bench(cluster, replace(workload, items=workload.items[:16]))["output_tok_s"]
            ratios.append(speeds[tiered] / speeds[plain])
        print(f"{tiered.total('disk_blocks_written')} blocks written")
    print(f"batch with a folder: {statistics.median(ratios):.1%} ({min(ratios):.1%} to {max(ratios):.1%})")


def trace(folder: str, path: str) -> None:
    items = [replace(each, start_s=0) for each in read_trace(Path(path), new_prompts(300), 1, 1 / 32, None)]
    seen: set[bytes] = set()
    num_perfect = 0
    for item in items:
        hashes = extend_hashes([], item.prompt_ids, BLOCK, None)
        num_perfect += BLOCK * len(seen.intersection(hashes[: (len(item.prompt_ids) - 1) // BLOCK]))
        seen.update(hashes)
    print(f"{len(seen)} distinct blocks; a perfect cache finds {num_perfect} tokens")
    model = save_tiny_model(Path(folder, "model"), **TWO_LAYERS)
    tiers = "--kv-cache-dir", Path(folder, "kv"), "--kv-cache-dir-size", len(seen) / 2 * BLOCK_BYTES / 2**30
    for name, flags in (("without tiers", ()), ("with a folder", tiers)):
        with without_drafts(model, "--kv-blocks", len(seen) // 20 // 2, *flags) as cluster:
            bench(cluster, Workload(items, concurrency=2))
            num_cached = cluster.total("prompt_tokens_cached")
        print(f"{name}: {num_cached} tokens, {num_cached / num_perfect:.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=Path.home()) as scratch:  # /tmp may be memory
        {"restart": restart, "writing": writing, "trace": trace}[sys.argv[1]](scratch, *sys.argv[2:])
