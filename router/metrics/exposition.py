"""The body of /metrics. Where vLLM has a name for a figure, Baton's is the same after the prefix."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.outputs import FinishLabel
from baton.router.metrics.tracing import FAILURES, Histogram, Metrics, Tally

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LABELS = ["model_name", "role", "worker"]
_STATES = "serving", "paused", "asleep", "draining"

# Each metric has its help text, and the names of the worker's stats that it is the sum of.
# A metric whose name ends in _total is a counter, and any other is a gauge.
_WORKER_STATS = {
    "num_requests_running": ("Requests in the worker's batch.", "running"),
    "num_requests_waiting": ("Requests that wait for the worker's blocks or batch.", "waiting"),
    "kv_blocks": ("Blocks in all pools.", "blocks"),
    "kv_window_blocks": ("Of those, the ones for windows, if there are other pools.", "window_blocks"),
    "kv_window_blocks_in_use": ("Blocks for windows that requests hold.", "window_blocks_in_use"),
    "kv_state_blocks": ("Of those, the ones for recurrent state.", "state_blocks"),
    "kv_state_blocks_in_use": ("Blocks of state that requests hold.", "state_blocks_in_use"),
    "kv_blocks_in_use": ("Blocks that requests hold.", "blocks_in_use"),
    "kv_blocks_cached": ("Blocks that the prefix cache can serve.", "blocks_cached"),
    "kv_cache_usage_perc": ("The share of the pool that requests hold, from 0 to 1.", "usage"),
    "num_preemptions_total": ("Requests that lost their blocks to an older one.", "preemptions"),
    "prefix_cache_queries_total": ("Prompt tokens reused or computed.", "prompt_tokens_cached prompt_tokens_computed"),
    "prefix_cache_hits_total": ("Prompt tokens reused from the cache.", "prompt_tokens_cached"),
    "prompt_tokens_computed_total": ("Prompt tokens that the worker computed.", "prompt_tokens_computed"),
    "kv_transfer_bytes_total": ("Bytes of KV that the worker received.", "kv_bytes_received"),
    "kv_transfer_early_bytes_total": ("Of those, the ones that came while the prompt was read.", "kv_bytes_early"),
    "kv_offload_loaded_blocks_total": ("Blocks that came back from host memory.", "host_blocks_loaded"),
    "kv_disk_loaded_blocks_total": ("Blocks that came back from disk.", "disk_blocks_loaded"),
    "kv_disk_written_blocks_total": ("Blocks that the worker wrote to disk.", "disk_blocks_written"),
    "kv_transfer_failures_total": ("Transfers that failed, so that the prompt was computed again.", "failed_transfers"),
    "image_tiles_encoded_total": ("Tiles of images that the worker encoded.", "tiles_encoded"),
    "image_tiles_cached_total": ("Tiles whose embeddings were cached, or shared with another request.", "tiles_cached"),
    "image_pixel_bytes_total": ("Bytes of pixels that the worker received.", "pixel_bytes_received"),
    "encoder_cache_bytes": ("Bytes of embeddings that the worker has cached.", "encoder_cache_bytes"),
    "spec_decode_num_draft_tokens_total": ("Drafted tokens that were checked.", "drafts_proposed"),
    "spec_decode_num_accepted_tokens_total": ("Drafted tokens that were kept.", "drafts_accepted"),
    "engine_steps_total": ("Steps of the model.", "steps"),
    "worker_restarts_total": ("Times that the worker was started again.", "restarts"),
    "worker_up": ("1 while the worker takes requests.", "up"),
}

# Each metric has its help text, some roles, and where a tally keeps it. A worker of one of those roles has the series
# from the start, at zero, so that a rate includes the first request.
_ANY = ("router", "context", "generation")
_ROUTER = ("router",)
_CONTEXT = ("context",)
_GENERATION = ("generation",)
_HISTOGRAMS: dict[str, tuple[str, tuple[str, ...], Callable[[Tally], Histogram]]] = {
    "time_to_first_token_seconds": ("Until the first token was sent.", _GENERATION, lambda t: t.first_token),
    "inter_token_latency_seconds": ("Between two sends of a choice's tokens.", _GENERATION, lambda t: t.between_tokens),
    "e2e_request_latency_seconds": ("Until a reply was complete.", _GENERATION, lambda t: t.whole_request),
    "request_queue_time_seconds": ("In the router's queue.", _ROUTER, lambda t: t.stages["queue"]),
    "request_prefill_time_seconds": ("Waiting for a prompt to be read.", _CONTEXT, lambda t: t.stages["prefill"]),
    "request_transfer_time_seconds": ("From a handoff until its KV came.", _GENERATION, lambda t: t.stages["transfer"]),
    "request_decode_time_seconds": ("Decoding on one worker.", _GENERATION, lambda t: t.stages["decode"]),
    "request_prompt_tokens": ("The prompt's length, of a complete reply.", _GENERATION, lambda t: t.prompt_lengths),
    "request_generation_tokens": ("A complete reply's length.", _GENERATION, lambda t: t.reply_lengths),
}
_COUNTERS: dict[str, tuple[str, tuple[str, ...], Callable[[Tally], int]]] = {
    "prompt_tokens_total": ("Prompt tokens of requests that got a token.", _GENERATION, lambda t: t.num_prompt_tokens),
    "generation_tokens_total": ("Tokens sent to clients.", _GENERATION, lambda t: t.num_reply_tokens),
    "request_recoveries_total": ("Requests that went on after this worker failed.", _ANY, lambda t: t.num_recoveries),
}


def render(metrics: Metrics, info: dict[str, Any]) -> bytes:
    """Return the body of /metrics. `info` is the body of /cluster_info, which has the workers' own figures."""
    model_name = metrics.model_name
    metrics.roles |= {worker["id"]: worker["role"] for worker in info["workers"]}
    tallies = [
        ([model_name, metrics.roles.get(worker, ""), worker], metrics.tallies[worker])
        for worker in sorted(metrics.roles.keys() | metrics.tallies.keys())
    ]
    refusals = _family("request_refusals_total", "Calls that were refused before the queue.", ["model_name", "status"])
    for status, count in metrics.refusals.items():
        refusals.add_metric([model_name, str(status)], count)
    families = (
        refusals,
        *_router_metrics(model_name, info),
        *_worker_metrics(model_name, info),
        *_request_metrics(tallies),
    )
    return generate_latest(_Snapshot(families))


