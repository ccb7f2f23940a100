"""The last third of a step: from logits to tokens, events and the scheduler's next state.

Tokens are drawn in rounds. The first takes one row of every sequence, and each later one the next
row of those whose draft was right. So a drafted token meets the same penalties, grammar, random
number and stop criteria as any other.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from baton.config import EngineConfig
from baton.engine.job import Ended, Event, Job, Prefilled, PromptComputed
from baton.engine.logits import LogitsBuffer
from baton.engine.models.runner import Rows, Runner
from baton.engine.sampling.sampler import Draw, Sampler
from baton.engine.scheduler import Scheduler
from baton.engine.search import BeamSearch, Choices, Search, num_candidates
from baton.engine.sequence import Sequence
from baton.engine.tasks import Task
from baton.errors import BatonError
from baton.outputs import LogitRows, PromptScores, Sample


def live_sequences(prompt_ids: list[int], search: Search) -> list[Sequence]:
    return [Sequence(prompt_ids + choice.token_ids, choice.index) for choice in search.live]


class Updater:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, sampler: Sampler, config: EngineConfig, counters: Counter[str]
    ) -> None:
        self._scheduler, self._runner, self._sampler = scheduler, runner, sampler
        self._config, self._counters = config, counters
        self.jobs: dict[int, Job] = {}
        self.outbox: dict[Job, list[Event]] = {}

    def emit(self, job: Job, events: Iterable[Event]) -> None:
        self.outbox.setdefault(job, []).extend(events)

    def end(self, job: Job, error: BatonError | None = None) -> None:
        """Free all that the job holds. It may have ended already."""
        if self.jobs.pop(job.id, None):
            for group in list(self._scheduler.groups_of(job.id)):
                self._scheduler.remove(group)
            self.emit(job, [Ended(error)])

    def update(self, tasks: list[Task], logits: Rows) -> None:
        drawing = []
        for task in tasks:
            if task.job.id in self.jobs:
                try:
                    self._record(task, logits)
                    if task.work.samples and task.job.request.params.use_beam_search:
                        self._search_beams(task, logits)
                    elif task.work.samples:
                        drawing.append(task)
                except BatonError as error:
                    self.end(task.job, error)
        while drawing:
            drawing = self._round(drawing, logits)

    def _record(self, task: Task, logits: Rows) -> None:
        """Note the KV that the step wrote."""
        group, num_prompt = task.work.group, len(task.job.request.prompt_ids)
        for sequence, stop in task.work.pieces:
            if sequence.num_computed < num_prompt:
                task.job.num_computed += (count := min(stop, num_prompt) - sequence.num_computed)
                self._counters["prompt_tokens_computed"] += count
            self._scheduler.advance(group, sequence, stop)
        if group.trunk and group.sequences and not group.trunk.gap:
            self._scheduler.fork(group)
        elif not group.sequences and task.num_rows and task.job.request.params.scores_prompt:
            self._score_prompt(task, logits)

    def _score_prompt(self, task: Task, logits: Rows) -> None:
        job, params, position = task.job, task.job.request.params, task.job.num_scored
        job.num_scored += task.num_rows
        if params.return_context_logits:
            rows = self._runner.to_host(logits[task.first_row : task.first_row + task.num_rows])
            self.emit(job, [LogitRows(None, position, rows)])
        following = job.request.prompt_ids[position + 1 : job.num_scored + 1]
        if params.prompt_logprobs is not None and following:
            samples = self._sampler.score(logits, task.first_row, following, params.prompt_logprobs)
            logprobs = [sample.logprob for sample in samples if sample.logprob is not None]
            tops = [sample.top_logprobs for sample in samples if sample.top_logprobs is not None]
            self.emit(job, [PromptScores(position + 1, logprobs, tops)])

    def _draws(self, task: Task) -> list[Draw]:
        job, group = task.job, task.work.group
        params, num_prompt = job.request.params, len(job.request.prompt_ids)
        if not group.sequences:  # every choice's first token comes from the prompt's last row
            edits = job.constraints.edits(job.request.prompt_ids) if job.constraints else None
            choices = range(1 if params.use_beam_search else params.width)
            return [Draw(task.first_row + task.num_rows - 1, params, choice, 0, edits) for choice in choices]
        rejecting = self._config.draft_acceptance == "rejection" and task.num_accepted < len(task.drafts)
        draft = task.drafts[task.num_accepted] if rejecting else None
        draws = []
        for row, sequence in enumerate(group.sequences, task.first_row + task.num_accepted):
            constraints = job.constraints_of(sequence.choice)
            edits = constraints.edits(sequence.token_ids) if constraints else None
            draws.append(Draw(row, params, sequence.choice, len(sequence.token_ids) - num_prompt, edits, draft))
        return draws

    def _round(self, tasks: list[Task], logits: Rows) -> list[Task]:
        """Draw one token for each task's sequences. Returns the tasks whose draft it was."""
        draws: list[Draw] = []
        spans = []
        for task in tasks:
            try:
                start = len(draws)
                draws += self._draws(task)
                spans.append((task, start, len(draws)))
            except BatonError as error:
                self.end(task.job, error)
        results, again = self._sampler.sample(logits, draws), []
        for task, start, stop in spans:
            samples = []
            for result in results[start:stop]:
                if isinstance(result, Sample):
                    samples.append(result)
                else:
                    self.end(task.job, result)
            if task.job.id not in self.jobs:
                continue
            if not task.work.group.sequences:
                self._start(task, samples, logits)
            elif self._extend(task, samples[0], logits):
                again.append(task)
        return again

    def _start(self, task: Task, samples: list[Sample], logits: Rows) -> None:
        """The prompt is computed: hand it off, or go on from it here."""
        job, group, params = task.job, task.work.group, task.job.request.params
        assert group.trunk
        num_cached = max(len(job.request.prompt_ids) - job.num_computed, 0)
        self._counters["prompt_tokens_cached"] += num_cached
        if params.return_generation_logits:
            stop = task.first_row + task.num_rows
            row = self._runner.to_host(logits[stop - 1 : stop])
            self.emit(job, [LogitRows(i, 0, row) for i in range(params.n if params.use_beam_search else params.width)])
        if job.search is None:
            self._scheduler.hold(group)
            self.emit(job, [Prefilled(samples, group.trunk.block_ids.copy(), num_cached)])
            return
        self.emit(job, [PromptComputed(num_cached), *job.search.advance(samples)])
        group.sequences, group.reuse = live_sequences(job.request.prompt_ids, job.search), True
        if group.sequences:
            self._scheduler.fork(group)
        else:
            self.end(job)

    def _extend(self, task: Task, sample: Sample, logits: Rows) -> bool:
        """Give a choice its next token. Returns whether that was its draft, whose row is then valid too."""
        job, group, search = task.job, task.work.group, task.job.search
        assert isinstance(search, Choices)
        (sequence,), (delta,) = group.sequences, search.advance([sample])
        self._counters["tokens_generated"] += 1
        if job.request.params.return_generation_logits:
            row = task.first_row + task.num_accepted
            rows = self._keep_rows(job, sequence.choice, logits[row : row + 1], last=delta.finish is not None)
            if rows is not None:
                self.emit(job, [LogitRows(sequence.choice, delta.position + 1 - len(rows), rows[:, 0])])
        self.emit(job, [delta])
        sequence.token_ids.append(sample.token_id)
        accepted = task.num_accepted < len(task.drafts) and task.drafts[task.num_accepted].token_id == sample.token_id
        if accepted:
            task.num_accepted += 1
            self._scheduler.advance(group, sequence, len(sequence.token_ids))
        if task.drafts and (delta.finish or not accepted):
            sequence.num_drafted = min(sequence.num_drafted, len(sequence.token_ids) - 1)
            job.paces[sequence.choice].record(len(task.drafts), task.num_accepted, self._config.max_draft_len)
            self._counters.update(drafts_proposed=len(task.drafts), drafts_accepted=task.num_accepted)
        if delta.finish:
            self._scheduler.remove(group)
            if not self._scheduler.groups_of(job.id):
                self.end(job)
        return accepted and not delta.finish

    def _search_beams(self, task: Task, logits: Rows) -> None:
        job, group, search = task.job, task.work.group, task.job.search
        count = num_candidates(job.request.params, job.criteria)
        if not group.sequences:
            self._start(task, self._sampler.candidates(logits, self._draws(task), [0.0], count), logits)
            return
        assert isinstance(search, BeamSearch)
        scores = [beam.score for beam in search.live]
        candidates = self._sampler.candidates(logits, self._draws(task), scores, count, bool(search.finished))
        deltas = search.advance(candidates)
        self._counters["tokens_generated"] += len(scores)
        if job.request.params.return_generation_logits:
            rows = self._keep_rows(job, 0, logits[task.first_row : task.first_row + task.num_rows], not search.live)
            job.beam_rows.extend(() if rows is None else rows)
        if search.live:
            self._scheduler.branch(group, [(beam.parents[-1], beam.token_ids[-1]) for beam in search.live])
            job.forks = {beam.index: job.forks[beam.parents[-1]].fork() for beam in search.live if job.forks}
            return
        for index, beam in enumerate(search.finished):
            if path := [step[parent] for step, parent in zip(job.beam_rows, beam.parents[1:], strict=False)]:
                self.emit(job, [LogitRows(index, 1, np.stack(path))])
        self.emit(job, deltas)
        self.end(job)

    def _keep_rows(self, job: Job, key: int, rows: Rows, last: bool) -> np.ndarray | None:
        """Keep one step's rows on the device. Returns the chunk that they complete, if any."""
        if key not in job.buffers:
            params = job.request.params
            assert job.criteria.max_tokens is not None
            chunk_size = min(params.logits_chunk_size or 1, job.criteria.max_tokens)
            width = params.width if params.use_beam_search else 1
            job.buffers[key] = LogitsBuffer(self._runner, chunk_size, width, self._counters)
        buffer = job.buffers[key]
        buffer.add(rows)
        return buffer.flush() if buffer.full or last else None
