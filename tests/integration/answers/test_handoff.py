"""What crosses between the workers, what does not, and who frees it."""

import asyncio
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from baton import BatonError, SamplingParams, UnavailableError
from baton.ctx_worker import service as context_service
from baton.engine.core.scheduler import Scheduler
from baton.engine.kv.cpu import PoolReader, SharedPool
from baton.errors import PeerMismatchError
from baton.models.hub import describe
from baton.outputs import Sample, collect
from baton.requests.builder import Request
from baton.transport import rpc, wire
from baton.v1 import workers_pb2 as pb
from baton.v1.kv_pb2 import FetchKvRequest
from baton.v1.kv_pb2_grpc import KvTransferStub
from baton.worker.fetch import KvPull
from tests.support.clusters import in_process, run, wait_for
from tests.support.models import END_ID, MAX_POSITIONS, OTHER_END_ID, save_tiny_model
from tests.support.streams import channel_to
from tests.support.workloads import bits, random_prompt

PROMPT = random_prompt(random.Random(0), 50)
BLOCK_BYTES = 16 * 2 * 2 * 2 * 32 * 2  # tokens, layers, KV heads, K and V, the padded head, bytes
SETTINGS = SamplingParams(max_tokens=12, seed=3, ignore_eos=True, logprobs=2)


@pytest.fixture(params=["split", "drafting"])
def cluster(request):
    return request.getfixturevalue(request.param)


def worker_request(params=SETTINGS):
    return wire.request_to_wire(Request("id", PROMPT, params))


@pytest.mark.parametrize(
    ("fields", "finish_reason"),
    [
        ({"max_tokens": 1}, "length"),
        ({"max_tokens": 1, "n": 3}, "length"),
        ({"max_tokens": 1, "n": 3, "use_beam_search": True}, "length"),
        ({"logit_bias": {END_ID: 100}}, "stop"),
        ({"logit_bias": {OTHER_END_ID: 100}, "stop_token_ids": [9]}, "stop"),
        ({"logit_bias": {9: 100}, "stop_token_ids": [9], "ignore_eos": True}, "stop"),
        ({"logit_bias": {9: 100}, "stop_token_sequences": [[9]]}, "stop"),
    ],
    ids=str,
)
def test_a_request_that_ends_on_its_first_token_moves_no_kv_and_runs_no_step(cluster, fields, finish_reason):
    with cluster.counting("generation") as grew:
        news = list(cluster.client.stream(PROMPT, seed=0, **fields))
    count = fields.get("n", 1)
    assert [(len(each.token_ids), each.finish_reason) for part in news for each in part.outputs] == [
        (1, finish_reason)
    ] * count
    assert [part.usage.completion_tokens for part in news if part.usage] == [count]
    assert news[-1].usage
    assert (grew["kv_bytes_received"], grew["steps"]) == (0, 0)


def test_two_tokens_take_one_step(cluster):
    with cluster.counting("generation") as grew:
        (output,) = cluster.client.generate([9] * 20, max_tokens=2, logit_bias={9: 100}).outputs
    assert (output.token_ids, output.finish_reason, grew["steps"], grew["drafts_proposed"]) == ([9, 9], "length", 1, 0)


def test_stop_criteria_run_on_every_accepted_draft(drafting):
    with drafting.counting() as grew:
        (output,) = drafting.client.generate([9] * 20, logit_bias={9: 100}, stop_token_sequences=[[9] * 6]).outputs
    assert (output.token_ids, output.finish_reason) == ([9] * 6, "stop")
    assert grew["drafts_proposed"] > grew["drafts_accepted"] >= 3


def test_a_finished_choice_is_never_decoded(split):
    first = [
        each.token_ids[0] for each in split.client.generate(PROMPT, n=2, seed=1, max_tokens=1, temperature=9).outputs
    ]
    with split.counting("generation") as grew:
        reply = split.client.generate(PROMPT, n=2, seed=1, max_tokens=5, temperature=9, stop_token_ids=first[:1])
    assert [len(each.token_ids) for each in reply.outputs] == [1, 5]
    assert grew["tokens_generated"] == 4


@pytest.mark.parametrize("fields", [{"n": 4}, {"n": 4, "use_beam_search": True}], ids=str)
def test_all_choices_share_one_prefill_and_one_transfer(split, fields):
    with split.counting() as grew:
        split.client.generate(PROMPT, SETTINGS, **fields)
    assert (grew["prompt_tokens_computed"], grew["kv_bytes_received"]) == (len(PROMPT), 4 * BLOCK_BYTES)


