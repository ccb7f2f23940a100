"""One step of the model, in three calls.

1. `launch` turns the scheduler's work into chunks, and gives them to the runner.
2. `draw` records the KV that the step writes, and queues its sampling.
3. `collect` reads the tokens, has them judged, and turns them into events. Only this call waits for the device, unless
   a prompt is scored.

Between `draw` and `collect`, `look_ahead` lets the next step be launched on tokens that only the device has yet. That
step's own `draw` comes after this `collect`, so penalties and grammars always see every token.

A worker with stages has several steps under way (`pipelining.py`). In place of `launch`, it calls `lay_out`, sends the
chunks, and calls `record_sent`.

Tokens are drawn in rounds. The first round takes one row of every sequence. Each later round takes the row of the draft
that the last token turned out to be. So a drafted token meets the same penalties, grammar, random number and stop
criteria as any other.

All outputs other than tokens come from a job's collectors (`collectors.py`), and beams from `beams.py`.
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from baton.engine.core.drafting import DRAFT_COUNTERS, Drafting, Tree
from baton.engine.core.jobs import BlocksReady, Job, Jobs, LeaseKind, Prefilled, PromptComputed, live_sequences
from baton.engine.core.scheduler import GroupStatus, Scheduler, SequenceGroup, Work
from baton.engine.core.tables import Sequence
from baton.engine.runner import Chunk, Rows, Runner
from baton.engine.sampling.sampler import Draw, Drawing, Drawn, Sampler
from baton.errors import BatonError
from baton.outputs import Sample
from baton.requests.beams import BeamSearch
from baton.requests.choices import IndependentChoices

COUNTERS = (
    "steps",
    "steps_overlapped",
    "busy_us",
    "prompts_read",
    "prompt_tokens_computed",
    "prompt_tokens_cached",
    "tokens_generated",
    *DRAFT_COUNTERS,
    "logits_copies",
)
# Each step compares every group's status several times, and Python 3.11 is slow to find a member of an enum.
_DRAWING = GroupStatus.DRAWING
_ENDED = GroupStatus.ENDED


@dataclass(slots=True)
class _Entry:
    """One group in a launched step."""

    job: Job
    group: SequenceGroup
    work: Work
    rows: range  # of the step's logits
    tree: Tree | None  # its drafts
    row: int = 0  # the row that the current round draws from
    first_draw: int = 0  # where its draws start among those of the current round
    ends_trunk: bool = False


class _Round(NamedTuple):
    entries: list[_Entry]
    drawing: Drawing


class PendingTokens(NamedTuple):
    """The tokens of a step that has not been collected."""

    token_ids: list[Rows]  # on the device
    draws: dict[Sequence, int]  # the index of each sequence's token among them


@dataclass
class Step:
    """A step that has been launched."""

    works: list[Work]
    entries: list[_Entry]
    chunks: list[Chunk]
    has_drafts: bool
    launched_at: float | None  # set if its time says what a decoding step costs
    logits: Rows = None  # a step that was sent gets them once it has come through the stages
    was_sent: bool = False
    # `draw` fills in the rest.
    first_round: _Round | None = None
    beam_entries: list[_Entry] = field(default_factory=list)
    reads_logits: bool = False  # true if `collect` needs the logits


class Stepper:
    """Runs the steps. It owns no requests and no blocks, and moves on those of `Jobs` and the scheduler.

    Only the engine's loop calls it.
    """

    def __init__(
        self,
        *,
        scheduler: Scheduler,
        jobs: Jobs,
        runner: Runner,
        sampler: Sampler,
        drafting: Drafting | None,
        counters: Counter[str],
    ) -> None:
        self._scheduler = scheduler
        self._jobs = jobs
        self._runner = runner
        self._sampler = sampler
        self._drafting = drafting
        self._counters = counters

    def launch(self, works: list[Work], pending: PendingTokens | None = None) -> Step:
        """Start the model on a step. If the last step has not been collected, `pending` has its tokens."""
        step = self.lay_out(works, pending, is_overlapped=pending is not None)
        if step.chunks:
            step.logits = self._runner.forward(step.chunks, pending.token_ids if pending else ())
        return step

    def record_sent(self, step: Step) -> None:
        """Record the KV that a step in a pipeline writes. The groups that need its results wait for `draw`."""
        step.was_sent = True
        for entry in step.entries:
            self._record(entry)
            if entry.work.samples or entry.ends_trunk:
                entry.group.status = _DRAWING

    def lay_out(self, works: list[Work], pending: PendingTokens | None, is_overlapped: bool) -> Step:
        """Turn works and their drafts into chunks. The step `is_overlapped` if another has not been collected."""
        trees = self._drafting.propose(works, is_ahead=pending is not None) if self._drafting else {}
        chunks: list[Chunk] = []
        entries = []
        num_rows = 0
        only_decodes = True
        for work in works:
            group = work.group
            if group.trunk or not work.samples:
                only_decodes = False
            job = self._jobs.open[group.job_id]
            tree = trees.get(group)
            first_row = num_rows
            for sequence, stop in work.stops:
                start = sequence.num_computed
                if pending and sequence.num_pending:
                    chunk = Chunk([0], start, sequence.tables, 1, 0, None, group.adapter, pending.draws[sequence])
                else:
                    num_outputs = 1 if work.samples else 0
                    if job.collectors and not group.sequences:
                        num_outputs = max(num_outputs, *(each.num_prompt_rows(start, stop) for each in job.collectors))
                    token_ids = sequence.token_ids[start:stop]
                    chunk = Chunk(token_ids, start, sequence.tables, num_outputs, 0, None, group.adapter)
                chunks.append(group.images.add_to(chunk) if group.images else chunk)
                num_rows += chunk.num_outputs
            if tree:
                num_rows += tree.add_drafts(chunks)
            entries.append(_Entry(job, group, work, range(first_row, num_rows), tree))

        if chunks:
            self._counters["steps"] += 1
            self._counters["steps_overlapped"] += is_overlapped
        launched_at = time.perf_counter() if chunks and only_decodes and not pending else None
        return Step(works, entries, chunks, bool(trees), launched_at)

    def draw(self, step: Step) -> None:
        """Record the KV that a launched step writes, and queue the first round of its draws."""
        sampling = []
        for entry in step.entries:
            job = entry.job
            group = entry.group
            if group.status is _ENDED:
                continue
            if not step.was_sent:
                self._record(entry)
            elif entry.work.samples or entry.ends_trunk:
                group.status = GroupStatus.RUNNING
            if group.trunk:
                self._follow_trunk(step, entry)
            if not entry.work.samples:
                continue
            if group.has_beams:
                step.beam_entries.append(entry)
            else:
                sampling.append(entry)
            if group.has_beams or (job.collectors and any(each.reads_logits for each in job.collectors)):
                step.reads_logits = True
        step.first_round = self._start_round(step, sampling)

    def look_ahead(self, step: Step) -> PendingTokens | None:
        """Count a pending token for each sequence that goes on, so that the next step can be scheduled now.

        Return None if the next step has to wait: it would overwrite logits that are needed, or it drafts from tokens.
        """
        assert step.first_round
        if step.reads_logits or step.has_drafts or (self._drafting and self._drafting.wants_tokens(step.works)):
            return None
        draws = {}
        for entry in step.first_round.entries:
            group = entry.group
            if group.status is _ENDED:
                continue
            if group.sequences and len(group.sequences[0].token_ids) + 1 < entry.job.max_length:
                sequence = group.sequences[0]
                sequence.num_pending = 1
                draws[sequence] = entry.first_draw
            else:  # this is its first token or its last
                group.status = _DRAWING
        return PendingTokens(step.first_round.drawing.token_ids, draws)

    def collect(self, step: Step) -> None:
        """Wait for a step's tokens, and give them to their sequences."""
        assert step.first_round
        drawn = step.first_round.drawing.results()
        if self._drafting:
            self._drafting.note_step_read(len(step.works), step.chunks, step.launched_at)
        accepting = self._end_round(step, step.first_round.entries, drawn)
        while accepting:
            entries, drawing = self._start_round(step, accepting)
            accepting = self._end_round(step, entries, drawing.results())
        for entry in step.beam_entries:
            if entry.group.status is not _ENDED:
                try:
                    self._extend_beams(step, entry)
                except BatonError as error:
                    self._jobs.end(entry.job, error)

    def _record(self, entry: _Entry) -> None:
        """Record the KV that a group's chunks write, and offer it to an early reader."""
        job = entry.job
        for sequence, stop in entry.work.stops:
            if sequence.num_computed < job.num_prompt:
                count = min(stop, job.num_prompt) - sequence.num_computed
                job.num_computed += count
                self._counters["prompt_tokens_computed"] += count
            self._scheduler.advance(entry.group, sequence, stop)
        if (trunk := entry.group.trunk) is None:
            return
        entry.ends_trunk = not trunk.num_uncomputed
        lease = job.lease
        if lease and lease.kind is LeaseKind.EARLY and trunk.num_uncomputed:
            block_ids = self._scheduler.tables.lasting_blocks(trunk)
            if len(block_ids) > lease.num_ready:
                lease.num_ready = len(block_ids)
                self._jobs.emit(job, [BlocksReady(lease, block_ids, self._runner.fence())])

    def _follow_trunk(self, step: Step, entry: _Entry) -> None:
        """Fork a trunk that is computed, or give a prompt's logits to its collectors."""
        job = entry.job
        if entry.group.sequences:
            if entry.ends_trunk:
                self._scheduler.fork(entry.group)
        elif entry.rows:
            try:
                for collector in job.collectors:
                    self._jobs.emit(job, [*collector.after_prompt_rows(step.logits, entry.rows)])
            except BatonError as error:
                self._jobs.end(job, error)

    def _start_round(self, step: Step, entries: list[_Entry]) -> _Round:
        """Queue one draw for each choice, from the row after the drafts that it has accepted."""
        draws: list[Draw] = []
        started = []
        for entry in entries:
            group = entry.group
            if group.status is _ENDED:
                continue
            entry.first_draw = len(draws)
            try:
                if group.sequences:
                    entry.row = entry.rows[entry.tree.row if entry.tree else 0]
                    draw = entry.job.next_draw(group.sequences[0], entry.row)
                    draw.draft = entry.tree.draft_to_resolve() if entry.tree else None
                    draws.append(draw)
                else:
                    draws += entry.job.first_draws(entry.rows[-1])
            except BatonError as error:  # a grammar has failed
                self._jobs.end(entry.job, error)
            else:
                started.append(entry)
        return _Round(started, self._sampler.start(step.logits, draws))

    def _end_round(self, step: Step, entries: list[_Entry], drawn: Drawn) -> list[_Entry]:
        """Hand out a round's tokens. Return the entries whose token was a draft, so that they can draw another."""
        accepting = []
        num_generated = 0
        for entry in entries:
            group = entry.group
            if group.status is _ENDED:
                continue
            if group.status is _DRAWING:
                group.status = GroupStatus.RUNNING
            if not group.sequences:
                indices = range(entry.first_draw, entry.first_draw + group.width)
                if errors := [drawn.errors[index] for index in indices if index in drawn.errors]:
                    self._jobs.end(entry.job, errors[0])
                else:
                    self._end_prompt(step, entry, [drawn.sample(at, choice) for choice, at in enumerate(indices)])
            elif entry.first_draw in drawn.errors:
                self._jobs.end(entry.job, drawn.errors[entry.first_draw])
            else:
                num_generated += 1
                if self._extend_choice(step, entry, drawn):
                    accepting.append(entry)
        self._counters["tokens_generated"] += num_generated
        return accepting

    def _end_prompt(self, step: Step, entry: _Entry, first_tokens: list[Sample]) -> None:
        """Lease a computed prompt to another worker, or go on from it here."""
        job = entry.job
        group = entry.group
        assert group.trunk
        num_cached = max(job.num_prompt - job.num_computed, 0)
        if not (job.lease and job.lease.kind is LeaseKind.PREFIX):  # the context worker counts that prompt
            self._counters["prompts_read"] += 1
            self._counters["prompt_tokens_cached"] += num_cached
        for collector in job.collectors:
            self._jobs.emit(job, [*collector.after_prompt(group.trunk, step.logits, entry.rows[-1])])
        if job.lease:
            self._scheduler.lease(group)
            block_ids = self._scheduler.tables.live_blocks(group.trunk)
            self._jobs.emit(job, [Prefilled(job.lease, block_ids, first_tokens, num_cached)])
            return
        assert job.search
        self._jobs.emit(job, [PromptComputed(num_cached), *job.search.advance(first_tokens)])
        group.sequences = live_sequences(job.request, job.search)
        group.may_use_cache = True
        if group.sequences:
            self._scheduler.fork(group)
        else:
            self._jobs.end(job)

    def _extend_choice(self, step: Step, entry: _Entry, drawn: Drawn) -> bool:
        """Give a choice its next token. Return whether that was a checked draft, whose row is then valid too."""
        job = entry.job
        sequence = entry.group.sequences[0]
        choice = cast("IndependentChoices", job.search).choices[sequence.choice]
        token_id = drawn.token_ids[entry.first_draw]
        if scored := drawn.scored.get(entry.first_draw):
            delta = choice.accept(scored, job.criteria)
        else:
            delta = choice.add(token_id, job.criteria)
        for collector in job.collectors:
            self._jobs.emit(job, [*collector.after_token(sequence, step.logits, entry.row, delta)])
        self._jobs.emit(job, [delta])
        sequence.token_ids.append(token_id)
        sequence.num_pending = 0

        was_draft = False
        if self._drafting and entry.tree:
            was_draft = self._drafting.follow(entry.tree, entry.group)
        if not delta.finish:
            return was_draft
        if self._drafting:
            self._drafting.finish(job, sequence)
        self._scheduler.remove(entry.group)
        if not self._scheduler.groups_of(job.id):
            self._jobs.end(job)
        return False

    def _extend_beams(self, step: Step, entry: _Entry) -> None:
        job = entry.job
        group = entry.group
        assert job.beams
        if not group.sequences:
            self._end_prompt(step, entry, job.beams.first_candidates(step.logits, entry.rows[-1]))
            return
        search = cast(BeamSearch, job.search)
        reply = job.beams.advance(search, group.sequences, step.logits, entry.rows)
        self._counters["tokens_generated"] += len(group.sequences)
        if search.live:
            self._scheduler.replace_beams(group, [(beam.parents[-1], beam.token_ids[-1]) for beam in search.live])
        else:
            self._jobs.emit(job, [*reply])
            self._jobs.end(job)
