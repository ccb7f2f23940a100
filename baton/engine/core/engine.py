"""The engine's loop. Each turn runs the commands that have come, and then one step: schedule, launch, draw, collect.

One thread runs the loop, and only that thread touches the scheduler and the pools. With overlap, a turn launches the
next step before it collects the last, so a block can be freed while a step still uses it. That does no harm, because
the device takes later steps in order, and an import waits for the device.

With stages, a turn fills a `StepQueue` and finishes its oldest step. A freed block is safe there for the same reasons.
"""

import itertools
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue

import numpy as np

from baton.config import EngineConfig
from baton.engine.core.beams import BeamCollector
from baton.engine.core.blocks import CachedBlock
from baton.engine.core.collectors import LogitsBuffers, LogitsCollector, PromptScoreCollector, RoutesCollector
from baton.engine.core.drafting import Drafting
from baton.engine.core.jobs import Event, Job, Jobs, Reserved, live_sequences
from baton.engine.core.pace import Pace
from baton.engine.core.pipelining import StepQueue
from baton.engine.core.scheduler import Scheduler, Work
from baton.engine.core.step import COUNTERS, Step, Stepper
from baton.engine.runner import Fence, Pipeline, Runner
from baton.engine.sampling.sampler import Sampler
from baton.engine.speculation.drafters import Drafter
from baton.errors import BatonError, StepError, UnavailableError
from baton.requests.choices import Search
from baton.worker.cores import BurstHold

logger = logging.getLogger(__name__)

_QUIET_S = 0.1  # idle for this long, the worker is past any handoff that chores could slow down
_PROMPT_STEP_TOKENS = 32  # with fewer, a step's time says little about a prompt's

Command = Callable[[], None] | None  # None stops the loop
# Takes each job's new events, and the cache's changes.
Deliver = Callable[[dict[Job, list[Event]], dict[bytes, bool]], object]
# Takes blocks that are worth keeping, each with its cache, and what waits until they are written.
Keep = Callable[[list[tuple[int, CachedBlock]], Fence], object]