def test_an_unset_max_tokens_is_the_room_left(split):
    (output,) = split.client.generate([5] * (MAX_POSITIONS - 3), ignore_eos=True).outputs
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_decode_replays_known_tokens_and_goes_on_as_if_it_had_drawn_them(split):
    params = SamplingParams(n=3, seed=2, max_tokens=14, frequency_penalty=1, guided_decoding={"regex": "[a-m]{40}"})
    expected = split.client.generate(PROMPT, params).outputs
    known = [
        Sample(each.index, i) for each, count in zip(expected, [9, 0, 14], strict=True) for i in each.token_ids[:count]
    ]
    with channel_to(split, "generation") as channel:
        handoff = pb.Handoff(first_tokens=map(wire.sample_to_wire, known))
        assert collect("", channel.decode(worker_request(params), handoff=handoff).pieces).outputs == expected


@pytest.mark.parametrize("field", ["model", "weights", "kv_dtype", "block_size"])
def test_a_peer_that_differs_is_never_paired_and_is_refused_by_name(tiny, baseline, tmp_path, caplog, field):
    other = {"kv_dtype": "float32"} if field == "kv_dtype" else {"block_size": 32}
    if field in ("model", "weights"):
        other = {
            "model": describe(save_tiny_model(tmp_path, **{"rms_norm_eps": 0.1} if field == "model" else {"seed": 1}))
        }
    with in_process(tiny, on_context=other) as cluster:
        assert bits(cluster.client.generate(PROMPT, SETTINGS)) == bits(baseline.client.generate(PROMPT, SETTINGS))
        assert (cluster.total("steps", "context"), f"differ in {field}:" in caplog.text) == (0, True)
        with channel_to(cluster, "context") as context, channel_to(cluster, "generation") as generation:
            handoff, _ = context.prefill(worker_request())
            with pytest.raises(PeerMismatchError, match=f"differ in {field}:"):
                generation.decode(worker_request(), handoff=handoff)


def test_blocks_are_held_while_prefill_or_a_fetch_is_open(split):
    context = KvTransferStub(grpc.insecure_channel(split.workers("context")[0]["address"], rpc.CHANNEL_OPTIONS))
    with channel_to(split, "context") as channel:
        handoff, cancel = channel.prefill(worker_request())
        fetch = FetchKvRequest(handoff_id=handoff.kv_source.handoff_id, hold_only=True)
        holding = context.FetchKv(fetch)
        next(holding)
        cancel()
        split.client.generate([3], max_tokens=1)  # by now the cancel has arrived
        wait_for(lambda: split.total("blocks_in_use") == 4)
        holding.cancel()
        split.assert_idle()
    with pytest.raises(grpc.RpcError, match="no longer held"):
        next(context.FetchKv(fetch))


def test_a_router_that_dies_strands_no_handoff(split):
    with channel_to(split, "context") as channel:
        for _ in range(5):
            channel.prefill(worker_request())
        assert split.total("blocks_in_use") == 20
        channel.worker.streams.clear()  # so no cancel is sent
    split.assert_idle()


@pytest.fixture
def stalled(monkeypatch):
    """Transfers over gRPC wait until this event is set."""
    gate = threading.Event()
    fetch = KvPull.fetch

    async def slow_fetch(*arguments):
        while not gate.is_set():
            await asyncio.sleep(0.002)
        await fetch(*arguments)

    monkeypatch.setattr(KvPull, "fetch", slow_fetch)
    return gate


def test_the_first_token_does_not_wait_for_the_transfer_and_cancelling_then_frees_both_sides(tiny, stalled):
    with in_process(tiny, kv_transport="grpc", kv_blocks=8) as cluster:
        for _ in range(12):
            stream = cluster.client.stream(PROMPT, SETTINGS)
            assert len(next(stream).outputs[0].token_ids) == 1
            wait_for(lambda: cluster.total("blocks_in_use") == 8)
            stream.close()
            cluster.assert_idle()


def test_a_tiny_context_pool_evicts_nothing_before_it_is_sent(tiny, baseline, stalled):
    prompts = [random_prompt(random.Random(seed), 50) for seed in range(8)]
    with in_process(tiny, kv_transport="grpc", on_context={"kv_blocks": 8}) as cluster, ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(cluster.client.generate, prompt, SETTINGS) for prompt in prompts]
        wait_for(lambda: cluster.total("waiting", "context") == 6)
        stalled.set()
        assert [bits(each.result()) for each in replies] == [
            bits(baseline.client.generate(p, SETTINGS)) for p in prompts
        ]
        assert cluster.total("prompt_tokens_computed", "generation") == 0


def test_when_the_context_worker_dies_before_the_transfer_the_prompt_is_recomputed(tiny, baseline, stalled):
    with in_process(tiny, kv_transport="grpc") as cluster, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(cluster.client.generate, PROMPT, SETTINGS)
        wait_for(lambda: cluster.total("blocks_in_use", "generation"))
        run(cluster.servers[0].stop(None))
        stalled.set()
        assert bits(reply.result()) == bits(baseline.client.generate(PROMPT, SETTINGS))
        assert (cluster.total("failed_transfers"), cluster.workers("context")[0]["state"]) == (1, "unreachable")


