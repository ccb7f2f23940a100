"""The real scheduler, stepped over a pretend pool whose slots hold the tokens that led up to them."""

import random
from collections import defaultdict

import pytest

from baton.config import EngineConfig
from baton.engine.core.blocks import BlockPool
from baton.engine.core.scheduler import GroupStatus, Scheduler, SequenceGroup
from baton.engine.core.tables import Sequence
from baton.models.caches import ALL, NO_BLOCK, Cache

SIZE = 16


def full(num_blocks):
    return Cache("full", SIZE, ALL, num_blocks)


def mark(sequence, at):
    return hash(tuple(sequence.token_ids[: at + 1]))


class Simulation:
    def __init__(self, *caches, **settings):
        """A number stands for a cache that keeps all."""
        self.caches = tuple(full(each) if isinstance(each, int) else each for each in caches)
        self.scheduler = Scheduler(self.caches, EngineConfig(**settings))
        self.blocks = defaultdict(dict)  # by cache and id. A block of state has one slot
        self.lengths = {}  # at which each job's sequences finish
        self.computed = {}  # tokens, by job
        self.wanted = {}  # by fetching group
        self.finished = []
        self.rng = random.Random(0)

    def add(self, prompt, new_tokens, width=1, lockstep=False, remote=False, salt=None):
        job_id = len(self.lengths)
        self.lengths[job_id] = len(prompt) + new_tokens
        self.computed[job_id] = 0
        sequences = [Sequence([*prompt, choice], choice) for choice in range(width)]
        group = SequenceGroup(
            job_id, prompt, sequences if remote or width > 1 else [], 1, lockstep, remote * len(prompt), cache_salt=salt
        )
        self.scheduler.add(group)
        return group

    def slot(self, index, sequence, at):
        cache = self.caches[index]
        block_id = sequence.tables[index][at // cache.span]
        assert block_id != NO_BLOCK
        return self.blocks[index, block_id], 0 if cache.kind == "state" else at % cache.span

    def write(self, index, sequence, positions):
        for at in positions:
            block, slot = self.slot(index, sequence, at)
            block[slot] = mark(sequence, at)

    def check(self, index, sequence, start, stop):
        cache = self.caches[index]
        first = max(start - cache.reach, 0)
        if cache.kind == "unpooled":  # pooling reads whole groups, and the largest fill a block
            first -= first % cache.span
        for at in range(first, stop):
            block, slot = self.slot(index, sequence, at)
            assert block.get(slot) == mark(sequence, at)

    def arrive(self, group, ok=True):
        """Only the wanted blocks are written. A failed transfer leaves rubbish in them."""
        length = len(group.prompt_ids)
        for index, first, block_ids in self.wanted.pop(group):
            cache = self.caches[index]
            places = cache.live(length)[first:]
            assert block_ids == group.trunk.tables[index][places.start : places.stop]
            for block_id in block_ids:
                self.blocks[index, block_id].clear()
            self.write(index, group.trunk, range(places.start * cache.span, length) if ok else ())
        self.scheduler.end_import(group, ok)

    def step(self):
        step = self.scheduler.schedule()
        self.wanted |= {fetch.group: fetch.wanted for fetch in step.reservations}
        for index, source, target in step.copies:
            self.blocks[index, target] = self.blocks[index, source].copy()
        pieces = [(work.group, *piece) for work in step.works for piece in work.stops]
        for index, cache in enumerate(self.caches):
            for _, sequence, stop in pieces:
                self.check(index, sequence, sequence.num_computed, sequence.num_computed)
                self.write(index, sequence, range(sequence.num_computed, stop))
            for _, sequence, stop in pieces:
                self.check(index, sequence, stop if cache.kind == "state" else sequence.num_computed, stop)
        for work in step.works:
            for sequence, stop in work.stops:
                self.computed[work.group.job_id] += stop - sequence.num_computed
                self.scheduler.advance(work.group, sequence, stop)
            self.update(work)
        return step

    @property
    def num_in_use(self):
        return sum(pool.num_in_use for pool in self.scheduler.tables.pools)

    def update(self, work):
        group = work.group
        scheduler = self.scheduler
        if group.trunk and not group.trunk.num_uncomputed:
            group.sequences = group.sequences or [Sequence([*group.prompt_ids, 0])]
            scheduler.fork(group)
        elif work.samples and len(group.sequences[0].token_ids) >= self.lengths[group.job_id] - 1:
            scheduler.remove(group)
            self.finished.append(group.job_id)
        elif work.samples and group.has_beams:
            width = len(group.sequences)
            scheduler.replace_beams(group, [(self.rng.randrange(width), self.rng.randrange(3)) for _ in range(width)])
        elif work.samples:
            group.sequences[0].token_ids.append(self.rng.randrange(3))

    def drain(self):
        for _ in range(10_000):
            if not self.step().works:
                break
        assert (self.scheduler.running, self.scheduler.waiting, self.num_in_use) == ([], [], 0)


CACHES = {
    "full": [13],
    "window": [Cache("window", SIZE, 20, 9)],
    "full-and-window": [13, Cache("window", SIZE, 20, 9)],
    "two-windows": [Cache("window", SIZE, 32, 9), Cache("window", SIZE, 3, 6)],
    "full-and-state": [13, Cache("state", 2 * SIZE, 1, 8)],
    "few-states": [40, Cache("state", 2 * SIZE, 1, 5)],
    "compressed": [
        Cache("entries", SIZE, ALL, 13),
        Cache("entries", 2 * SIZE, ALL, 8),
        Cache("window", SIZE, 20, 9),
        Cache("unpooled", SIZE, 4, 6),
        Cache("unpooled", 2 * SIZE, 0, 4),
    ],
}


@pytest.mark.parametrize("caches", CACHES)
def test_any_mix_reads_only_its_own_kv_and_drains(caches):
    assert sum(preemptions_in_a_mix(caches, seed) > 0 for seed in range(12)) > 8


def preemptions_in_a_mix(caches, seed):
    rng = random.Random(seed)
    run = Simulation(*CACHES[caches], max_num_tokens=rng.choice([1, 7, 64]), enable_prefix_caching=seed % 3 > 0)
    stems = [[rng.randrange(9) for _ in range(40)] for _ in range(3)]
    for _ in range(400):
        if rng.random() < 0.15:
            prompt = rng.choice(stems)[: rng.choice([1, 16, 17, 32, 40])]
            run.add(prompt, rng.choice([2, 20, 36]), rng.choice([1, 3]), rng.random() < 0.3, rng.random() < 0.5)
        groups = run.scheduler.running + run.scheduler.waiting
        if groups and rng.random() < 0.02:
            run.scheduler.remove(rng.choice(groups))
        for group in list(run.scheduler.running):
            if group.status is GroupStatus.IMPORTING and rng.random() < 0.3:
                run.arrive(group, ok=rng.random() < 0.8)
        run.step()
    while run.scheduler.running or run.scheduler.waiting:
        for group in [each for each in run.scheduler.running if each.status is GroupStatus.IMPORTING]:
            run.arrive(group)
        step = run.step()
        assert step.works or step.reservations, "stuck"
    assert run.num_in_use == 0
    return run.scheduler.num_preemptions


def test_the_oldest_is_never_preempted_and_the_preempted_go_before_new_requests():
    run = Simulation(6, enable_prefix_caching=False)
    for _ in range(3):
        run.add([5] * 20, 70)
    while not run.scheduler.num_preemptions:
        run.step()
    run.add([6], 70)
    run.drain()
    assert run.finished == [0, 1, 2, 3]
    assert run.computed[0] == 89 < run.computed[2]


def test_blocks_in_transfer_are_not_preempted():
    run = Simulation(5)
    run.add([5] * 15, 60)
    run.step()
    fetching = run.add([6] * 20, 5, remote=True)
    while run.step().works:
        pass
    assert (fetching.status, run.scheduler.num_preemptions, run.finished) == (GroupStatus.IMPORTING, 0, [])
    run.arrive(fetching)
    run.drain()


def test_choices_that_are_yet_to_come_count_towards_the_batch_size():
    scheduler = Scheduler((full(100),), EngineConfig(max_batch_size=8))
    for job_id in range(3):
        scheduler.add(SequenceGroup(job_id, [job_id], [], width=4))
    assert len(scheduler.schedule().works) == 2


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    run = Simulation(100, max_num_tokens=32)
    run.add([1] * 1000, 2)
    run.step()
    run.add([2] * 10, 2)
    run.step()
    assert run.computed[1] == 10


def test_short_prompts_do_not_starve_a_long_one():
    run = Simulation(500, max_num_tokens=32, enable_prefix_caching=False)
    run.add([1] * 160, 2)
    for _ in range(10):
        run.add([2] * 20, 2)
        run.add([3] * 20, 2)
        run.step()
    assert run.computed[0] == 160


def test_prompts_that_arrive_together_compute_most_of_a_shared_prefix_once():
    run = Simulation(100, max_num_tokens=32)
    for last in range(4):
        run.add([1] * 160 + [last], 2)
    run.drain()
    assert sum(run.computed.values()) < 160 + 4 * 2 + 1


@pytest.mark.parametrize(("length", "salt", "cached"), [(48, None, 32), (49, None, 48), (49, "other", 0)])
def test_a_repeated_prompt_is_cached_but_for_its_last_token(length, salt, cached):
    run = Simulation(100)
    run.add([1] * length, 2)
    run.drain()
    run.add([1] * length, 2, salt=salt)
    run.drain()
    assert run.computed[1] == length + 1 - cached


def test_the_least_recently_used_blocks_go_first_and_ends_before_starts():
    pool = BlockPool(4)
    held = {}
    for name in (b"a", b"b"):
        held[name] = [pool.allocate(), pool.allocate()]
        for index, block_id in enumerate(held[name]):
            pool.cache(block_id, name * (index + 1))
        pool.release(held[name])
    pool.hold(pool.find([b"a", b"aa"]))
    pool.release(held[b"a"])
    pool.take_changes()
    assert [pool.allocate() for _ in range(3)] == [held[b"b"][1], held[b"b"][0], held[b"a"][1]]
    assert pool.take_changes() == {b"bb": False, b"b": False, b"aa": False}
    assert pool.find([b"a", b"aa"]) == held[b"a"][:1]


def test_a_prompt_of_higher_priority_is_read_before_an_older_and_shorter_one():
    scheduler = Scheduler((full(64),), EngineConfig(max_num_tokens=32))
    scheduler.add(SequenceGroup(0, [1] * 40, []))
    scheduler.add(urgent := SequenceGroup(1, [2] * 90, [], priority=-1))
    assert [(work.group, work.stops[0][1]) for work in scheduler.schedule().works] == [(urgent, 32)]


@pytest.mark.parametrize("cache", [Cache("window", SIZE, 47, 4), Cache("state", 2 * SIZE, 1, 1)], ids=str)
def test_a_sequence_of_any_length_runs_in_the_blocks_that_it_cannot_do_without(cache):
    run = Simulation(cache)
    run.add([1] * 500, 500)
    run.drain()
    assert run.computed[0] == 999


def test_a_follow_up_turn_goes_on_from_the_last_snapshot_that_it_shares():
    run = Simulation(100, Cache("state", 8 * SIZE, 1, 6))
    run.add([1] * 700, 400)
    run.drain()
    run.add([1] * 690 + [2] * 50, 2)
    run.drain()
    assert run.computed[1] == 741 - 640


@pytest.fixture(params=[Cache("state", 2 * SIZE, 1, 16), Cache("window", SIZE, 31, 32)], ids=lambda cache: cache.kind)
def warm(request):
    """Runs a request on pools that earlier ones have filled. Returns how many tokens were computed, and all of them."""
    run = Simulation(128, request.param)

    def serve(prompt, new_tokens=1):
        group = run.add(prompt, new_tokens)
        run.drain()
        return run.computed[group.job_id], group.sequences[0].token_ids

    for index in range(20):
        serve([1000 + index] * 100)
    return serve


def test_a_common_start_is_found_in_full_pools(warm):
    computed = [warm([1] * 320 + [index] * 500)[0] for index in range(2, 6)]
    assert computed[2:] == [501] * 2


def test_the_end_of_a_reply_outlasts_another_request_in_full_pools(warm):
    _, token_ids = warm([1] * 50, 400)
    warm([2] * 500)
    assert warm([*token_ids, 3])[0] <= 2 * SIZE + 1


def test_looking_ahead_preempts_nothing():
    run = Simulation(4)
    older, younger = (run.add([index] * 31, 9) for index in (1, 2))
    run.step()
    run.step()
    assert run.scheduler.schedule(may_preempt=False).is_starved and younger.status is GroupStatus.RUNNING
    assert [work.group for work in run.scheduler.schedule().works] == [older] and younger.status is GroupStatus.WAITING
