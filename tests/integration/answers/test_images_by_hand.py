"""Images between a router and its workers, over a model whose tokens can be computed by hand."""

import asyncio
from contextlib import contextmanager
from dataclasses import replace

import pytest

from baton.errors import TransferError, UnavailableError
from baton.requests.builder import extend_hashes
from baton.requests.images import tile_name
from baton.router import workers
from baton.transport.tensors import FRAME_BYTES
from baton.worker.fetch import KvPull
from tests.support.by_hand import full, state, window
from tests.support.clusters import in_process, run, wait_for
from tests.support.faults import num_recoveries, sever
from tests.support.images_by_hand import Tile, new_text, new_tile, reply_to, request_of, seeing_backend, start

CACHES = {"whole": (full(64), window(32)), "axes": (full(64), state(16))}
TILE_BYTES = 8 * 18 * 3


@contextmanager
def seeing_cluster(model, style, token_side=2, **settings):
    def load(role, model, config, draft):
        return seeing_backend(model, replace(config, max_model_len=512), CACHES[style], style, token_side=token_side)

    router = {"restart_timeout": 60, "max_local_prefill_length": 64}
    with in_process(model, load=load, kv_transport="grpc", max_num_tokens=48, router=router, **settings) as cluster:
        cluster.style = style
        yield cluster


@pytest.fixture(scope="module", params=CACHES)
def shared_cluster(request, tiny):
    with seeing_cluster(tiny, request.param) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.assert_idle()
    wait_for(lambda: not shared_cluster.total("tiles_wanted"))
    wait_for(lambda: all(each.ready for each in shared_cluster.router._workers.values()))


def check(cluster, request, reply=None):
    output = (reply or start(cluster, request)).result(60)
    assert output.outputs[0].token_ids == reply_to(cluster.style, CACHES[cluster.style], request)
    return output


def router_knows(cluster, role, name):
    return any(name in each.cached for each in cluster.router._workers.values() if each.role == role)


def first_turn(cluster, *parts):
    """Return the parts of a conversation of 128 tokens, which the generation worker has cached."""
    request = request_of(*parts)
    request = request_of(*parts, max_tokens=129 - len(request.prompt_ids))
    reply = check(cluster, request).outputs[0].token_ids[:-1]
    last_block = extend_hashes([], request.prompt_ids + reply, 16, None, request.image_spans)[-1]
    wait_for(lambda: router_knows(cluster, "generation", last_block))
    return *parts, reply


def test_the_generation_worker_of_a_handoff_gets_no_pixels(cluster):
    request = request_of(new_text(5), new_tile(), new_text(3), new_tile(), new_text(4))
    with cluster.counting("context") as context, cluster.counting("generation") as generation:
        check(cluster, request)
    assert (context["tiles_encoded"], context["pixel_bytes_received"]) == (2, 2 * TILE_BYTES)
    assert (generation["pixel_bytes_received"], generation["prompt_tokens_computed"]) == (0, 0)
    wait_for(lambda: router_knows(cluster, "context", tile_name(request.image_spans[0], None)))
    assert 'baton:image_tiles_encoded_total{model_name="' in cluster.http.get("/metrics").text


def test_blocks_leave_early_while_a_later_tile_is_being_encoded(cluster):
    request = request_of(new_text(30), new_tile(), new_text(40), last := new_tile(), new_text(4))
    encoder = cluster.backends[0].encoder
    before = cluster.total("kv_bytes_early")

    def hold_the_last():
        if encoder.begun[-1] == last.digest:
            wait_for(lambda: cluster.total("kv_bytes_early") - before == 6 * 16 * 4)

    encoder.before_tile = hold_the_last
    with cluster.counting("generation") as grew:
        assert num_recoveries(check(cluster, request)) == 0
    assert (grew["pixel_bytes_received"], grew["prompt_tokens_computed"]) == (0, 0)


def test_after_a_failed_transfer_the_generation_worker_pulls_the_pixels(cluster, monkeypatch):
    async def fail(*_):
        raise TransferError("cut off")

    monkeypatch.setattr(KvPull, "fetch", fail)
    with cluster.counting("generation") as grew:
        check(cluster, request_of(new_text(5), new_tile(), new_text(3)))
    assert (grew["failed_transfers"], grew["tiles_encoded"], grew["pixel_bytes_received"]) == (1, 1, TILE_BYTES)


def test_a_follow_up_of_text_stays_on_the_generation_worker(cluster):
    request = request_of(*first_turn(cluster, new_text(5), new_tile(), new_text(3)), new_text(10))
    with cluster.counting("context") as context:
        assert check(cluster, request).usage.cached_tokens == 128
    assert (context["steps"], request.pixels.num_reads) == (0, 0)