def test_a_short_transfer_is_never_decoded_from_or_cached(tiny, baseline, monkeypatch):
    monkeypatch.setattr(context_service, "to_frames", lambda *_: [])
    with in_process(tiny, kv_transport="grpc") as cluster:
        for _ in range(2):
            assert bits(cluster.client.generate(PROMPT, SETTINGS)) == bits(baseline.client.generate(PROMPT, SETTINGS))
        assert (cluster.total("failed_transfers"), cluster.total("kv_bytes_received")) == (2, 0)
        cluster.client.generate(PROMPT[::-1], max_tokens=1)  # only the context worker has this one cached
        assert cluster.client.generate(PROMPT[::-1], SETTINGS).usage.cached_tokens == 0


def test_an_engine_that_crashes_fails_its_requests_and_the_health_check(tiny, monkeypatch):
    with in_process(tiny, context=0) as cluster:
        monkeypatch.setattr(Scheduler, "add", lambda *_: 1 / 0)
        with pytest.raises(UnavailableError, match="no generation worker came up"):
            cluster.client.generate(PROMPT, SETTINGS)
        assert (cluster.http.get("/health").status_code, cluster.workers()[0]["state"]) == (503, "failed")


@pytest.mark.skipif(not SharedPool.available, reason="needs Linux")
def test_shared_memory_that_was_let_go_during_the_copy_does_not_count(tiny, baseline, monkeypatch):
    with in_process(tiny) as cluster:

        def read_too_late(reader, first_block, targets):
            run(cluster.servers[0].stop(None))
            for target in targets:
                target[:] = 1

        monkeypatch.setattr(PoolReader, "read", read_too_late)
        assert bits(cluster.client.generate(PROMPT, SETTINGS)) == bits(baseline.client.generate(PROMPT, SETTINGS))
        assert cluster.total("failed_transfers") == 1


def test_the_context_worker_is_freed_though_the_client_reads_nothing(split):
    stream = split.client.stream(PROMPT, ignore_eos=True, n=8, return_generation_logits=True)
    next(stream)
    split.assert_idle()
    assert list(stream)[-1].usage.completion_tokens == 8 * (MAX_POSITIONS - len(PROMPT))


def test_cancelling_at_any_moment_frees_every_block(tiny):
    def abandon(seed):
        rng = random.Random(seed)
        stream = cluster.client.stream(random_prompt(rng, 40), ignore_eos=True, n=rng.choice([1, 3]))
        for _ in zip(range(rng.choice([1, 2, 30])), stream, strict=False):
            pass
        stream.close()

    with in_process(tiny, kv_blocks=16) as cluster, ThreadPoolExecutor(8) as pool:
        list(pool.map(abandon, range(64)))
        cluster.assert_idle()
        assert cluster.total("preemptions") > 0


def test_losing_the_last_generation_worker_is_an_error_and_never_a_finish(tiny, stalled):
    with in_process(tiny, kv_transport="grpc") as cluster:
        stream = cluster.client.stream(PROMPT, SETTINGS)
        next(stream)
        run(cluster.servers[1].stop(None))
        with pytest.raises(UnavailableError):
            list(stream)
        wait_for(lambda: cluster.http.get("/health").status_code == 503)


@pytest.mark.parametrize("context", [0, 1])
def test_a_request_with_nan_logits_fails_alone_and_its_blocks_harm_no_one(tiny_folder, baseline, tmp_path, context):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = np.nan
    save_file(tensors, folder / "poisoned.safetensors")
    (folder / "poisoned.safetensors").replace(folder / "model.safetensors")
    with in_process(describe(str(folder)), context=context, kv_blocks=8) as cluster:
        for prompt, fields in [([0] * 100, {}), ([5], {"logit_bias": {0: 100}}), ([0], {"use_beam_search": True})]:
            with pytest.raises(BatonError, match="not finite"):
                cluster.client.generate(prompt, SETTINGS, **fields)
        assert bits(cluster.client.generate(PROMPT, SETTINGS)) == bits(baseline.client.generate(PROMPT, SETTINGS))


def test_a_channel_to_a_context_worker_is_closed_once_it_is_idle(tiny, monkeypatch):
    opened = []
    open_channel = rpc.open_channel
    with in_process(tiny, kv_transport="grpc", enable_prefix_caching=False) as cluster:
        monkeypatch.setattr("baton.worker.fetch.IDLE_S", 0.01)
        monkeypatch.setattr(rpc, "open_channel", lambda *given: opened.append(open_channel(*given)) or opened[-1])
        for count in (1, 2):
            cluster.client.generate([5, 6], max_tokens=2, ignore_eos=True)
            wait_for(lambda: opened[-1]._channel.closed())
            assert len(opened) == count
        assert (cluster.total("failed_transfers"), cluster.total("kv_bytes_received") > 0) == (0, True)
