"""Images in the real engine, over a model whose tokens can be computed by hand. Every test ends with nothing held."""

import asyncio
import random
import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from baton.concurrency import until
from baton.config import EngineConfig
from baton.engine import backend as backends
from baton.engine.core import watchdog
from baton.engine.images import encoding, turns
from baton.errors import InvalidRequestError, NotFoundError, StepError, TransferError, UnavailableError
from baton.gen_worker.service import judge
from baton.outputs import collect
from baton.worker.cores import BurstHold, BusyFlag
from tests.support.by_hand import LOG_MASS, full, hand_backend, next_token, state, window
from tests.support.clusters import _loop, run, wait_for
from tests.support.images_by_hand import IMAGE_ID, Tile, reply_to, request_of, seeing_backend, values_of
from tests.support.models import VOCAB_SIZE

# Each style has the caches of the real families that have it.
ROOMY = {"plain": (full(64),), "whole": (full(64), window(64)), "axes": (full(64), state(32))}
TIGHT = {"plain": (full(12),), "whole": (full(12), window(12)), "axes": (full(12), state(6))}
each_style = pytest.mark.parametrize("style", ROOMY)
each_loop = pytest.mark.parametrize(
    "loop", [{}, {"async_scheduling": True}, {"pipeline_parallel_size": 3}], ids=["in-turn", "overlapped", "in-stages"]
)
TILE_BYTES = 8 * 18 * 3


def text(length, seed=0):
    return random.Random(seed).choices(range(300), k=length)


class Worker:
    def __init__(self, backend, style):
        self.backend = backend
        self.style = style
        self.runner = backend._engine.runner
        self.failures = []

    def __getitem__(self, figure):
        return self.backend.stats()[figure]

    @property
    def num_wanting(self):
        return sum(len(tile.pulls) for tile in list(self.backend._images.encoding._wanted.values()))

    def start(self, request):
        """Return a future of the reply. Cancelling it cancels the request."""

        async def generate():
            search = judge(request, [], frozenset(), 512, self.backend.tokenizer).search
            pieces = []
            replies = SimpleNamespace(send=pieces.extend, prompt_computed=lambda _: None)
            await self.backend.decode(request, search, None, replies)
            return collect("", pieces)

        return asyncio.run_coroutine_threadsafe(generate(), _loop)

    def check(self, *requests, replies=None):
        for request, reply in zip(requests, replies or list(map(self.start, requests)), strict=True):
            expected = reply_to(self.style, self.runner.caches, request, brightness=self.backend.encoder.brightness)
            assert reply.result(60).outputs[0].token_ids == expected

    @contextmanager
    def encoder_held(self):
        self.backend.encoder.gate.clear()
        try:
            yield self.backend.encoder.begun
        finally:
            self.backend.encoder.gate.set()


@pytest.fixture
def worker_with(tiny):
    @contextmanager
    def started(style="plain", caches=None, burst_hold=None, **settings):
        config = EngineConfig(**{"device": "cpu", "max_model_len": 512, "speculation": "none"} | settings)
        if style:
            backend = seeing_backend(tiny, config, caches or ROOMY[style], style, burst_hold)
        else:
            backend = hand_backend(tiny, config, (full(8),))
        worker = Worker(backend, style)

        async def start():
            backend.start(worker.failures.append)

        run(start())
        try:
            yield worker
            held = "blocks_in_use", "running", "waiting", "tiles_wanted"
            wait_for(lambda: not any(map(backend.stats().get, held)))
            assert not (worker.failures or backend._engine._jobs._images)
        finally:
            backend.stop()

    return started


def test_the_first_token_is_that_of_the_arithmetic(worker_with):
    tile = Tile(0, num_rows=1, num_columns=2)
    ((left, right),) = tile.reds
    # The rotary positions are 0, (1, 1, 1), (1, 1, 2) and 3.
    values = 5, left + 6, right + 9, 7 + 18
    with worker_with("axes", (full(8),)) as worker:
        reply = worker.start(request_of([5], tile, [7], max_tokens=1)).result(60)
    assert reply.outputs[0].token_ids == [sum(at * value for at, value in enumerate(values, 1)) % 331]