class Engine:
    """Owns the loop's thread, and through it the jobs, the scheduler and the model.

    The backend calls its public methods, from other threads. They post a command, or only read.
    """

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        drafter: Drafter | None,
        config: EngineConfig,
        burst_hold: BurstHold | None = None,
    ) -> None:
        self.runner = runner
        self._burst_hold = burst_hold
        self.caches = runner.caches + (drafter.caches if drafter else ())
        self._sampler = sampler
        self._drafter = drafter
        self._counters = Counter(dict.fromkeys(COUNTERS, 0))
        self._logits_buffers = LogitsBuffers(runner, self._counters)
        self._scheduler = Scheduler(self.caches, config)
        self._jobs = Jobs(self._scheduler)
        self._stepper = Stepper(
            scheduler=self._scheduler,
            jobs=self._jobs,
            runner=runner,
            sampler=sampler,
            drafting=Drafting(drafter, self._scheduler, self._jobs, config, self._counters) if drafter else None,
            counters=self._counters,
        )
        self._overlaps = config.overlaps
        self._ahead: Step | None = None  # the step that the last turn launched early
        self._queue: StepQueue | None = None
        if isinstance(runner, Pipeline):
            self._queue = StepQueue(runner, self._stepper, self._scheduler, self._counters)
        self._is_starved = False  # if so, the loop waits to see what has ended before it preempts anything
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._keep: Keep | None = None
        self._worth_keeping: list[tuple[int, CachedBlock]] = []
        self._prompt_pace = Pace()
        self.turn: int | None = None  # counts the loop's turns, for a watchdog; None while it waits for work

    @property
    def thread_id(self) -> int | None:
        return self._thread.native_id if self._thread else None

    @property
    def waits_for_stages(self) -> bool:
        return bool(self._queue and self._queue.is_waiting)

    @property
    def prompt_s_per_token(self) -> float | None:
        return self._prompt_pace.seconds_for(1) or None

    def report_blocks_to(self, keep: Keep) -> None:
        """Have the loop tell the tiers of blocks that are worth keeping. Call this before `start`."""
        self._keep = keep
        for index, pool in enumerate(self._scheduler.tables.pools):
            pool.on_worth_keeping = partial(self._note_block, index)

    def start(self, deliver: Deliver, on_crash: Callable[[], object]) -> None:
        def run() -> None:
            try:
                self._run(deliver)
            except BaseException:
                logger.exception("the engine's loop crashed")
                self.runner.rest()
                on_crash()
            finally:
                if self._queue:
                    self._queue.pipeline.abandon()

        self._thread = threading.Thread(target=run, name="baton-engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        if self._thread:
            self._thread.join()
        self.runner.close()
        if self._drafter:
            self._drafter.close()

    def submit(self, job: Job) -> None:
        self._commands.put(partial(self._add, job))

    def give_search(self, job: Job, search: Search) -> None:
        """Give a job that imports early its first tokens. Call this before `end_import`."""
        self._commands.put(partial(self._give_search, job, search))

    def mark_imported(self, job: Job, start: int, stop: int) -> None:
        """Say that the first cache's blocks for these tokens have come. They stay cached even if the rest does not."""
        self._commands.put(partial(self._mark_imported, job, start, stop))

    def end_import(self, job: Job, has_arrived: bool) -> None:
        """Let a job run. If its KV has not all arrived, the engine computes it."""
        self._commands.put(partial(self._end_import, job, has_arrived))

    def give_tile(self, job: Job, tile: int, embeddings: np.ndarray | BatonError) -> None:
        """Give a job the embeddings of a tile. An error in their place ends the job, if it still wants the tile."""
        self._commands.put(partial(self._give_tile, job, tile, embeddings))

    def abort(self, job: Job) -> None:
        """End a job, and free its blocks. No import may still be writing to them."""
        self._commands.put(partial(self._jobs.end, job))

    def between_steps(self, change: Callable[[], object]) -> Future[None]:
        """Make a change in the engine's thread. It may take long."""
        done: Future[None] = Future()

        def run() -> None:
            turn = self.turn
            self.turn = None  # so that the watchdog does not take the change for a stuck step
            try:
                while self._queue and not self._queue.is_empty:
                    self._finish_oldest(self._queue)
                change()
            except BaseException as error:
                done.set_exception(error if isinstance(error, Exception) else UnavailableError(str(error)))
                if not isinstance(error, Exception):
                    raise
            else:
                done.set_result(None)
            self.turn = turn

        self._commands.put(run)
        return done

    def forget_cached(self) -> Future[None]:
        def forget() -> None:
            for pool in self._scheduler.tables.pools:
                pool.forget_all()

        return self.between_steps(forget)

    def crash(self, error: BaseException) -> None:
        """End the loop as if it had raised `error`."""

        def fail() -> None:
            raise error

        self._commands.put(fail)

    def stats(self) -> dict[str, int]:
        scheduler = self._scheduler
        return {
            "ranks": self.runner.num_ranks,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            **scheduler.tables.stats(),
            "preemptions": scheduler.num_preemptions,
            **self._counters,
        }

    def _run(self, deliver: Deliver) -> None:
        is_busy = False
        for turn in itertools.count():
            commands = [] if is_busy else [self._idle()]
            self.turn = turn
            while not self._commands.empty():
                commands.append(self._commands.get())
            for command in commands:
                if command is None:
                    return
                command()
            num_before = self._counters["prompt_tokens_computed"]
            start = time.perf_counter()
            is_busy = self._step_in_stages(self._queue, deliver) if self._queue else self._step(deliver)
            elapsed_s = time.perf_counter() - start
            self._counters["busy_us"] += int(1e6 * elapsed_s)
            if not self._queue:
                self._note_pace(elapsed_s, self._counters["prompt_tokens_computed"] - num_before)

    def _note_pace(self, seconds: float, num_prompt_tokens: int) -> None:
        if self._keep and num_prompt_tokens >= _PROMPT_STEP_TOKENS:  # only the tiers ask how fast prompts are computed
            self._prompt_pace.note(seconds, num_prompt_tokens)

    def _idle(self) -> Command:
        """Lend the cores out, and wait for the next command."""
        self.turn = None
        self.runner.rest()
        try:
            return self._commands.get(timeout=_QUIET_S)
        except Empty:
            touched = [pool.num_touched for pool in self._scheduler.tables.pools]
            while self._commands.empty() and self.runner.warm(touched):
                pass
            return self._commands.get()

    def _step(self, deliver: Deliver) -> bool:
        """Run one step. Return whether the loop should go on without waiting for a command."""
        step = self._ahead
        self._ahead = None
        if step is None:
            works = self._schedule(may_preempt=True)
            self._report(deliver, self._held_handoffs(works))
            if not works:
                return self._break_deadlock()
            with self._failing(works):
                step = self._stepper.launch(works)
        if step is not None:
            self._finish(step, deliver)
        return True

    def _held_handoffs(self, works: list[Work]) -> list[Job]:
        """Return the jobs whose handoffs wait until these works are done. None waits for a step that decodes."""
        if not self._burst_hold:
            return []
        reads_only_prompts = works and all(work.group.trunk for work in works)
        finished = self._jobs.unsent_handoffs() if reads_only_prompts else []
        num_waiting = self._scheduler.num_short_prompts() if finished else 0
        return finished if self._burst_hold.holds(len(finished), num_waiting) else []

    def _step_in_stages(self, queue: StepQueue, deliver: Deliver) -> bool:
        """Do as `_step` does, with several steps under way."""
        while queue.has_room:
            if self._is_starved and not queue.is_empty:  # a group can be preempted only when it is in no step
                break
            works = self._schedule(may_preempt=queue.is_empty, max_decoding=queue.max_decoding())
            if not (works or queue.pipeline.has_copies):
                break
            step = None
            with self._failing(works):
                step = self._stepper.lay_out(works, None, is_overlapped=not queue.is_empty)
            if step:  # an error from here on ends the loop, or each later step would get another's logits
                queue.send(step)
        self._report(deliver)
        if queue.is_empty:
            return self._break_deadlock()
        self._finish_oldest(queue)
        return True

    def _finish_oldest(self, queue: StepQueue) -> None:
        step, num_prompt_tokens, seconds = queue.finish_oldest()
        self._note_pace(seconds, num_prompt_tokens)
        with self._failing(step.works):
            self._stepper.draw(step)
            self._stepper.collect(step)

    def _break_deadlock(self) -> bool:
        """Revoke the leases of cached prefixes, if requests lack room and nothing runs. Return whether any ended.

        Such a lease waits for a context worker to have room for its prompt. That worker's pool may be full of handoffs
        which wait for room here.
        """
        if self._is_starved or self._scheduler.waiting:
            return self._jobs.revoke_prefix_leases()
        return False

    def _finish(self, step: Step, deliver: Deliver) -> None:
        """Draw and collect a launched step. With overlap, launch the next one in between."""
        pending = None
        with self._failing(step.works):
            self._stepper.draw(step)
            if self._overlaps and not self._is_starved:
                pending = self._stepper.look_ahead(step)
        if pending and (works := self._schedule(may_preempt=False)):
            with self._failing(works):
                self._ahead = self._stepper.launch(works, pending)
        if self._overlaps:
            self._report(deliver)
        if step.first_round:
            with self._failing(step.works):
                self._stepper.collect(step)
        if self._ahead and any(work.group.trunk for work in step.works + self._ahead.works):
            self._report(deliver)  # a handoff is urgent, and a prompt can keep this thread for long

    def _schedule(self, may_preempt: bool, max_decoding: int = sys.maxsize) -> list[Work]:
        """Plan a step, and do all that must come before its launch."""
        schedule = self._scheduler.schedule(may_preempt, max_decoding)
        self._is_starved = schedule.is_starved
        for group in schedule.preempted:
            self._jobs.note_preempted(self._jobs.open[group.job_id])
        for cache, source, target in schedule.copies:
            if cache < len(self.runner.caches):
                self.runner.copy_block(cache, source, target)
            elif self._drafter:
                self._drafter.copy_block(source, target)
        for group, wanted, num_cached in schedule.reservations:
            self._jobs.emit(self._jobs.open[group.job_id], [Reserved(wanted, num_cached)])
        self._jobs.ask_for_tiles()
        return schedule.works

    def _report(self, deliver: Deliver, held: Collection[Job] = ()) -> None:
        """Deliver the events. The loop does so only when it is about to wait, so sending them has the GIL."""
        events = self._jobs.take_events(held)
        changes = self._scheduler.tables.take_changes()
        if events or changes:
            deliver(events, changes)
        if self._keep and self._worth_keeping:
            self._keep(self._worth_keeping, self.runner.fence())
            self._worth_keeping = []

    def _note_block(self, cache: int, block: CachedBlock) -> None:
        self._worth_keeping.append((cache, block))

    @contextmanager
    def _failing(self, works: list[Work]) -> Iterator[None]:
        """Let an error fail only the requests of these works. The others are still served."""
        try:
            yield
        except Exception as error:
            failed = {job for work in works if (job := self._jobs.open.get(work.group.job_id))}
            logger.exception("request %s: a step failed", ", ".join(job.request.id for job in failed))
            for job in failed:
                self._jobs.end(job, StepError(f"a step failed: {error!r}"))

    def _add(self, job: Job) -> None:
        """Open a job, with a collector for each kind of output that it asks for."""
        request = job.request
        params = request.params
        if params.scores_prompt:
            job.collectors.append(PromptScoreCollector(request, self.runner, self._sampler))
        if params.return_generation_logits:
            max_tokens = job.max_length - job.num_prompt
            job.collectors.append(LogitsCollector(request, max_tokens, self.runner, self._logits_buffers))
        if params.return_routed_experts:
            job.collectors.append(RoutesCollector(request, self.runner))
        if params.use_beam_search:
            job.beams = BeamCollector(request, job.criteria, job.constraints, self._sampler, self._logits_buffers)
        self._jobs.add(job)

    def _give_tile(self, job: Job, tile: int, embeddings: np.ndarray | BatonError) -> None:
        assert job.images
        if not isinstance(embeddings, BatonError):
            job.images.give(tile, embeddings)
        elif tile in job.images.wanted:
            self._jobs.end(job, embeddings)

    # A job has one group until its import has ended, and none if the job has ended first.

    def _give_search(self, job: Job, search: Search) -> None:
        job.search = search
        for group in self._scheduler.groups_of(job.id):
            group.sequences = live_sequences(job.request, search)

    def _mark_imported(self, job: Job, start: int, stop: int) -> None:
        for group in self._scheduler.groups_of(job.id):
            assert group.trunk
            self._scheduler.tables.cache_imported(group.trunk, start, stop)

    def _end_import(self, job: Job, has_arrived: bool) -> None:
        if groups := self._scheduler.groups_of(job.id):
            self._scheduler.end_import(groups[0], has_arrived)
