import hashlib
import struct
from dataclasses import replace

import pytest

from baton import SamplingParams, UnavailableError
from baton.config import RouterConfig
from baton.config.arithmetic import Arithmetic
from baton.models.caches import ALL, Cache, block_name
from baton.requests.builder import Request, extend_hashes
from baton.requests.images import ImageSpan, tile_name
from baton.router.attempt import Suspects
from baton.router.scheduling import Candidate, Placement

PROMPT = list(range(400))


def worker(role, cached_tokens=0, host="a", load=0):
    return Candidate(role, host, True, load, set(extend_hashes([], PROMPT[:cached_tokens], 16, None)))


def routes(workers, count=1, fields=None, **config):
    placement = Placement(RouterConfig(**config), 16)
    return [placement.route(Request("id", PROMPT, SamplingParams(**fields or {})), workers) for _ in range(count)]


def test_round_robin_takes_turns_whatever_the_load():
    contexts = [worker("context", load=1000), worker("context")]
    assert [
        route.context for route in routes([*contexts, worker("generation")], 4, routing="round_robin")
    ] == contexts * 2


def test_load_balancing_takes_the_least_loaded_whatever_is_cached():
    workers = [worker("context", 384, load=1), worker("context"), worker("generation"), worker("generation", load=1)]
    assert {(route.context, route.generation) for route in routes(workers, 3, routing="load_balancing")} == {
        (*workers[1:3],)
    }


@pytest.mark.parametrize(("load", "chosen"), [(300, 1), (340, 0)])
def test_a_cached_prefix_is_worth_a_queue_of_the_same_length(load, chosen):
    workers = [worker("context"), worker("context", 320, load=load), worker("generation")]
    assert {route.context for route in routes(workers, 2)} == {workers[chosen]}


def test_a_pair_on_one_host_is_preferred():
    workers = [worker("context", host="b"), worker("generation", host="a"), worker("generation", host="b")]
    assert {route.generation for route in routes(workers, 2)} == {workers[2]}


@pytest.mark.parametrize(
    ("cached", "limit", "fields", "local"),
    [
        (352, 48, {}, True),
        (352, 47, {}, False),
        (400, 0, {}, False),
        (192, 1000, {}, False),
        (352, 48, {"prompt_logprobs": 0}, False),
        (352, 48, {"cache_salt": "mine"}, False),
    ],
)
def test_a_mostly_cached_prompt_skips_the_context_worker(cached, limit, fields, local):
    (route,) = routes([worker("context"), worker("generation", cached)], fields=fields, max_local_prefill_length=limit)
    assert (route.context is None) == local


def test_a_request_needs_a_generation_worker_but_no_context_worker():
    assert routes([worker("generation")])[0].context is None
    with pytest.raises(UnavailableError):
        routes([worker("context")])


@pytest.mark.parametrize(
    ("difference", "restart_number", "is_split"),
    [
        ({}, 1, True),
        ({"num_slices": 2}, 0, True),
        ({"num_slices": 2}, 1, False),
        ({"build": "new kernels"}, 1, False),
        ({"version": 2}, 0, False),
    ],
    ids=str,
)
def test_unlike_workers_pair_only_if_they_were_meant_to_differ(difference, restart_number, is_split):
    context = worker("context")
    context.arithmetic = Arithmetic(**difference)
    context.member = replace(context.member, restart_number=restart_number)
    assert (routes([context, worker("generation")])[0].context is context) == is_split


@pytest.mark.parametrize(("num_full", "num_missing"), [(64, 20), (40, 1044 - 512), (0, 1044)])
def test_a_snapshot_counts_only_with_all_the_blocks_before_it(num_full, num_missing):
    request = Request("", [7] * 1044, SamplingParams())
    hashes = extend_hashes([], request.prompt_ids, 16, None)
    caches = [Cache("full", 16, ALL, 99), Cache("state", 128, 1, 9)]
    cached = {*hashes[:num_full], block_name(1, hashes[31]), block_name(1, hashes[63])}
    workers = [Candidate("context", "", True, cached=cached, caches=caches), Candidate("generation", "", True)]
    assert Placement(RouterConfig(), 16).route(request, workers).context_cost == num_missing