@each_style
@each_loop
@pytest.mark.parametrize("budget", [1, 7, 50, 72])
def test_prompts_are_computed_in_chunks_of_any_size(worker_with, style, loop, budget):
    requests = [
        request_of(text(5), Tile(0), text(3), Tile(1, 7, 2), Tile(2, 1, 1), text(20)),
        request_of(Tile(3), text(9), Tile(4, 3, 5)),
        request_of(text(30)),
    ]
    with worker_with(style, max_num_tokens=budget, **loop) as worker:
        steps = []
        worker.runner.before_step = lambda chunks: steps.append(sum(len(each.token_ids) for each in chunks))
        worker.check(*requests)
        assert worker["tiles_encoded"] == 5
        assert worker["prompt_tokens_computed"] == sum(len(each.prompt_ids) for each in requests)
    beyond_budget = 2 * 35 if style == "whole" and budget < 2 * 36 else 0
    assert max(steps) <= budget + beyond_budget + len(requests)


@each_style
@each_loop
@pytest.mark.parametrize("caching", [False, True])
def test_preempted_requests_get_their_tiles_again(worker_with, style, loop, caching):
    requests = [request_of(text(3, seed), Tile(seed), text(2), max_tokens=60) for seed in range(4)]
    with worker_with(style, TIGHT[style], enable_prefix_caching=caching, max_num_tokens=20, **loop) as worker:
        gate = threading.Event()
        worker.backend._engine.between_steps(gate.wait)
        replies = list(map(worker.start, requests))
        run(asyncio.sleep(0))
        gate.set()
        worker.check(*requests, replies=replies)
        assert worker["preemptions"] > 0
        assert caching or worker["tiles_encoded"] > 4


@each_style
@pytest.mark.parametrize("fields", [{"temperature": 3}, {"use_beam_search": True}], ids=["choices", "beams"])
def test_choices_and_beams_go_on_from_the_image(worker_with, style, fields):
    """The pools are so small that the choices are preempted, and each then computes the prompt for itself."""
    request = request_of(text(3), Tile(0), text(2), n=3, max_tokens=55, logprobs=0, **fields)
    caches = ROOMY[style] if "use_beam_search" in fields else TIGHT[style]
    with worker_with(style, caches, enable_prefix_caching=False) as worker:
        outputs = worker.start(request).result(60).outputs
        assert "use_beam_search" in fields or (worker["preemptions"] > 0 and worker["tiles_encoded"] > 1)
    assert len({tuple(each.token_ids) for each in outputs}) == 3
    for output in outputs:
        values = values_of(style, request, request.prompt_ids + output.token_ids, request.pixels.tiles)
        ranks = [(each - next_token(caches, values[:at])) % VOCAB_SIZE for at, each in enumerate(output.token_ids, 41)]
        assert output.logprobs == pytest.approx([-rank - LOG_MASS for rank in ranks], abs=1e-4)


@each_loop
@pytest.mark.parametrize("seed", range(4))
def test_whole_tiles_get_through_a_crowded_window(worker_with, loop, seed):
    """The window's pool holds one tile's chunk and little more, and the prompts share their starts."""
    rng = random.Random(seed)
    parts = [text(20), Tile(0, 7, 7), text(1), Tile(1), text(30), Tile(2, 7, 7), Tile(3, 2, 3)]
    requests = [
        request_of(*parts[: rng.randint(1, 7)], *rng.sample(parts, 2), max_tokens=rng.randint(1, 20)) for _ in range(6)
    ]
    caches = full(64), window(rng.randint(6, 10))
    with worker_with("whole", caches, max_num_tokens=rng.choice([1, 9, 70, 100]), **loop) as worker:
        worker.check(*requests)
        assert worker["tiles_encoded"] > 0


def test_a_scored_prompt_is_computed_again_from_the_cached_embeddings(worker_with):
    request = request_of(text(3), Tile(0), text(12), prompt_logprobs=0)
    with worker_with("whole", max_num_tokens=7) as worker:
        first, second = (worker.start(request).result(60).prompt_logprobs for _ in range(2))
        assert (worker["tiles_encoded"], worker["tiles_cached"], worker["prompt_tokens_cached"]) == (1, 1, 0)
    values = values_of("whole", request, request.prompt_ids, request.pixels.tiles)
    ranks = [(request.prompt_ids[at] - next_token(ROOMY["whole"], values[:at])) % VOCAB_SIZE for at in range(1, 51)]
    assert second == first
    assert first == pytest.approx([-rank - LOG_MASS for rank in ranks], abs=1e-4)


@pytest.mark.parametrize("caches", [(full(64),), ROOMY["axes"]], ids=["trees", "chains"])
def test_drafts_have_the_shifted_positions(worker_with, caches):
    request = request_of(text(3), Tile(0), text(3), max_tokens=30)
    with worker_with("axes", caches, speculation="ngram", adaptive_drafts=False) as worker:
        worker.backend.drafter.tiles = request.pixels.tiles
        worker.check(request)
        assert worker["drafts_accepted"] > 5
        assert len(caches) > 1 or worker["draft_branches_taken"] > 0


