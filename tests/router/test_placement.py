from dataclasses import replace

import pytest

from baton import SamplingParams, UnavailableError
from baton.config import RouterConfig
from baton.config.arithmetic import Arithmetic
from baton.models.caches import ALL, Cache, block_name
from baton.requests.builder import Request, extend_hashes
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