def test_a_follow_up_with_an_image_takes_the_last_reply_to_the_context_worker(cluster):
    request = request_of(*first_turn(cluster, new_text(5), new_tile(), new_text(3)), new_text(2), new_tile(), [1])
    with cluster.counting("context") as context, cluster.counting("generation") as generation:
        check(cluster, request)
    assert (context["prompt_tokens_computed"], context["tiles_encoded"], context["tiles_cached"]) == (38, 1, 0)
    assert (generation["prompt_tokens_computed"], generation["pixel_bytes_received"]) == (1, 0)


def test_a_prefix_that_has_been_evicted_pulls_no_pixels(cluster, monkeypatch):
    request = request_of(*first_turn(cluster, new_text(5), new_tile(), new_text(3)), new_text(2), new_tile(), [1])
    with monkeypatch.context() as patch:
        patch.setattr(cluster.backends[1], "_note_changes", lambda changes: None)  # the router does not hear of it
        cluster.backends[1].reset_prefix_cache()
        with cluster.counting("context") as context, cluster.counting("generation") as generation:
            check(cluster, request)
    assert (context["kv_bytes_received"], generation["pixel_bytes_received"]) == (0, 0)
    assert generation["prompt_tokens_computed"] == 5  # it had begun on the prefix


def test_a_request_goes_on_after_its_context_worker_is_lost_while_encoding(cluster):
    request = request_of(new_text(5), new_tile(), new_text(3), new_tile(), [1])
    encoder = cluster.backends[0].encoder
    encoder.gate.clear()
    reply = start(cluster, request)
    wait_for(lambda: request.image_spans[0].digest in encoder.begun)
    run(sever(cluster, "context"))
    encoder.gate.set()
    assert num_recoveries(check(cluster, request, reply)) == 1


def test_a_reply_goes_on_after_its_generation_worker_is_lost(cluster):
    request = request_of(new_text(5), new_tile(), new_text(3), max_tokens=40)
    backend = cluster.backends[1]

    def lose(chunks):
        if chunks[0].start == 60:
            backend._engine.runner.before_step = lambda _: None
            (flight,) = cluster.router._flights
            wait_for(lambda: flight._stitcher.num_tokens)
            backend._engine.forget_cached()
            run(sever(cluster, "generation"))

    backend._engine.runner.before_step = lose
    with cluster.counting("generation") as grew:
        assert num_recoveries(check(cluster, request)) == 1
    assert grew["tiles_encoded"] == 1


@pytest.mark.parametrize("error", [UnavailableError("the preparer has died"), KeyError("a bug")])
def test_an_error_of_the_source_fails_its_request_and_no_worker_is_blamed(cluster, error):
    failing, other = (request_of(new_text(5), new_tile()) for _ in range(2))

    async def fail():
        raise error

    failing.pixels.before_read = fail
    reply = start(cluster, failing)
    check(cluster, other)
    assert error.args[0] in str(reply.exception(60))
    assert failing.pixels.num_reads == 1


def test_a_cancel_ends_a_read_of_the_source(cluster):
    request = request_of(new_text(5), new_tile())
    never = run(new_future())
    request.pixels.before_read = lambda: never
    reply = start(cluster, request)
    wait_for(lambda: request.pixels.num_reads)
    reply.cancel()
    wait_for(never.cancelled)


async def new_future():
    return asyncio.Future()


def test_a_large_tile_travels_in_pieces_between_which_other_commands_go(tiny, monkeypatch):
    tile = Tile(0, 4, 5, token_side=256)
    queued = []
    send = workers.Worker.send

    def record(worker, command):
        send(worker, command)
        if command.HasField("pixels"):
            queued.append([len(each.pixels.data) for each in worker._unsent_commands if each.HasField("pixels")])

    monkeypatch.setattr(workers.Worker, "send", record)
    with seeing_cluster(tiny, "whole", token_side=256, context=0) as cluster:
        check(cluster, request_of([1], tile, [2]))
        assert cluster.backends[0].encoder.begun == [tile.digest]
    assert queued == [[FRAME_BYTES]] * 3 + [[tile.pixels.nbytes - 3 * FRAME_BYTES]]


def test_the_tiers_tell_pictures_apart_and_spare_the_encoder(tiny):
    before, after = new_text(20), new_text(50)
    first, second = (request_of(before, new_tile(), after) for _ in range(2))
    with seeing_cluster(tiny, "axes", context=0, kv_offloading_size=0.01) as cluster:
        check(cluster, first)
        cluster.assert_idle()
        wait_for(lambda: cluster.total("host_blocks_written") and not cluster.total("tier_backlog"))
        cluster.backends[0].reset_prefix_cache()
        with cluster.counting() as grew:
            check(cluster, first)
        assert (grew["tiles_encoded"], grew["prompt_tokens_computed"]) == (0, 10)
        assert grew["host_blocks_loaded"] > 0
        check(cluster, second)