@each_style
def test_a_follow_up_turn_neither_pulls_nor_encodes(worker_with, style):
    first = text(5), Tile(0), text(40)
    with worker_with(style, encoder_cache_gb=0) as worker:
        worker.check(request_of(*first))
        worker.check(later := request_of(*first, text(20, seed=1)))
        assert (later.pixels.num_reads, worker["tiles_encoded"], worker["tiles_cached"]) == (0, 1, 0)
        assert worker["pixel_bytes_received"] == TILE_BYTES


@each_style
def test_a_prompt_goes_on_from_cached_blocks_that_end_inside_a_tile(worker_with, style):
    with worker_with(style) as worker:
        worker.check(request_of(text(5), Tile(0), text(3)))
        worker.check(later := request_of(text(5), Tile(0), text(3, seed=1)))
        assert (worker["prompt_tokens_cached"], worker["tiles_cached"], later.pixels.num_reads) == (32, 1, 0)


@each_style
def test_two_pictures_of_one_size_share_only_the_text_before_them(worker_with, style):
    with worker_with(style) as worker:
        for seed in range(2):
            worker.check(request_of(text(47), Tile(seed), text(40)))
        assert (worker["prompt_tokens_cached"], worker["tiles_encoded"]) == (32, 2)


def test_embeddings_are_cached_by_content_and_salt(worker_with):
    with worker_with() as worker:
        for seed, salt in enumerate([None, None, "mine", "mine"]):
            worker.check(request_of(text(5, seed), Tile(0), cache_salt=salt))
        assert (worker["tiles_encoded"], worker["tiles_cached"]) == (2, 2)
        worker.backend.reset_prefix_cache()
        assert worker["encoder_cache_bytes"] == 0


def test_the_cache_keeps_the_latest_tiles_that_fit(worker_with):
    two_tiles = 2 * 36 * 4
    with worker_with(encoder_cache_gb=two_tiles / 2**30) as worker:
        for seed, picture in enumerate([0, 1, 0, 2, 0, 1]):
            worker.check(request_of(text(5, seed), Tile(picture)))
        assert worker.backend.encoder.begun == [Tile(picture).digest for picture in (0, 1, 2, 1)]
        worker.check(request_of(Tile(3, 9, 9)))  # it is larger than the cache
        assert worker["encoder_cache_bytes"] == two_tiles


def test_equal_tiles_that_are_wanted_at_once_are_encoded_once_even_without_a_cache(worker_with):
    requests = [request_of(text(3, seed), Tile(0), text(1), Tile(0)) for seed in range(3)]
    with worker_with(enable_prefix_caching=False) as worker:
        with worker.encoder_held():
            replies = list(map(worker.start, requests))
            wait_for(lambda: worker.num_wanting == 6)
        worker.check(*requests, replies=replies)
        assert (worker["tiles_encoded"], worker["tiles_cached"], worker["encoder_cache_bytes"]) == (1, 5, 0)


@each_loop
def test_other_requests_go_on_while_the_encoder_works(worker_with, loop):
    request = request_of(text(20), Tile(0), text(2))
    with worker_with(**loop) as worker:
        with worker.encoder_held() as begun:
            reply = worker.start(request)
            wait_for(lambda: begun)
            worker.check(request_of(text(40, seed=1)))
            assert (worker["prompt_tokens_computed"], reply.done()) == (20 + 40, False)
        worker.check(request, replies=[reply])


def test_a_single_image_passes_an_album_and_few_tiles_are_pulled_ahead(worker_with):
    album = request_of(*(Tile(seed, 2, 2) for seed in range(20)))
    single = request_of(Tile(99))
    with worker_with() as worker:
        with worker.encoder_held() as begun:
            replies = [worker.start(album)]
            wait_for(lambda: worker["pixel_bytes_received"] == 2 * 48)
            replies.append(worker.start(single))
            wait_for(lambda: worker["pixel_bytes_received"] == 2 * 48 + TILE_BYTES)
            assert album.pixels.num_reads == 2
        worker.check(album, single, replies=replies)
    assert begun.index(Tile(99).digest) == 2


