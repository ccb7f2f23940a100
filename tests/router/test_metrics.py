import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.errors import DeadlineError, InvalidRequestError, OverloadedError, UnavailableError
from baton.outputs import ChoiceDelta, Finish, FinishReason, Span, Usage
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.router.metrics import Metrics, exposition

REQUEST = Request("id", [5] * 30, SamplingParams())
WORKERS = [
    {"id": "c", "role": "context", "state": "ready", "prompt_tokens_cached": 16, "prompt_tokens_computed": 14},
    {"id": "g", "role": "generation", "state": "ready", "blocks": 200, "blocks_in_use": 50},
    {"id": "h", "role": "generation", "state": "unreachable", "running": None, "blocks_in_use": None},
]


class Measured:
    def __init__(self, model_name="tiny"):
        self.now = 100.0
        self.metrics = Metrics(model_name, lambda: self.now)

    def read(self, name, workers=WORKERS, **labels):
        info = {"state": "paused", "weights_version": "7", "queued": 3, "workers": workers}
        text = exposition.render(self.metrics, info)
        return [
            sample.value
            for family in text_string_to_metric_families(text.decode())
            for sample in family.samples
            if sample.name == f"baton:{name}" and labels.items() <= sample.labels.items()
        ]


def test_a_recovered_request_is_timed_on_each_worker_that_served_it():
    cluster = Measured()
    trace = cluster.metrics.trace(REQUEST)
    trace.begin("queue")
    for after_s, action in [
        (0.5, lambda: trace.begin("prefill", "c")),
        (2, lambda: trace.begin("transfer", "h")),
        (0.25, lambda: trace.emitted([ChoiceDelta(0, 0, [1])])),
        (0.25, lambda: trace.begin("decode", "h")),
        (0.5, lambda: trace.emitted([ChoiceDelta(0, 1, [1, 2])])),
        (1, lambda: trace.recovered("h")),
        (0, lambda: trace.begin("decode", "g")),
        (3, lambda: trace.emitted([ChoiceDelta(0, 3, [1], finish=Finish(FinishReason.LENGTH)), Usage(30, 4, 0, 0)])),
    ]:
        cluster.now += after_s
        action()
    assert trace.spans() == (
        Span("queue", "", 0, 0.5),
        Span("prefill", "c", 0.5, 2.5),
        Span("transfer", "h", 2.5, 3),
        Span("decode", "h", 3, 4.5),
        Span("decode", "g", 4.5, 7.5),
    )
    trace.close(None)
    expected = {  # of workers g and h, unless one role alone has the series
        "request_queue_time_seconds_sum": [0.5],
        "request_prefill_time_seconds_sum": [2],
        "request_transfer_time_seconds_sum": [0, 0.5],
        "request_decode_time_seconds_sum": [3, 1.5],
        "time_to_first_token_seconds_sum": [0, 2.75],
        "inter_token_latency_seconds_sum": [4, 0.75],
        "e2e_request_latency_seconds_sum": [7.5, 0],
        "request_generation_tokens_sum": [4, 0],
        "generation_tokens_total": [1, 3],
        "prompt_tokens_total": [0, 30],
    }
    assert {name: cluster.read(name) for name in expected} == expected
    assert cluster.read("request_recoveries_total", role="generation") == [0, 1]
    assert cluster.read("request_success_total", finished_reason="length") == [1, 0]
    buckets = [cluster.read("request_prefill_time_seconds_bucket", le=le) for le in ("1.5", "2.0", "+Inf")]
    assert buckets == [[0], [1], [1]]
    assert cluster.read("generation_tokens_total", WORKERS[:2], worker="h", role="generation") == [3]


def test_gaps_are_between_the_tokens_of_one_choice():
    cluster = Measured()
    trace = cluster.metrics.trace(REQUEST)
    trace.begin("decode", "g")
    for choice in 0, 1, 0, 1:
        cluster.now += 1
        trace.emitted([])
        trace.emitted([ChoiceDelta(choice, 0, [1]), ChoiceDelta(choice, 1, [1])])
    assert cluster.read("time_to_first_token_seconds_count", worker="g") == [1]
    assert cluster.read("inter_token_latency_seconds_count", worker="g") == [2]
    assert cluster.read("inter_token_latency_seconds_sum", worker="g") == [4]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OverloadedError("full"), "refused"),
        (asyncio.CancelledError(), "cancelled"),
        (DeadlineError(), "deadline"),
        (InvalidRequestError(), "invalid"),
        (UnavailableError(), "error"),
    ],
)
def test_a_failure_is_counted_by_its_cause_and_is_no_success(error, reason):
    cluster = Measured()
    cluster.metrics.trace(REQUEST).close(error)
    assert cluster.read("request_failure_total", role="router", reason=reason) == [1]
    assert sum(cluster.read("request_failure_total")) == 1
    assert not any(cluster.read("e2e_request_latency_seconds_count"))


def test_a_figure_that_a_worker_did_not_report_has_no_sample():
    cluster = Measured(name := 'é "quoted"\n\\')
    assert cluster.read("kv_cache_usage_perc", model_name=name) == [0.25]
    assert cluster.read("num_requests_running") == []
    assert cluster.read("worker_up") == [1, 1, 0]
    assert cluster.read("prefix_cache_hits_total") + cluster.read("prefix_cache_queries_total") == [16, 30]
    assert cluster.read("num_requests_queued") + cluster.read("cluster_state", state="paused") == [3, 1]
