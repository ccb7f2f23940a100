"""A model whose output can be computed by hand, in a backend that needs no compiled kernels.

Each cache gives a number, and the likeliest next token is their sum modulo 331:

    full     the sum of (position + 1) * token, over all tokens
    window   the same sum, over the last token and the `reach` before it
    state    starts at 0, and each token makes it (3 * state + token) % 331

So after [5, 7, 2], a full cache alone gives 5 + 14 + 6 = 25. The token `k` places after the likeliest has logit -k.

The runner reads those numbers back from its blocks, which start out full of rubbish. So a wrong table, copy, window,
state or transfer gives a wrong token. `next_token` computes the same from the tokens alone.
"""

import math
from collections import deque
from copy import deepcopy

import numpy as np
import pytest

from baton.config.arithmetic import Arithmetic
from baton.engine.backend import NativeBackend
from baton.engine.core.engine import Engine
from baton.engine.kv.cpu import CpuMover
from baton.engine.kv.traffic import Traffic
from baton.engine.runner import slot_copies
from baton.engine.sampling.sampler import Sampler
from baton.engine.speculation.drafters import Drafter
from baton.engine.speculation.tree import ROOT
from baton.models.caches import ALL, NO_BLOCK, Cache
from tests.support.models import VOCAB_SIZE
from tests.support.twins import TorchRoutines

MODULUS = 331
LOG_MASS = -math.log(1 - math.exp(-1))  # of the logits 0, -1, -2 and so on


def full(num_blocks):
    return Cache("full", 16, ALL, num_blocks)


def window(num_blocks):
    return Cache("window", 16, 20, num_blocks)


def state(num_blocks):
    return Cache("state", 32, 1, num_blocks)


def next_token(caches, token_ids):
    total = 0
    for cache in caches:
        if cache.kind == "state":
            value = 0
            for token_id in token_ids:
                value = (3 * value + token_id) % MODULUS
            total += value
        else:
            first = max(len(token_ids) - 1 - cache.reach, 0)
            total += sum((at + 1) * token_ids[at] for at in range(first, len(token_ids)))
    return total % MODULUS


def greedy_reply(caches, prompt, length):
    token_ids = list(prompt)
    for _ in range(length):
        token_ids.append(next_token(caches, token_ids))
    return token_ids[len(prompt) :]


def check_logprobs(caches, prompt, output):
    """Check that each token of a choice or a beam has the logprob that its own earlier tokens give it."""
    token_ids = output.token_ids
    ranks = [(each - next_token(caches, prompt + token_ids[:at])) % VOCAB_SIZE for at, each in enumerate(token_ids)]
    assert output.logprobs == pytest.approx([-rank - LOG_MASS for rank in ranks], abs=1e-4)