def test_a_cancel_breaks_off_the_tile_that_has_begun_and_no_other_begins(worker_with):
    with worker_with() as worker:
        with worker.encoder_held() as begun:
            reply = worker.start(request_of(*(Tile(seed) for seed in range(5))))
            wait_for(lambda: begun and worker["pixel_bytes_received"] == 2 * TILE_BYTES)
            reply.cancel()
            wait_for(lambda: not worker["tiles_wanted"])
            again = worker.start(request := request_of(Tile(0)))
            wait_for(lambda: begun.count(Tile(0).digest) == 2)
        worker.check(request, replies=[again])
        assert (len(begun), worker["tiles_encoded"]) == (2, 1)


@pytest.mark.parametrize("num_cancelled", [1, 2])
def test_a_shared_tile_goes_on_until_its_last_request_leaves(worker_with, num_cancelled):
    first, second = (request_of(text(3, seed), Tile(0)) for seed in range(2))
    with worker_with() as worker:
        with worker.encoder_held() as begun:
            replies = [worker.start(first)]
            wait_for(lambda: begun)
            replies.append(worker.start(second))
            wait_for(lambda: worker.num_wanting == 2)
            replies[0].cancel()
            wait_for(lambda: worker.num_wanting == 1)
            if num_cancelled == 2:
                replies[1].cancel()
                wait_for(lambda: worker.backend._images.encoding.turn is None)
                return
        worker.check(second, replies=replies[1:])
        assert (len(begun), second.pixels.num_reads) == (1, 0)


def test_a_preemption_does_not_break_off_a_tile(worker_with):
    older = request_of(text(20), max_tokens=120)
    request = request_of(text(3), Tile(0), text(60))
    with worker_with(caches=(full(12),)) as worker:
        with worker.encoder_held() as begun:
            worker.runner.before_step = lambda _: worker["running"] < 2 or wait_for(lambda: begun)
            gate = threading.Event()
            worker.backend._engine.between_steps(gate.wait)
            replies = [worker.start(older), worker.start(request)]
            run(asyncio.sleep(0))
            gate.set()
            worker.check(older, replies=replies[:1])
            assert worker["preemptions"] > 0
        worker.check(request, replies=replies[1:])
        assert len(begun) == 1


def test_closing_breaks_off_a_tile(worker_with):
    with worker_with() as worker, worker.encoder_held() as begun:
        reply = worker.start(request_of(Tile(0)))
        wait_for(lambda: begun)
        worker.backend._images.encoding.close()
        assert isinstance(reply.exception(60), UnavailableError)


def test_a_request_pulls_a_shared_tile_itself_if_the_first_one_fails(worker_with):
    first, second = (request_of(text(3, seed), Tile(0)) for seed in range(2))
    has_failed = asyncio.Event()

    async def fail():
        await until(lambda: second.pixels.num_reads)
        has_failed.set()
        raise NotFoundError("no pixels")

    first.pixels.before_read = fail
    second.pixels.before_read = has_failed.wait
    with worker_with() as worker:
        failing = worker.start(first)
        worker.check(second)
        assert isinstance(failing.exception(60), NotFoundError)


def stalled_albums(num_albums):
    albums = [request_of(*(Tile(10 * album + index, 2, 2) for index in range(5))) for album in range(num_albums)]
    released = asyncio.Event()
    for album in albums:
        album.pixels.before_read = released.wait
    return albums, lambda: _loop.call_soon_threadsafe(released.set)


def test_stalled_pulls_hold_up_no_other_request_even_for_the_same_tile(worker_with, monkeypatch):
    monkeypatch.setattr(turns, "_LATE_S", 0)
    albums, release = stalled_albums(4)
    with worker_with() as worker:
        replies = list(map(worker.start, albums))
        wait_for(lambda: [album.pixels.num_reads for album in albums] == [2] * 4)
        worker.check(request_of(Tile(99)), request_of([1], *albums[0].pixels.tiles.values()))
        worker.check(albums[0], replies=replies[:1])
        assert [album.pixels.num_reads for album in albums[1:]] == [2] * 3
        release()
        worker.check(*albums, replies=replies)


def test_late_pixels_take_bounded_memory(worker_with, monkeypatch):
    monkeypatch.setattr(turns, "_LATE_S", 0)
    monkeypatch.setattr(turns, "_MOST_PIXEL_BYTES", 5 * 48)
    albums, release = stalled_albums(4)
    with worker_with() as worker:
        replies = list(map(worker.start, albums))
        held = worker.backend._images.encoding._turns._held
        wait_for(lambda: worker.num_wanting == 20 and all(turn.is_late for turn in held))
        assert sum(album.pixels.num_reads for album in albums) == 5
        release()
        worker.check(*albums, replies=replies)


