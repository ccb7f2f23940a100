"""One step: `launch` gives the scheduler's work to the model, and `collect` turns its logits into tokens and events.

Tokens are drawn in rounds. The first takes one row of every sequence, and each later one the next
row of those whose draft was right. So a drafted token meets the same penalties, grammar, random
number and stop criteria as any other.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from baton.config import EngineConfig
from baton.engine.core.jobs import Job, Jobs, Prefilled, PromptComputed
from baton.engine.core.logits import LogitsBuffers
from baton.engine.core.scheduler import Scheduler, SequenceGroup, Work
from baton.engine.runner import Chunk, Rows, Runner
from baton.engine.sampling.rejection import Draft
from baton.engine.sampling.sampler import Draw, Sampler
from baton.engine.speculation.drafters import Drafter, DraftRequest
from baton.engine.speculation.pace import Pace
from baton.errors import BatonError
from baton.outputs import LogitRows, PromptScores, Sample
from baton.requests.search import BeamSearch, Choices, num_candidates

# While a step is bound by reading the weights, more rows are nearly free. Past that, drafts do not pay.
_FREE_ROWS = 16
_FREE_GPU_ROWS = 64
_ROWS_PER_COPY = 64  # of a prompt's logits, which leave a GPU through pinned memory
_COUNTERS = (
    "steps",
    "prompt_tokens_computed",
    "prompt_tokens_cached",
    "tokens_generated",
    "drafts_proposed",
    "drafts_accepted",
    "logits_copies",
)


@dataclass(frozen=True)
class Step:
    """A step that has been launched."""

    works: list[Work]
    drafts: dict[SequenceGroup, list[Draft]]
    rows: dict[SequenceGroup, range]  # each group's, in `logits`
    logits: Rows


class Stepper:
    """Owns the sampler and the counters of work done. It moves the engine's jobs and scheduler on, in its thread."""

    def __init__(
        self,
        *,
        scheduler: Scheduler,
        jobs: Jobs,
        runner: Runner,
        sampler: Sampler,
        drafter: Drafter | None,
        config: EngineConfig,
    ) -> None:
        self._scheduler = scheduler
        self._jobs = jobs
        self._runner = runner
        self._sampler = sampler
        self._drafter = drafter
        self._config = config
        self.counters = Counter(dict.fromkeys(_COUNTERS, 0))
        self._buffers = LogitsBuffers(runner, self.counters)

    def launch(self, works: list[Work]) -> Step:
        drafts = self._propose(self._drafter, works) if self._drafter else {}
        chunks = []
        rows = {}
        num_rows = 0
        for group, pieces, samples in works:
            first_row = num_rows
            for sequence, stop in pieces:
                start = sequence.num_computed
                token_ids = sequence.token_ids[start:stop]
                num_outputs = int(samples)
                if group in drafts:
                    token_ids += [draft.token_id for draft in drafts[group]]
                    num_outputs += len(drafts[group])
                elif not group.sequences and (job := self._jobs.of(group)).request.params.scores_prompt:
                    num_outputs = max(stop - max(start, job.num_scored), 0)
                chunks.append(Chunk(token_ids, start, sequence.block_ids, num_outputs))
                num_rows += num_outputs
            rows[group] = range(first_row, num_rows)
        self.counters["steps"] += bool(chunks)
        return Step(works, drafts, rows, self._runner.forward(chunks) if chunks else None)

    def collect(self, step: Step) -> None:
        drawing = []
        for work in step.works:
            if not self._jobs.is_open(work.group.job_id):
                continue
            job = self._jobs.of(work.group)
            try:
                self._record(step, job, work)
                if work.samples and job.request.params.use_beam_search:
                    self._search_beams(step, job, work.group)
                elif work.samples:
                    drawing.append((job, work.group))
            except BatonError as error:
                self._jobs.end(job.id, error)
        num_accepted = 0
        while drawing:
            drawing = self._round(step, drawing, num_accepted)
            num_accepted += 1

    def _propose(self, drafter: Drafter, works: list[Work]) -> dict[SequenceGroup, list[Draft]]:
        decoding = [group for group, _, samples in works if samples and not (group.trunk or group.lockstep)]
        free_rows = _FREE_GPU_ROWS if self._config.device == "cuda" else _FREE_ROWS
        share = min(self._config.max_draft_len, free_rows // max(len(decoding), 1) - 1)
        requests = {}
        for group in decoding if share > 0 else ():
            job = self._jobs.of(group)
            (sequence,) = group.sequences
            assert job.criteria.max_tokens is not None
            room = len(job.request.prompt_ids) + job.criteria.max_tokens - len(sequence.token_ids) - 1
            wanted = min(job.paces.setdefault(sequence.choice, Pace()).wanted(), share, room)
            if count := self._scheduler.stretch(sequence, wanted):
                requests[group] = DraftRequest(job.request, sequence, count)
        return dict(zip(requests, drafter.propose(list(requests.values())), strict=True))

    def _record(self, step: Step, job: Job, work: Work) -> None:
        """Note the KV that the step wrote."""
        group = work.group
        num_prompt = len(job.request.prompt_ids)
        for sequence, stop in work.pieces:
            if sequence.num_computed < num_prompt:
                count = min(stop, num_prompt) - sequence.num_computed
                job.num_computed += count
                self.counters["prompt_tokens_computed"] += count
            self._scheduler.advance(group, sequence, stop)
        if group.trunk and group.sequences and not group.trunk.gap:
            self._scheduler.fork(group)
        elif not group.sequences and step.rows[group] and job.request.params.scores_prompt:
            self._score_prompt(job, step.logits, step.rows[group])

    def _score_prompt(self, job: Job, logits: Rows, rows: range) -> None:
        params = job.request.params
        position = job.num_scored
        job.num_scored += len(rows)
        for at in range(0, len(rows), _ROWS_PER_COPY) if params.return_context_logits else ():
            some = rows[at : at + _ROWS_PER_COPY]
            self._jobs.emit(job, [LogitRows(None, position + at, self._runner.to_host(logits[some.start : some.stop]))])
        following = job.request.prompt_ids[position + 1 : job.num_scored + 1]
        if params.prompt_logprobs is not None and following:
            samples = self._sampler.score(logits, rows.start, following, params.prompt_logprobs)
            logprobs = [sample.logprob for sample in samples if sample.logprob is not None]
            tops = [sample.top_logprobs for sample in samples if sample.top_logprobs is not None]
            self._jobs.emit(job, [PromptScores(position + 1, logprobs, tops)])

    def _draws(self, step: Step, job: Job, group: SequenceGroup, num_accepted: int = 0) -> list[Draw]:
        params = job.request.params
        rows = step.rows[group]
        if not group.sequences:  # every choice's first token comes from the prompt's last row
            edits = job.constraints.edits(job.request.prompt_ids) if job.constraints else None
            choices = range(1 if params.use_beam_search else params.width)
            return [Draw(rows[-1], params, choice, position=0, edits=edits) for choice in choices]
        drafts = step.drafts.get(group, ())
        rejecting = self._config.draft_acceptance == "rejection" and num_accepted < len(drafts)
        draft = drafts[num_accepted] if rejecting else None
        draws = []
        for row, sequence in enumerate(group.sequences, rows.start + num_accepted):
            constraints = job.constraints_of(sequence.choice)
            edits = constraints.edits(sequence.token_ids) if constraints else None
            position = len(sequence.token_ids) - len(job.request.prompt_ids)
            draws.append(Draw(row, params, sequence.choice, position, edits, draft))
        return draws

    def _round(
        self, step: Step, drawing: list[tuple[Job, SequenceGroup]], num_accepted: int
    ) -> list[tuple[Job, SequenceGroup]]:
        """Draw one token for each group, after its `num_accepted` right drafts. Returns those whose draft it was."""
        draws: list[Draw] = []
        spans = []
        for job, group in drawing:
            try:
                start = len(draws)
                draws += self._draws(step, job, group, num_accepted)
                spans.append((job, group, slice(start, len(draws))))
            except BatonError as error:
                self._jobs.end(job.id, error)
        results = self._sampler.sample(step.logits, draws)
        again = []
        for job, group, span in spans:
            samples = []
            for result in results[span]:
                if isinstance(result, Sample):
                    samples.append(result)
                else:
                    self._jobs.end(job.id, result)
            if not self._jobs.is_open(job.id):
                continue
            if not group.sequences:
                self._start(step, group, samples)
            elif self._extend(step, group, samples[0], num_accepted):
                again.append((job, group))
        return again

    def _start(self, step: Step, group: SequenceGroup, samples: list[Sample]) -> None:
        """The prompt is computed: hand it off, or go on from it here."""
        assert group.trunk
        job = self._jobs.of(group)
        params = job.request.params
        num_cached = max(len(job.request.prompt_ids) - job.num_computed, 0)
        self.counters["prompt_tokens_cached"] += num_cached
        if params.return_generation_logits:
            stop = step.rows[group].stop
            row = self._runner.to_host(step.logits[stop - 1 : stop])
            choices = range(params.n if params.use_beam_search else params.width)
            self._jobs.emit(job, [LogitRows(choice, 0, row) for choice in choices])
        if job.search is None:
            self._scheduler.hold(group)
            self._jobs.emit(job, [Prefilled(samples, group.trunk.block_ids.copy(), num_cached)])
            return
        self._jobs.emit(job, [PromptComputed(num_cached), *job.search.advance(samples)])
        group.sequences = job.live_sequences()
        group.reuse = True
        if group.sequences:
            self._scheduler.fork(group)
        else:
            self._jobs.end(job.id)

    def _extend(self, step: Step, group: SequenceGroup, sample: Sample, num_accepted: int) -> bool:
        """Give a choice its next token. Returns whether that was its draft, whose row is then valid too."""
        job = self._jobs.of(group)
        assert isinstance(job.search, Choices)
        (sequence,) = group.sequences
        (delta,) = job.search.advance([sample])
        self.counters["tokens_generated"] += 1
        if job.request.params.return_generation_logits:
            row = step.rows[group][num_accepted]
            rows = self._keep_rows(job, sequence.choice, step.logits[row : row + 1], last=delta.finish is not None)
            if rows is not None:
                self._jobs.emit(job, [LogitRows(sequence.choice, delta.position + 1 - len(rows), rows[:, 0])])
        self._jobs.emit(job, [delta])
        sequence.token_ids.append(sample.token_id)
        drafts = step.drafts.get(group, ())
        accepted = num_accepted < len(drafts) and drafts[num_accepted].token_id == sample.token_id
        if accepted:
            num_accepted += 1
            self._scheduler.advance(group, sequence, len(sequence.token_ids))
        if drafts and (delta.finish or not accepted):
            sequence.num_drafted = min(sequence.num_drafted, len(sequence.token_ids) - 1)
            job.paces[sequence.choice].record(len(drafts), num_accepted, self._config.max_draft_len)
            self.counters.update(drafts_proposed=len(drafts), drafts_accepted=num_accepted)
        if delta.finish:
            self._scheduler.remove(group)
            if not self._scheduler.groups_of(job.id):
                self._jobs.end(job.id)
        return accepted and not delta.finish

    def _search_beams(self, step: Step, job: Job, group: SequenceGroup) -> None:
        count = num_candidates(job.request.params, job.criteria)
        draws = self._draws(step, job, group)
        if not group.sequences:
            self._start(step, group, self._sampler.candidates(step.logits, draws, [0.0], count))
            return
        search = job.search
        assert isinstance(search, BeamSearch)
        scores = [beam.score for beam in search.live]
        candidates = self._sampler.candidates(step.logits, draws, scores, count, may_end=bool(search.finished))
        deltas = search.advance(candidates)
        self.counters["tokens_generated"] += len(scores)
        if job.request.params.return_generation_logits:
            own = step.rows[group]
            rows = self._keep_rows(job, 0, step.logits[own.start : own.stop], last=not search.live)
            job.beam_rows.extend(() if rows is None else rows)
        if search.live:
            self._scheduler.branch(group, [(beam.parents[-1], beam.token_ids[-1]) for beam in search.live])
            job.forks = {beam.index: job.forks[beam.parents[-1]].fork() for beam in search.live if job.forks}
            return
        for index, beam in enumerate(search.finished):
            if path := [beams[parent] for beams, parent in zip(job.beam_rows, beam.parents[1:], strict=False)]:
                self._jobs.emit(job, [LogitRows(index, 1, np.stack(path))])
        self._jobs.emit(job, deltas)
        self._jobs.end(job.id)

    def _keep_rows(self, job: Job, key: int, rows: Rows, last: bool) -> np.ndarray | None:
        """Keep one step's rows on the device. Returns the chunk that they complete, if any."""
        if key not in job.buffers:
            params = job.request.params
            assert job.criteria.max_tokens is not None
            chunk_size = min(params.logits_chunk_size or 1, job.criteria.max_tokens)
            width = params.width if params.use_beam_search else 1
            job.buffers[key] = self._buffers.new(chunk_size, width)
        buffer = job.buffers.pop(key) if last else job.buffers[key]
        buffer.add(rows)
        return buffer.flush() if buffer.full or last else None