class HandRunner:
    fingerprint = kv_layout = "by-hand"

    def __init__(self, caches):
        self.caches = caches
        rubbish = np.random.default_rng(0)
        self.num_ranks = 1
        self.pools = [rubbish.integers(1, MODULUS, (each.num_blocks, each.span)).astype(np.float32) for each in caches]
        self.before_step = lambda chunks: None  # a test may stall or fail a step here

    def forward(self, chunks, drawn=()):
        self.before_step(chunks)
        ids = [token_id for batch in drawn for token_id in batch]
        chunks = [each if each.draw is None else each._replace(token_ids=[ids[each.draw]]) for each in chunks]
        assert all(token_id >= 0 for chunk in chunks for token_id in chunk.token_ids)
        totals = np.zeros(sum(chunk.num_outputs for chunk in chunks), np.int64)
        for index, cache in enumerate(self.caches):
            totals += np.array((self._recur if cache.kind == "state" else self._attend)(index, chunks), np.int64)
        return -((np.arange(VOCAB_SIZE) - totals[:, None] % MODULUS) % VOCAB_SIZE).astype(np.float32)

    def _slots(self, index, chunk, first, stop):
        places, slots = np.divmod(np.arange(first, stop), self.caches[index].span)
        blocks = np.array(chunk.tables[index])[places]
        assert NO_BLOCK not in blocks
        return blocks, slots

    def _attend(self, index, chunks):
        cache, pool = self.caches[index], self.pools[index]
        for chunk in chunks:
            stop = chunk.start + len(chunk.token_ids)
            pool[self._slots(index, chunk, chunk.start, stop)] = (np.arange(chunk.start, stop) + 1) * chunk.token_ids
        for source, target, first, stop in slot_copies(chunks, index, cache.span):
            pool[target, first:stop] = pool[source, first:stop]
        sums = []
        for chunk in chunks:
            stop = chunk.start + len(chunk.token_ids)
            for at in range(stop - chunk.num_outputs, stop):
                sums.append(pool[self._slots(index, chunk, max(at - cache.reach, 0), at + 1)].sum(dtype=np.int64))
        return sums

    def _recur(self, index, chunks):
        span, pool = self.caches[index].span, self.pools[index]
        outputs = []
        for chunk in chunks:
            table = chunk.tables[index]
            stop = chunk.start + len(chunk.token_ids)
            value = int(pool[table[(chunk.start - 1) // span], 0]) if chunk.start else 0
            for at, token_id in enumerate(chunk.token_ids, chunk.start):
                value = (3 * value + token_id) % MODULUS
                if at < stop - chunk.num_drafts:
                    pool[table[at // span], 0] = value
                if at >= stop - chunk.num_outputs:
                    outputs.append(value)
        return outputs

    def copy_block(self, cache, source, target):
        self.pools[cache][target] = self.pools[cache][source]

    def new_rows(self, num_rows):
        return np.zeros((num_rows, VOCAB_SIZE), np.float32)

    def to_host(self, rows):
        return rows.copy()

    def fence(self):
        return lambda: None

    def warm(self, first_unused):
        return False

    def rest(self):
        pass

    close = rest


class KnowingDrafter(Drafter):
    """Drafts the next three tokens rightly and a fourth wrongly. At odd lengths, a wrong first guess comes before."""

    def __init__(self, caches):
        self.priors = [0.9]
        self._model = caches

    def next_four(self, each):
        return greedy_reply(self._model, each.sequence.token_ids, 4)

    def propose(self, requests, budget):
        trees = [[] for _ in requests]
        for each, nodes in zip(requests, trees, strict=True):
            first, *others = self.next_four(each)
            others[-1] += 1
            if len(each.sequence.token_ids) % 2:
                each.odds.add(nodes, ROOT, first + 1, 1)
            parent = ROOT
            for token_id in [first, *others][: each.depth]:
                parent = each.odds.add(nodes, parent, token_id, 1)
        return trees


class HandPipeline(HandRunner):
    """Computes a step only when it is finished, as late as stages could. No test imports KV into it."""

    weights = None
    read_taps = predict = stage_weights = stage_adapter = drop_adapter = NotImplemented

    def __init__(self, caches, num_stages):
        super().__init__(caches)
        self.num_stages = num_stages
        self.steps = deque()
        self._copies = []

    @property
    def has_copies(self):
        return bool(self._copies)

    def copy_block(self, *copy):
        self._copies.append(copy)

    def send(self, chunks):
        self.steps.append((self._copies, deepcopy(chunks)))
        self._copies = []

    def finish(self):
        copies, chunks = self.steps.popleft()
        for copy in copies:
            super().copy_block(*copy)
        return self.forward(chunks) if chunks else None

    def abandon(self):
        pass


def hand_backend(model, config, caches, burst_hold=None):
    """Only the model's tokenizer and vocabulary are used. Any `speculation` gives a `KnowingDrafter`."""
    num_stages = config.pipeline_parallel_size
    runner = HandPipeline(caches, num_stages) if num_stages > 1 else HandRunner(caches)
    drafter = None if config.speculation == "none" else KnowingDrafter(caches)
    return backend_of(model, config, runner, drafter, burst_hold)


def backend_of(model, config, runner, drafter, burst_hold=None, image_encoder=None):
    engine = Engine(runner, Sampler(TorchRoutines()), drafter, config, burst_hold)
    movers = [CpuMover(pool, config, None) for pool in runner.pools]
    traffic = Traffic(runner, movers, config, Arithmetic(version=1), "127.0.0.1")
    return NativeBackend(model, config, engine, traffic, image_encoder=image_encoder)
