"""The engine's loop. A step is schedule, launch, collect.

One thread runs it, and alone touches the scheduler and the pool. Other threads post commands, which
run between steps, so a block is never freed while a step uses it.
"""

import itertools
import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from baton.config import EngineConfig
from baton.engine.core.blocks import BlockPool
from baton.engine.core.jobs import Event, Job, Jobs, Reserved
from baton.engine.core.scheduler import Scheduler, State, Work
from baton.engine.core.step import Stepper
from baton.engine.runner import Runner
from baton.engine.sampling.sampler import Sampler
from baton.engine.speculation.drafters import Drafter
from baton.errors import StepError

logger = logging.getLogger(__name__)

_QUIET_S = 0.1  # idle for this long, the worker is past any handoff that chores could slow down

Command = Callable[[], None] | None  # None stops the loop
# Takes each job's new events, and the cache's changes.
Deliver = Callable[[dict[Job, list[Event]], dict[bytes, bool]], object]


class Engine:
    """Owns the loop's thread, and through it the jobs, the scheduler and the model.

    Its public methods are for other threads: they post a command, or only read.
    """

    def __init__(self, runner: Runner, sampler: Sampler, drafter: Drafter | None, config: EngineConfig) -> None:
        assert config.kv_blocks
        self.runner = runner
        self._drafter = drafter
        self._scheduler = Scheduler(BlockPool(config.kv_blocks), config)
        self._jobs = Jobs(self._scheduler)
        self._stepper = Stepper(
            scheduler=self._scheduler, jobs=self._jobs, runner=runner, sampler=sampler, drafter=drafter, config=config
        )
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self.turn: int | None = None  # counts the loop's turns, for a watchdog; None while it waits for work

    @property
    def thread_id(self) -> int | None:
        return self._thread.native_id if self._thread else None

    def start(self, deliver: Deliver, on_crash: Callable[[], object]) -> None:
        def run() -> None:
            try:
                self._run(deliver)
            except BaseException:
                logger.exception("the engine's loop crashed")
                self.runner.rest()
                on_crash()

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
        self._commands.put(lambda: self._jobs.add(job))

    def fetched(self, job: Job, arrived: bool) -> None:
        self._commands.put(lambda: self._fetched(job, arrived))

    def abort(self, job: Job) -> None:
        """Nothing may be writing to the job's reserved blocks any more."""
        self._commands.put(lambda: self._jobs.end(job.id))

    def crash(self, error: BaseException) -> None:
        """End the loop as if it had raised `error`."""

        def fail() -> None:
            raise error

        self._commands.put(fail)

    def stats(self) -> dict[str, int]:
        scheduler = self._scheduler
        pool = self._scheduler.pool
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "blocks": pool.num_blocks,
            "blocks_in_use": pool.num_in_use,
            "blocks_cached": pool.num_cached,
            "preemptions": scheduler.num_preemptions,
            **self._stepper.counters,
        }

    def _run(self, deliver: Deliver) -> None:
        busy = False
        for turn in itertools.count():
            commands = [] if busy else [self._idle()]
            self.turn = turn
            while not self._commands.empty():
                commands.append(self._commands.get())
            for command in commands:
                if command is None:
                    return
                command()
            busy = self._step(deliver)

    def _idle(self) -> Command:
        """Lend the cores out, and wait for the next command."""
        self.turn = None
        self.runner.rest()
        try:
            return self._commands.get(timeout=_QUIET_S)
        except Empty:
            while self._commands.empty() and self.runner.warm(self._scheduler.pool.num_touched):
                pass
            return self._commands.get()

    def _step(self, deliver: Deliver) -> bool:
        """Returns whether there was anything to compute."""
        schedule = self._scheduler.schedule()
        for source, target in schedule.copies:
            self.runner.copy_block(source, target)
            if self._drafter:
                self._drafter.copy_block(source, target)
        for group in schedule.fetches:
            assert group.trunk
            missing = self._scheduler.missing_blocks(group)
            reserved = Reserved(missing.start, [group.trunk.block_ids[index] for index in missing])
            self._jobs.emit(self._jobs.of(group), [reserved])

        # The last step's events leave only now, so that they are sent while this step computes
        # and do not compete for the GIL with preparing it.
        events = self._jobs.take_events()
        changes = self._scheduler.pool.take_changes()
        if events or changes:
            deliver(events, changes)
        if schedule.works:
            self._compute(schedule.works)
        return bool(schedule.works)

    def _compute(self, works: list[Work]) -> None:
        try:
            self._stepper.collect(self._stepper.launch(works))
        except Exception as error:  # fail the requests of this step, and keep serving the others
            failed = {self._jobs.of(work.group) for work in works if self._jobs.is_open(work.group.job_id)}
            logger.exception("request %s: a step failed", ", ".join(job.request.id for job in failed))
            for job in failed:
                self._jobs.end(job.id, StepError(f"a step failed: {error!r}"))

    def _fetched(self, job: Job, arrived: bool) -> None:
        for group in list(self._scheduler.groups_of(job.id)):
            if group.state is State.FETCHING:
                self._scheduler.fetched(group, arrived)