class _Snapshot(Collector):
    def __init__(self, families: tuple[Metric, ...]) -> None:
        self._families = families

    def collect(self) -> tuple[Metric, ...]:
        return self._families


def _family(name: str, text: str, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"baton:{name}", text, labels=labels)


def _router_metrics(model_name: str, info: dict[str, Any]) -> Iterator[Metric]:
    queued = _family("num_requests_queued", "Requests in the router's queue.", ["model_name"])
    queued.add_metric([model_name], info.get("queued") or 0)
    states = _family("cluster_state", "1 for the state that the router is in.", ["model_name", "state"])
    for state in _STATES:
        states.add_metric([model_name, state], state == info.get("state"))
    weights = _family("weights_info", "Always 1; the label names the weights in use.", ["model_name", "version"])
    weights.add_metric([model_name, info.get("weights_version") or ""], 1)
    yield from (queued, states, weights)


def _worker_metrics(model_name: str, info: dict[str, Any]) -> Iterator[Metric]:
    """A stat that a worker did not report has no sample, which is not the same as zero."""
    workers = [worker | {"up": worker.get("state") == "ready", "usage": _usage(worker)} for worker in info["workers"]]
    for name, (text, stats) in _WORKER_STATS.items():
        family = _family(name, text, _LABELS)
        for worker in workers:
            parts: list[Any] = [worker.get(stat) for stat in stats.split()]
            if None not in parts:
                family.add_metric([model_name, worker["role"], worker["id"]], sum(parts))
        yield family


def _usage(worker: dict[str, Any]) -> float | None:
    """Return the share of the worker's fullest pool that is in use, or None if the worker reported no pool."""
    pools = [name for name in worker if name.endswith("blocks") and worker[name]]
    shares = [worker[f"{name}_in_use"] / worker[name] for name in pools if worker.get(f"{name}_in_use") is not None]
    return max(shares, default=None)


def _request_metrics(tallies: list[tuple[list[str], Tally]]) -> Iterator[Metric]:
    """Each tally comes with the values of its `_LABELS`, of which the second is the role."""
    for name, (text, roles, histogram_of) in _HISTOGRAMS.items():
        histograms = HistogramMetricFamily(f"baton:{name}", text, labels=_LABELS)
        for labels, tally in tallies:
            histogram = histogram_of(tally)
            if labels[1] in roles or any(histogram.counts):
                bounds = *(str(float(bound)) for bound in histogram.bounds), "+Inf"
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                histograms.add_metric(labels, buckets, histogram.sum)
        yield histograms
    for name, (text, roles, count_of) in _COUNTERS.items():
        counters = _family(name, text, _LABELS)
        for labels, tally in tallies:
            if labels[1] in roles or count_of(tally):
                counters.add_metric(labels, count_of(tally))
        yield counters
    successes = _family("request_success_total", "Choices of complete replies.", [*_LABELS, "finished_reason"])
    failures = _family("request_failure_total", "Requests that got no complete reply.", [*_LABELS, "reason"])
    for labels, tally in tallies:
        if labels[1] in _GENERATION or tally.finishes:
            for reason in get_args(FinishLabel):
                successes.add_metric([*labels, reason], tally.finishes[reason])
        for reason in FAILURES:
            failures.add_metric([*labels, reason], tally.failures[reason])
    yield from (successes, failures)