@pytest.mark.parametrize(
    ("on_context", "host", "num_prefix_tokens"), [(160, "a", 321), (320, "a", 0), (384, "a", 0), (160, "b", 0)]
)
def test_a_generation_worker_lends_what_only_it_has_to_its_own_host(on_context, host, num_prefix_tokens):
    generation = worker("generation", 320, host=host)
    generation.caches = [Cache("full", 16, ALL, 99)]
    (route,) = routes([worker("context", on_context), generation], max_local_prefill_length=0)
    assert (route.num_prefix_tokens, route.context_cost) == (
        num_prefix_tokens,
        len(PROMPT) - (num_prefix_tokens or on_context),
    )


def with_tiles(*starts, num_tokens=64, picture=b"a"):
    spans = tuple(ImageSpan(start, 1, num_tokens, picture * 32) for start in starts)
    return Request("id", PROMPT, SamplingParams(), image_spans=spans)


def seeing(role, request, cached_tokens=0, load=0):
    cached = set(extend_hashes([], PROMPT[:cached_tokens], 16, None, request.image_spans))
    return Candidate(role, "a", True, load, cached, caches=[Cache("full", 16, ALL, 64)], encoding_cost=10)


def route_of(request, workers):
    return Placement(RouterConfig(max_local_prefill_length=64), 16).route(request, workers)


def test_blocks_of_text_keep_their_released_names():
    root = hashlib.blake2b(b"salt:", digest_size=16).digest()
    first = hashlib.blake2b(root + struct.pack("16i", *range(16)), digest_size=16).digest()
    assert extend_hashes([], PROMPT[:16], 16, None, with_tiles(16).image_spans) == [first]


def test_a_block_is_named_by_the_content_and_the_place_of_its_tiles():
    requests = with_tiles(), with_tiles(31), with_tiles(30), with_tiles(31, picture=b"b"), with_tiles(31, num_tokens=9)
    names = [extend_hashes([], PROMPT[:64], 16, None, each.image_spans) for each in requests]
    assert [len(set(of_block)) for of_block in zip(*names, strict=True)] == [1, 5, 5, 5]


@pytest.mark.parametrize(("start", "is_local"), [(288, True), (289, False), (335, False)])
def test_a_prompt_whose_uncached_part_has_an_image_goes_to_a_context_worker(start, is_local):
    request = with_tiles(start)
    route = route_of(request, [seeing("context", request), seeing("generation", request, 352)])
    assert (route.context is None) == is_local


def test_encoding_counts_in_a_context_workers_load_once_for_each_picture():
    request = with_tiles(10, 100)
    assert route_of(request, [seeing("context", request), seeing("generation", request)]).context_cost == 400 + 640


@pytest.mark.parametrize(("load", "chosen"), [(630, 1), (650, 0)])
def test_cached_embeddings_are_worth_a_queue_as_long_as_their_encoding(load, chosen):
    request = with_tiles(10)
    workers = [seeing("context", request), seeing("context", request, load=load), seeing("generation", request)]
    workers[1].cached.add(tile_name(request.image_spans[0], None))
    assert route_of(request, workers).context is workers[chosen]


@pytest.mark.parametrize(
    ("starts", "on_context", "num_prefix_tokens"),
    [([32], 0, 97), ([97], 0, 97), ([96], 0, 81), ([40], 0, 33), ([40], 32, 0), ([17, 81], 0, 17), ([0, 64], 0, 0)],
)
def test_a_cached_prefix_ends_on_text(starts, on_context, num_prefix_tokens):
    request = with_tiles(*starts)
    route = route_of(request, [seeing("context", request, on_context), seeing("generation", request, 96)])
    assert route.num_prefix_tokens == num_prefix_tokens


def test_a_request_that_was_given_up_does_not_stand_for_one_with_another_picture():
    suspects = Suspects(max_retries=3)
    suspects.remember(with_tiles(10), strikes=2)
    assert (suspects.strikes_of(with_tiles(10)), suspects.strikes_of(with_tiles(10, picture=b"b"))) == (2, 0)
