"""Drafters that compute a token at a time: a smaller model, or a head on the target's hidden states.

Each goes on from its own guess. The next likeliest tokens become leaves beside it, which cost the drafter nothing. Its
KV is in a cache of its own, which is neither shared nor handed off, so it catches up on a sequence once it is asked.
"""

import time
from bisect import bisect

import numpy as np

from baton.config import EngineConfig
from baton.engine.core.tables import Sequence
from baton.engine.runner import MAX_HEAD_ROWS, Chunk, Rows, Runner
from baton.engine.sampling.sampler import MAX_SLOTS, Draw, Sampler
from baton.engine.speculation.budget import Budget
from baton.engine.speculation.drafters import Drafter, DraftRequest
from baton.engine.speculation.tree import ROOT, Node
from baton.models.architecture import Fusion
from baton.outputs import Sample
from baton.params import SamplingParams

_STEPS = np.log([0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97]).tolist()  # between kinds
_LEAVES = 3  # beside each guess


class _TrainedDrafter(Drafter):
    _catch_up_tokens: int  # that it reads in one step, so that streams go on meanwhile

    def __init__(self, runner: Runner, sampler: Sampler, config: EngineConfig) -> None:
        self.caches = runner.caches[:1]  # the engine fills one table, which serves all of the runner's caches
        by_probability = np.exp([-4.2, *_STEPS]).tolist()
        self.priors = [*by_probability, *by_probability]  # of a guess, then of a leaf
        self._runner = runner
        self._sampler = sampler
        self._num_likeliest = min(config.max_draft_branches, 1 + _LEAVES)
        self._keeps_distributions = False
        self._token_ids: list[int] | None = None  # the target's, for each of its own
        self._step_s = 0.0
        self._token_s = 0.0  # to catch up on one
        self._rate = 0.5  # of its guesses, on average

    def copy_block(self, source: int, target: int) -> None:
        for cache in range(len(self._runner.caches)):
            self._runner.copy_block(cache, source, target)

    def close(self) -> None:
        self._runner.close()

    def propose(self, requests: list[DraftRequest], budget: Budget) -> list[list[Node]]:
        start = time.perf_counter()
        trees: list[list[Node]] = [[] for _ in requests]
        active, logits = self._catch_up(requests, budget)
        params = {index: self._params(requests[index].request.params) for index in active}
        tips = dict.fromkeys(active, ROOT)
        depth = 0
        spent_s = 0.0
        self.catch_up_s = time.perf_counter() - start
        while active:
            draws = [self._draw(row, requests[index], params[index], depth) for row, index in enumerate(active)]
            depth += 1
            going_on = {}
            for row, (index, sample) in enumerate(zip(active, self._sampler.sample(logits, draws), strict=True)):
                if isinstance(sample, Sample):
                    tips[index] = self._add(requests[index], trees[index], tips[index], sample, row)
                    if (
                        depth < requests[index].depth
                        and trees[index][tips[index]].chance * self._rate > budget.least_chance
                    ):
                        going_on[index] = row
            elapsed_s = time.perf_counter() - start
            if depth == 1:
                self._step_s = min(self._step_s or elapsed_s, elapsed_s)
                self.catch_up_s = elapsed_s - self._step_s
            else:
                self._step_s += 0.2 * (elapsed_s - self.catch_up_s - spent_s - self._step_s)
            spent_s = elapsed_s - self.catch_up_s
            chances = [node.chance for nodes in trees for node in nodes if node.chance > budget.least_chance]
            more = [trees[index][tips[index]].chance * self._rate for index in going_on]
            active = list(going_on) if budget.pays(chances, more, spent_s, self._step_s) else []
            if active:
                guesses = [(requests[index].sequence, trees[index][tips[index]].token_id) for index in active]
                logits = self._go_on(guesses, depth, list(going_on.values()))
        return trees

    def _catch_up(self, requests: list[DraftRequest], budget: Budget) -> tuple[list[int], Rows]:
        """Compute what it has not seen. Return the requests that are then up to date, and their logits."""
        unseen = []
        active = []
        num_left = self._catch_up_tokens
        for index, each in enumerate(requests[:MAX_SLOTS]):
            start = each.sequence.num_drafted
            length = self._length(each.sequence)
            stop = min(length, start + max(num_left, 2))
            if start < stop and not each.forced and budget.affords((length - start - 1) * self._token_s, each.room):
                unseen.append((each.sequence, range(start, stop), stop == length))
                each.sequence.num_drafted = stop
                if stop == length:
                    active.append(index)
                num_left -= stop - start
        began = time.perf_counter()
        logits = self._read(unseen) if unseen else None
        if num_left <= 0:  # on a GPU this is only the launch, which makes catching up look cheap
            self._token_s = (time.perf_counter() - began) / (self._catch_up_tokens - num_left)
        return active, logits

    @staticmethod
    def _draw(row: int, each: DraftRequest, params: SamplingParams, depth: int) -> Draw:
        position = len(each.sequence.token_ids) + depth - len(each.request.prompt_ids)
        return Draw(row, params, each.sequence.choice, position)

    def _add(self, each: DraftRequest, nodes: list[Node], parent: int, sample: Sample, slot: int) -> int:
        """Add a guess and its leaves, and return its index. Its kind does not depend on which token was drawn."""
        assert sample.top_logprobs
        kind = 1 + bisect(_STEPS, max(sample.top_logprobs.values()))
        tip = each.odds.add(nodes, parent, self._as_targets(sample.token_id), kind)
        self._rate += 0.02 * (each.odds.rates[kind] - self._rate)
        if self._keeps_distributions and not each.request.params.greedy:
            nodes[tip] = nodes[tip]._replace(probabilities=self._sampler.distribution(slot))
        for token_id, logprob in sample.top_logprobs.items() if self._num_likeliest > 1 else ():
            if token_id != sample.token_id:
                each.odds.add(nodes, parent, self._as_targets(token_id), 2 + len(_STEPS) + bisect(_STEPS, logprob))
        return tip

    def _compile_sampler(self, logits: Rows) -> None:
        self._sampler.sample(logits, [Draw(0, self._params(SamplingParams(seed=0)), 0, 0)])

    def _tables(self, sequence: Sequence) -> list[list[int]]:
        return sequence.tables[-1:] * len(self._runner.caches)

    def _first_chunk(self) -> Chunk:
        return Chunk([0], 0, [[0]] * len(self._runner.caches), 1)

    def _as_targets(self, token_id: int) -> int:
        return self._token_ids[token_id] if self._token_ids else token_id

    def _params(self, params: SamplingParams) -> SamplingParams:
        return params.unchecked(logprobs=self._num_likeliest, logprobs_mode="raw", best_of=None)

    def _length(self, sequence: Sequence) -> int:
        """Return how many rows of a sequence the drafter has computed once it is up to date."""
        raise NotImplementedError

    def _read(self, unseen: list[tuple[Sequence, range, bool]]) -> Rows:
        """Compute these rows, with logits for the last if the flag says so."""
        raise NotImplementedError

    def _go_on(self, guesses: list[tuple[Sequence, int]], depth: int, rows: list[int]) -> Rows:
        """Compute a row for each guess, which came from these rows of the last logits."""
        raise NotImplementedError


