"""What adapters cost a batch, and how long updates take and pause a stream. Arguments: `adapters`, `updates`."""

import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import peft
import psutil
import torch

from baton import Admin
from baton.bench.workloads import preset
from benchmarks.common import in_turns, new_prompts, seconds, without_drafts
from tests.support.adapters import adapted_model
from tests.support.models import REAL_MODEL, load_reference

_NUM_IDLE_TURNS = 7
_PAUSE_S = 0.5


def adapter(seed: int) -> tuple[dict[str, Any], Any]:
    model = adapted_model(REAL_MODEL, seed, r=16, lora_alpha=1)
    return peft.get_peft_model_state_dict(model), model.peft_config["default"]


def batch_speed(cluster: Any, models: list[str | None]) -> float:
    """One full batch of `batch`, whose requests take the models in turn."""
    items = preset("batch", new_prompts()).items[:16]

    def ask(index: int) -> None:
        cluster.client.generate(
            items[index].prompt_ids, max_tokens=128, ignore_eos=True, model=models[index % len(models)]
        )

    with ThreadPoolExecutor(len(items)) as pool:
        return 128 * len(items) / seconds(lambda: list(pool.map(ask, range(len(items)))))


def adapters() -> None:
    names: list[str | None] = list("abcdefgh")
    with without_drafts() as plain, without_drafts("--enable-lora") as cluster, Admin(cluster.grpc_address) as admin:
        for seed, name in enumerate(names):
            admin.load_lora_adapter(str(name), *adapter(seed))
        measures = (partial(batch_speed, *each) for each in [(plain, [None]), (cluster, [None]), (cluster, names)])
        base, beside, mixed = in_turns(5, *measures)
    print(f"{base:.0f} tok/s; with adapters loaded {beside / base:.0%}; over eight of rank 16 {mixed / base:.0%}")


def longest_gap(cluster: Any, change: Any) -> tuple[float, float]:
    """The time that a change takes beside one stream, and that stream's longest gap."""
    times: list[float] = []
    is_over = threading.Event()

    def read() -> None:
        for _ in cluster.client.stream("Once upon a time", max_tokens=2000, ignore_eos=True):
            is_last = is_over.is_set()
            times.append(time.perf_counter())
            if is_last:
                return

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        while len(times) < 4:
            time.sleep(0.01)
        elapsed_s = seconds(change)
        time.sleep(0.5)
        is_over.set()
        reading.result()
    return elapsed_s, max(later - earlier for earlier, later in pairwise(times))


def processor_seconds(cluster: Any) -> float:
    """Return the processor time that this process and all of the cluster's have used so far."""
    launcher = psutil.Process(cluster.process.pid)
    processes = psutil.Process(), launcher, *launcher.children(recursive=True)
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def updates() -> None:
    weights = load_reference(REAL_MODEL).state_dict()
    narrow = load_reference(REAL_MODEL).to(torch.bfloat16).state_dict()
    layer = {name: each for name, each in weights.items() if ".layers.7." in name}
    tensors, config = adapter(0)

    def new_adapter(admin: Admin) -> None:
        next(iter(tensors.values())).add_(1e-3)
        admin.load_lora_adapter("policy", tensors, config, replace=True)

    def new_weights(sent: dict[str, Any], admin: Admin) -> None:
        sent["model.layers.7.mlp.up_proj.weight"].mul_(1.01)  # so that no update repeats an earlier one
        admin.update_weights(sent, mode="keep", partial=sent is layer)

    changes = {
        "an adapter of rank 16": new_adapter,
        "bfloat16": partial(new_weights, narrow),
        "float32": partial(new_weights, weights),
        "one layer": partial(new_weights, layer),
    }
    for dtype in ("auto", "float32"):
        print(f"--compute-dtype {dtype}")
        with without_drafts("--enable-lora", "--compute-dtype", dtype) as cluster, Admin(cluster.grpc_address) as admin:
            for name, change in changes.items():
                print(f"  {name}: {time_change(cluster, partial(change, admin))}", flush=True)


def time_change(cluster: Any, change: Callable[[], None]) -> str:
    """Time a change on an idle cluster, and then beside a stream. The pauses stand for a trainer's own work."""
    before_s = processor_seconds(cluster)
    idle = []
    for _ in range(_NUM_IDLE_TURNS):
        idle.append(seconds(change))
        time.sleep(_PAUSE_S)
    used_s = (processor_seconds(cluster) - before_s) / len(idle)
    busy_s, gap_s = map(statistics.median, zip(*(longest_gap(cluster, change) for _ in range(3)), strict=True))
    return (
        f"{statistics.median(idle):.3f} s (the first {idle[0]:.2f} s; {used_s:.2f} s of processor time each); "
        f"beside a stream {busy_s:.2f} s, which paused for {gap_s:.2f} s"
    )


if __name__ == "__main__":
    for each in sys.argv[1:] or ["adapters", "updates"]:
        {"adapters": adapters, "updates": updates}[each]()