def test_pixels_that_never_come_fail_their_request(worker_with, monkeypatch):
    monkeypatch.setattr(encoding, "_PULL_TIMEOUT_S", 0)
    request = request_of(Tile(0))
    request.pixels.before_read = asyncio.Event().wait
    with worker_with() as worker:
        assert isinstance(worker.start(request).exception(60), TransferError)


def test_an_error_of_the_encoder_fails_only_its_request(worker_with):
    with worker_with() as worker:
        encoder = worker.backend.encoder
        encoder.before_tile = lambda: 1 / (encoder.begun[-1] != Tile(0).digest)
        failing = worker.start(request_of(text(3), Tile(0)))
        worker.check(request_of(text(3), Tile(1)))
        assert isinstance(failing.exception(60), StepError)


def test_an_encoders_own_refusal_is_no_failed_step_which_the_router_would_retry(worker_with):
    def refuse():
        raise InvalidRequestError("the tile is too wide")

    with worker_with() as worker:
        worker.backend.encoder.before_tile = refuse
        assert isinstance(worker.start(request_of(Tile(0))).exception(60), InvalidRequestError)


def test_the_watchdog_finds_a_hung_encoder(worker_with, monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_S", 0.005)
    with worker_with() as worker, worker.encoder_held():
        reply = worker.start(request_of(Tile(0)))
        wait_for(lambda: "the worker's image encoder is stuck" in worker.failures)
        worker.failures = []  # with such short ticks, the engine's own watchdog may complain too
        reply.cancel()


def test_new_weights_wait_for_no_cancelled_tile_and_empty_the_cache(worker_with, tiny, monkeypatch):
    request = request_of(text(3), Tile(0))
    with worker_with() as worker:
        worker.runner.stage_weights = lambda model: lambda: None
        worker.runner.weights = SimpleNamespace(updated=lambda model: SimpleNamespace(brightness=7))
        monkeypatch.setattr(backends, "arithmetic_of", lambda *_: worker.backend.arithmetic)
        switch = worker.backend.stage_weights(tiny)
        worker.check(request)
        with worker.encoder_held() as begun:
            reply = worker.start(request_of(Tile(1)))
            wait_for(lambda: len(begun) == 2)
            reply.cancel()
            run(switch())
        assert (worker.backend.encoder.brightness, worker["encoder_cache_bytes"]) == (7, 0)
        worker.check(request)
        assert worker["tiles_encoded"] == 2


def test_a_prompt_that_waits_for_the_encoder_holds_no_handoff_back(worker_with, tmp_path):
    hold = BurstHold(BusyFlag.take(tmp_path / "flags", 0), is_generation_worker=False)
    with worker_with(burst_hold=hold) as worker, worker.encoder_held() as begun:
        reply = worker.start(request_of(text(3), Tile(0)))
        wait_for(lambda: begun)
        assert (worker["running"], worker.backend._engine._scheduler.num_short_prompts()) == (1, 0)
        reply.cancel()


GOOD = request_of([1, 2], Tile(0, 2, 2), [3])
(SPAN,) = GOOD.image_spans


@pytest.mark.parametrize(
    ("spans", "complaint"),
    [
        ([SPAN._replace(start=1)], "no image tokens of its own"),
        ([SPAN._replace(start=-5)], "no image tokens of its own"),
        ([SPAN._replace(num_rows=2**30)], "no image tokens of its own"),
        ([SPAN, SPAN], "no image tokens of its own"),
        ([SPAN._replace(num_rows=-2, num_columns=-2)], "no size"),
        ([SPAN._replace(digest=b"short")], "no SHA-256"),
        ([SPAN._replace(num_rows=1)], "2 by 4 pixels came with 48 bytes"),
    ],
)
def test_wrong_spans_are_refused(worker_with, spans, complaint):
    assert GOOD.prompt_ids == [1, 2, *[IMAGE_ID] * 4, 3]
    with worker_with() as worker, pytest.raises(InvalidRequestError, match=complaint):
        worker.start(replace(GOOD, image_spans=tuple(spans))).result(60)


def test_a_worker_without_a_tower_refuses_images(worker_with):
    with worker_with(style=None) as worker, pytest.raises(InvalidRequestError, match="no vision tower"):
        worker.start(GOOD).result(60)


def test_a_whole_tile_must_fit_the_pool_of_a_window(worker_with):
    with worker_with("whole", (window(6),), max_num_tokens=1) as worker:
        worker.check(request_of(text(79), Tile(0, 7, 7), text(3)))
        with pytest.raises(InvalidRequestError, match="an image of 50 tokens could need 7 KV blocks"):
            worker.start(request_of(text(79), Tile(0, 5, 10), text(3))).result(60)