class ModelDrafter(_TrainedDrafter):
    """It draws with the target's random numbers, so the two agree more often than independent draws would."""

    _catch_up_tokens = 128

    def __init__(self, runner: Runner, sampler: Sampler, config: EngineConfig) -> None:
        super().__init__(runner, sampler, config)
        self._keeps_distributions = config.draft_acceptance == "rejection"

    def compile(self) -> None:
        self._compile_sampler(self._runner.forward([self._first_chunk()]))

    def _length(self, sequence: Sequence) -> int:
        return len(sequence.token_ids)

    def _read(self, unseen: list[tuple[Sequence, range, bool]]) -> Rows:
        return self._runner.forward(
            [
                Chunk(sequence.token_ids[rows.start : rows.stop], rows.start, self._tables(sequence), int(is_current))
                for sequence, rows, is_current in unseen
            ]
        )

    def _go_on(self, guesses: list[tuple[Sequence, int]], depth: int, rows: list[int]) -> Rows:
        return self._runner.forward(
            [Chunk([token_id], each.num_drafted + depth - 1, self._tables(each), 1) for each, token_id in guesses]
        )


class HeadDrafter(_TrainedDrafter):
    """Drafts with a head. Its row at a position has the target's taps there, and the token after.

    Taps are in one of the target's caches, so they cross a handoff, are found again and are recomputed like any KV.
    """

    _catch_up_tokens = MAX_HEAD_ROWS - 2 * MAX_SLOTS

    def __init__(self, runner: Runner, sampler: Sampler, config: EngineConfig, target: Runner, fusion: Fusion) -> None:
        super().__init__(runner, sampler, config)
        self._target = target
        self._span = config.block_size
        self._token_ids = np.frombuffer(fusion.token_ids, np.int32).tolist()
        self._greedy = SamplingParams(temperature=0, logprobs=self._num_likeliest, seed=0)
        self._states: Rows = None

    def compile(self) -> None:
        taps = self._target.read_taps(-1, [0], [0])
        self._compile_sampler(self._runner.predict([self._first_chunk()], taps, are_taps=True)[0])

    def _params(self, params: SamplingParams) -> SamplingParams:
        return self._greedy

    def _length(self, sequence: Sequence) -> int:
        length = len(sequence.token_ids) - 1
        return length if max(sequence.num_computed, sequence.num_checked) >= length else 0

    def _read(self, unseen: list[tuple[Sequence, range, bool]]) -> Rows:
        blocks = [sequence.tables[-2][at // self._span] for sequence, rows, _ in unseen for at in rows]
        taps = self._target.read_taps(-1, blocks, [at % self._span for _, rows, _ in unseen for at in rows])
        chunks = [
            Chunk(
                sequence.token_ids[rows.start + 1 : rows.stop + 1], rows.start, self._tables(sequence), int(is_current)
            )
            for sequence, rows, is_current in unseen
        ]
        logits, self._states = self._runner.predict(chunks, taps, are_taps=True)
        return logits

    def _go_on(self, guesses: list[tuple[Sequence, int]], depth: int, rows: list[int]) -> Rows:
        chunks = [Chunk([token_id], each.num_drafted + depth - 1, self._tables(each), 1) for each, token_id in guesses]
        logits, self._states = self._runner.predict(chunks, self._states[rows], are_taps=False)
        return logits
