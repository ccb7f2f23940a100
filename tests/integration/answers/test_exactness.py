"""One answer, bit for bit, however a request is served. Counters show that each way was really taken."""

from dataclasses import replace
from itertools import cycle

import pytest

from baton import SamplingParams
from baton.ctx_worker import service as context_service
from baton.engine.speculation.budget import Budget
from baton.models.hub import describe
from baton.router import attempt
from baton.transport import tensors
from tests.support.clusters import in_process, served
from tests.support.models import END_ID, FAMILIES, save_tiny_model
from tests.support.quantized import EXPERTS, save_quantized_model
from tests.support.workloads import bits, generate_together, random_requests

LONG = {"max_tokens": 90, "ignore_eos": True, "seed": 0, "logprobs": 0, "return_generation_logits": True}
REQUESTS = [
    ([5, 6], SamplingParams(n=8, repetition_penalty=1.2, **LONG)),  # its own choices overfill a small pool
    *(([7, first], SamplingParams(n=3, use_beam_search=True, **LONG)) for first in range(3)),
    *random_requests(seed=1, count=96),
]


@pytest.fixture(scope="module")
def expected(baseline_cluster):
    """Each request alone, unsplit and uncached, on one thread."""
    return [bits(baseline_cluster.client.generate(*request)) for request in REQUESTS]


def check_answers(cluster, expected):
    for index, output in enumerate(generate_together(cluster.client, REQUESTS)):
        same = bits(output) == expected[index]
        assert same, f"another answer for {REQUESTS[index]}"
    cluster.assert_idle()


def check_split(cluster, expected, offers=()):
    """For each cached prefix that it `offers` to a context worker, a generation worker computes one token."""
    check_answers(cluster, expected)
    assert cluster.total("kv_bytes_received", "generation") > 0
    assert cluster.total("prompt_tokens_computed", "generation") == len(offers), "generation computed prompt tokens"


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_transport": "grpc", "max_num_tokens": 7, "threads": 2},
        {"kv_transport": "grpc", "block_size": 32, "context": 2, "generation": 2, "enable_prefix_caching": False},
        {"max_num_tokens": 512, "threads": 3, "on_context": {"kv_blocks": 12, "threads": 1}},
        {"max_batch_size": 3, "max_num_tokens": 1},
    ],
    ids=str,
)
def test_split(tiny, expected, settings, monkeypatch):
    offers = []  # how many there are depends on when the router hears what each worker has cached
    start_of = attempt._start_of
    monkeypatch.setattr(attempt, "_start_of", lambda *args: offers.append(args) or start_of(*args))
    with in_process(tiny, kv_blocks=2048, **settings) as cluster:
        check_split(cluster, expected, offers)
        assert (cluster.total("kv_bytes_shared") == 0) == (settings.get("kv_transport") == "grpc")


@pytest.mark.acceptance
@pytest.mark.parametrize("transport", ["grpc", "auto"])
def test_split_between_ray_actors(tiny_folder, expected, device, transport):
    flags = "--generation", 2, "--kv-transport", transport, "--max-local-prefill-length", 0, "--kv-blocks", 2048
    with served(tiny_folder, *flags, "--device", device) as cluster:
        check_split(cluster, expected)
        assert (cluster.total("kv_bytes_shared") == 0) == (transport == "grpc")
        assert len({worker["pid"] for worker in cluster.workers()}) == 3
        assert all(worker["tokens_generated"] for worker in cluster.workers("generation"))


def test_unsplit_in_a_batch(tiny, expected):
    with in_process(tiny, context=0, max_num_tokens=24, threads=2) as cluster:
        check_answers(cluster, expected)
        assert cluster.total("tokens_generated") > 3 * cluster.total("steps")


@pytest.mark.parametrize("settings", [{}, {"context": 0}, {"enable_prefix_caching": False}], ids=str)
def test_preempted(tiny, expected, settings):
    with in_process(tiny, kv_blocks=20, max_num_tokens=20, **settings) as cluster:
        check_answers(cluster, expected)
        assert cluster.total("preemptions", "generation") > 0


def test_cached(tiny, expected):
    with in_process(tiny, kv_blocks=2048, router={"max_local_prefill_length": 16}) as cluster:
        check_answers(cluster, expected)
        check_answers(cluster, expected)
        assert all(worker["prompt_tokens_cached"] for worker in cluster.workers())


