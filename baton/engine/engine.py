"""The engine's loop. A step is schedule, execute, update.

One thread runs it, and alone touches the scheduler and the pool. Other threads post commands, which
run between steps, so a block is never freed while a step uses it.
"""

import itertools
import logging
import threading
from collections import Counter
from collections.abc import Callable
from queue import Empty, SimpleQueue

from baton.config import EngineConfig
from baton.engine.blocks import BlockPool
from baton.engine.job import Event, Job, Reserved
from baton.engine.models.runner import Runner
from baton.engine.sampling.sampler import Sampler
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Group, State
from baton.engine.speculation.drafters import Drafter
from baton.engine.tasks import Task, add_drafts, make_chunks
from baton.engine.update import Updater, live_sequences
from baton.errors import StepError

logger = logging.getLogger(__name__)

_COUNTERS = (
    "steps",
    "prompt_tokens_computed",
    "prompt_tokens_cached",
    "tokens_generated",
    "drafts_proposed",
    "drafts_accepted",
    "logits_copies",
)
_QUIET_S = 0.1  # idle for this long, the worker is past any handoff that chores could slow down

Command = Callable[[], None] | None  # None stops the loop
# Takes each job's new events, and the cache's changes.
Deliver = Callable[[dict[Job, list[Event]], dict[bytes, bool]], object]


class Engine:
    def __init__(self, runner: Runner, sampler: Sampler, drafter: Drafter | None, config: EngineConfig) -> None:
        assert config.kv_blocks
        self.runner, self._drafter, self._config = runner, drafter, config
        self._scheduler = Scheduler(BlockPool(config.kv_blocks), config)
        self._counters = Counter(dict.fromkeys(_COUNTERS, 0))
        self._updater = Updater(self._scheduler, runner, sampler, config, self._counters)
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
        self._commands.put(lambda: self._add(job))

    def fetched(self, job: Job, arrived: bool) -> None:
        self._commands.put(lambda: self._fetched(job, arrived))

    def abort(self, job: Job) -> None:
        """Nothing may be writing to the job's reserved blocks any more."""
        self._commands.put(lambda: self._updater.end(job))

    def crash(self, error: BaseException) -> None:
        """End the loop as if it had raised `error`."""

        def fail() -> None:
            raise error

        self._commands.put(fail)

    def figures(self) -> dict[str, int]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "blocks": pool.num_blocks,
            "blocks_in_use": pool.num_in_use,
            "blocks_cached": pool.num_cached,
            "preemptions": scheduler.num_preemptions,
            **self._counters,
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
        step, updater = self._scheduler.schedule(), self._updater
        for source, target in step.copies:
            self.runner.copy_block(source, target)
            if self._drafter:
                self._drafter.copy_block(source, target)
        for group in step.fetches:
            assert group.trunk
            missing = self._scheduler.missing_blocks(group)
            reserved = Reserved(missing.start, [group.trunk.block_ids[index] for index in missing])
            updater.emit(updater.jobs[group.job_id], [reserved])
        tasks = [Task(updater.jobs[work.group.job_id], work) for work in step.works]

        # The last step's events leave only now, so that they are sent while this step computes
        # and do not compete for the GIL with preparing it.
        events, changes, updater.outbox = updater.outbox, self._scheduler.pool.take_changes(), {}
        if events or changes:
            deliver(events, changes)
        if tasks:
            self._execute(tasks)
        return bool(tasks)

    def _execute(self, tasks: list[Task]) -> None:
        try:
            if self._drafter:
                add_drafts(tasks, self._drafter, self._scheduler, self._config)
            chunks = make_chunks(tasks)
            self._counters["steps"] += bool(chunks)
            self._updater.update(tasks, self.runner.forward(chunks) if chunks else None)
        except Exception as error:  # fail the requests of this step, and keep serving the others
            logger.exception("request %s: a step failed", ", ".join({task.job.request.id for task in tasks}))
            for task in tasks:
                self._updater.end(task.job, StepError(f"a step failed: {error!r}"))

    def _add(self, job: Job) -> None:
        prompt_ids, params, search = job.request.prompt_ids, job.request.params, job.search
        sequences = live_sequences(prompt_ids, search) if search and search.started else []
        reuse = bool(sequences) or not params.scores_prompt
        self._updater.jobs[job.id] = job
        self._scheduler.add(
            Group(
                job.id,
                prompt_ids,
                sequences,
                params.width,
                params.use_beam_search,
                job.remote,
                reuse,
                params.cache_salt,
                params.priority,
            )
        )

    def _fetched(self, job: Job, arrived: bool) -> None:
        for group in list(self._scheduler.groups_of(job.id)):
            if group.state is State.FETCHING:
                self._scheduler.fetched(group, arrived)