@pytest.mark.parametrize("name", ["glm-4.5", pytest.param("awq", marks=pytest.mark.acceptance)])
def test_a_mixture_of_experts_split_chunked_cached_speculated_and_preempted(tmp_path, name):
    if name in FAMILIES:
        model = describe(save_tiny_model(tmp_path, **FAMILIES[name]))
    else:
        model = describe(save_quantized_model(tmp_path, name, **EXPERTS)[0])
    with in_process(model, context=0, enable_prefix_caching=False, kv_dtype="fp8") as alone:
        expected = [bits(alone.client.generate(*request)) for request in REQUESTS]
    settings = {"kv_blocks": 20, "max_num_tokens": 20, "threads": 2, "speculation": "suffix", "kv_transport": "grpc"}
    with in_process(model, kv_dtype="fp8", **settings) as cluster:
        check_answers(cluster, expected)
        for counter in ("kv_bytes_received", "prompt_tokens_cached", "drafts_proposed", "preemptions"):
            assert cluster.total(counter) > 0, counter


@pytest.mark.parametrize(
    ("family", "settings", "counter"),
    [
        ("llama3", {"max_num_tokens": 24}, "kv_bytes_received"),
        ("llama3", {"context": 0, "kv_blocks": 20, "max_num_tokens": 20}, "preemptions"),
        ("llama3", {"speculation": "auto", "adaptive_drafts": False}, "drafts_accepted"),
        pytest.param("gpt-oss", {"kv_blocks": 20, "kv_transport": "grpc"}, "preemptions", marks=pytest.mark.acceptance),
        (
            "qwen3.5",
            {"context": 0, "speculation": "suffix", "adaptive_drafts": True, "state_blocks": 15},
            "preemptions",
        ),
    ],
    ids=str,
)
def test_overlapped(tmp_path, family, settings, counter, monkeypatch):
    """A step whose logits are returned is not overlapped, so the first batch asks for none, and compares logprobs."""
    model = describe(save_tiny_model(tmp_path, **FAMILIES[family]))
    # Under one salt, the requests that are sent again draft from their first replies.
    changes = {"return_generation_logits": False, "logits_chunk_size": None, "logprobs": 3, "cache_salt": "one client"}
    plain = [(prompt, replace(params, **changes)) for prompt, params in REQUESTS if not params.use_beam_search]
    requests = plain, REQUESTS[:20] + plain[20:50]
    with in_process(model, context=0, enable_prefix_caching=False, async_scheduling=False) as alone:
        expected = [[bits(alone.client.generate(*each)) for each in batch] for batch in requests]
    if counter == "drafts_accepted":
        # An adaptive budget goes by the clock and may never draft. A fixed one never overlaps. This one does both.
        turns = cycle([True] * 7 + [False] * 6)
        monkeypatch.setattr(Budget, "is_open", property(lambda _: next(turns)))
    with in_process(model, async_scheduling=True, **settings) as cluster:
        for batch, answers in zip(requests, expected, strict=True):
            assert list(map(bits, generate_together(cluster.client, batch))) == answers
        assert cluster.total("steps_overlapped", "generation") > 5 and cluster.total(counter) > 0


@pytest.mark.parametrize(("ending", "num_wasted"), [({"max_tokens": 6}, 0), ({"min_tokens": 5, "max_tokens": 50}, 1)])
def test_with_overlap_an_end_that_was_not_foreseen_wastes_one_row(tiny, ending, num_wasted):
    with in_process(tiny, context=0, async_scheduling=True) as cluster:
        reply = cluster.client.generate([5, 6], logit_bias={END_ID: 100 if num_wasted else -100}, **ending)
        cluster.assert_idle()
        assert reply.usage.completion_tokens == 6 == cluster.total("tokens_generated") + 1
        assert (cluster.total("steps"), cluster.total("steps_overlapped")) == (6 + num_wasted, 4 + num_wasted)


def test_the_check_fails_if_kv_is_altered_before_its_checksum(tiny, expected, monkeypatch):
    monkeypatch.setattr(context_service, "to_frames", lambda block, layout: tensors.to_frames(block * 1.002, layout))
    with in_process(tiny, kv_transport="grpc") as cluster, pytest.raises(AssertionError, match="another answer"):
        check_split(cluster, expected)


def test_kv_altered_after_its_checksum_is_recomputed_and_the_counters_tell(tiny, expected, monkeypatch):
    def damaged(block, layout):
        return [
            (header, data[::-1] if block.flat[0] > 0 else data) for header, data in tensors.to_frames(block, layout)
        ]

    monkeypatch.setattr(context_service, "to_frames", damaged)
    with in_process(tiny, kv_transport="grpc") as cluster:
        with pytest.raises(AssertionError, match="generation computed prompt tokens"):
            check_split(cluster, expected)
        assert cluster.total("failed_transfers") > 0
