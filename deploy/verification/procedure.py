"""Which trial runs on which cluster.

The clusters run one after the other, so no two need room at once.

1. The served cluster is the one that `baton serve` would start. It goes first, because its start refuses bad options
   and settles the device, the longest sequence and whether the cluster is split. It drafts, and it combines all paths.
2. The plain cluster has no drafts and small pools, and takes one path at a time. It starts split. Then its context
   worker is removed, and it gives the reference replies.
3. One more cluster for each other degree, and one for other stages, serves the same requests, if it fits the machine.

A model with a vision tower takes each path twice: with requests of text, and with chats that have images.

Replies are compared only at the end, when the reference is known.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from baton.config import ClusterConfig
from baton.deploy.deployment import Summary
from baton.deploy.fitting import fitted
from baton.deploy.verification import trials
from baton.deploy.verification.clusters import RunningCluster, Started, running
from baton.deploy.verification.configs import (
    keeps_kv_behind_the_pool,
    other_layouts,
    plain_config,
    served_config,
    unused_options,
)
from baton.deploy.verification.judging import REFERENCE, Outcome, Row, judge
from baton.deploy.verification.pictures import make_image_workload
from baton.deploy.verification.trials import RunTrial, Trial
from baton.deploy.verification.workload import Workload, make_workload
from baton.errors import BatonError, InvalidRequestError, StartupError
from baton.models.architecture import Architecture

_PATHS = REFERENCE, "batched", "split", "cached", "drafted", "preempted", "killed worker", "all at once"
_IMAGES = "images"


@dataclass(frozen=True)
class Report:
    rows: list[Row]
    notes: list[str]  # on what the rows do not cover
    summary: Summary  # of the served cluster


class _Suite:
    """One workload, and what has come of each path so far. There is one for text, and one for images."""

    def __init__(self, workload: Workload, skips: dict[str, str], say: Callable[[str], None]) -> None:
        self.workload = workload
        self._has_images = workload.greedy.has_images
        self._skips = skips
        self._say = say
        self._results: dict[str, Trial | Row] = {}

    def run(self, path: str, run_trial: RunTrial, cluster: RunningCluster) -> None:
        if path in self._skips:
            self.record(path, Outcome.SKIPPED, self._skips[path])
            return
        if run_trial is trials.killed:
            self._say(f"Checking: {self._name(path)}. Ray will report that the worker has died.")
        else:
            self._say(f"Checking: {self._name(path)}")
            run_trial = partial(trials.without_a_lost_worker, run_trial)
        if self._has_images:
            run_trial = partial(trials.with_encoded_tiles, run_trial)
        try:
            self._results[path] = run_trial(cluster, self.workload)
        except BatonError as error:
            if path == REFERENCE:  # nothing could be compared
                raise
            self.record(path, Outcome.ERROR, str(error))

    def record(self, path: str, outcome: Outcome, detail: str) -> None:
        """Record that a path has no trial."""
        self._results[path] = Row(path, outcome, detail)

    def rows(self, paths: Iterable[str]) -> list[Row]:
        rows = judge({path: self._results[path] for path in paths})
        return [replace(row, path=self._name(row.path)) for row in rows]

    def _name(self, path: str) -> str:
        return f"{_IMAGES}, {path}" if self._has_images else path


def verify(asked: ClusterConfig, prompt: str | None, say: Callable[[str], None]) -> Report:
    """Run every trial that applies to these options. `say` gets a line of progress before each."""

    def run(path: str, run_trial: RunTrial, cluster: RunningCluster) -> None:
        for suite in suites:
            suite.run(path, run_trial, cluster)

    say("Starting a cluster with your options")
    with running(served_config(asked)) as (cluster, served):
        summary = served.summary
        workloads, skipped = _workloads(cluster, served, asked, prompt)
        skips = partial(reasons_to_skip, asked, served.config, max_model_len=summary.max_model_len)
        suites = [_Suite(workload, skips(workload), say) for workload in workloads]
        run("drafted", trials.drafted, cluster)
        run("all at once", trials.all_at_once, cluster)

    say("Starting a cluster with small KV pools and no drafts")
    plain = plain_config(served.config, served.model, *workloads)
    for suite in suites:  # the trial of preemption has to overfill the pool that there really is
        suite.workload = replace(suite.workload, num_blocks=max(each.num_blocks for each in workloads))
    with running(plain) as (cluster, _):
        run("split", trials.split, cluster)
        if served.config.context:
            cluster.remove_context_workers()
        run(REFERENCE, trials.alone, cluster)
        run("batched", trials.batched, cluster)
        run("cached", trials.cached, cluster)
        run("preempted", trials.preempted, cluster)
        run("killed worker", trials.killed, cluster)

    layouts = other_layouts(plain, served.model)
    for path, config in layouts.items():
        _try_layout(path, config, served.model, suites, say)
    rows = [row for suite in suites for row in suite.rows([*_PATHS, *layouts])]
    return Report(rows + skipped, _notes(asked, workloads[0]), summary)


def _workloads(
    cluster: RunningCluster, served: Started, asked: ClusterConfig, prompt: str | None
) -> tuple[list[Workload], list[Row]]:
    """Make the workload of text, and one of images if there is a tower. A row says why if that is left out."""
    max_model_len = served.summary.max_model_len
    engine = next(worker.engine for worker in served.summary.workers if worker.member.role == "generation")
    of_text = make_workload(served.model, engine, max_model_len, asked.adapter_paths, prompt)
    if not served.model.tower:
        return [of_text], []
    try:
        return [of_text, make_image_workload(served.model, engine, max_model_len, cluster.count_tokens)], []
    except InvalidRequestError as error:  # the sequences are too short, or the model has no chat template
        return [of_text], [Row(_IMAGES, Outcome.SKIPPED, str(error))]


def _try_layout(
    path: str, config: ClusterConfig, model: Architecture, suites: list[_Suite], say: Callable[[str], None]
) -> None:
    def record(outcome: Outcome, detail: str) -> None:
        for suite in suites:
            suite.record(path, outcome, detail)

    try:
        fitted(config, model)
    except StartupError as error:
        record(Outcome.SKIPPED, str(error).partition(": ")[0])  # without its advice for serving
        return
    say(f"Starting a cluster for {path}")
    try:
        with running(config) as (cluster, _):
            for suite in suites:
                suite.run(path, partial(trials.in_layout, config.engine), cluster)
    except BatonError as error:
        record(Outcome.ERROR, str(error))


def reasons_to_skip(
    asked: ClusterConfig, served: ClusterConfig, workload: Workload, max_model_len: int
) -> dict[str, str]:
    """Return, for each path that a cluster with these options cannot be made to take, why not."""
    reasons = {}
    if not asked.context:
        reasons["split"] = "--context 0 runs unsplit"
    elif not served.context:
        reasons["split"] = "two copies of the model do not fit this machine, so it runs unsplit"
    if not served.engine.enable_prefix_caching:
        reasons["cached"] = "--no-enable-prefix-caching turns the cache off"
    elif not workload.cacheable:
        reasons["cached"] = f"sequences of {max_model_len} tokens are too short to be cached"
    if served.engine.speculation == "none":
        reasons["drafted"] = "--speculation none turns drafts off"
    if not workload.can_preempt:
        reasons["preempted"] = f"sequences of {max_model_len} tokens grow by too few blocks to force it"
    if not served.router.max_retries:
        reasons["killed worker"] = "--max-retries 0 turns recovery off"
    return reasons


def _notes(asked: ClusterConfig, workload: Workload) -> list[str]:
    notes = []
    if unused := unused_options(asked):
        notes.append(f"These options were not used: {', '.join(unused)}.")
    if keeps_kv_behind_the_pool(asked):
        notes.append("KV that is loaded from host memory or from disk was not checked, and no KV was written to disk.")
    if workload.unpassed_window:
        notes.append(f"No request was longer than the model's window of {workload.unpassed_window:,} tokens.")
    if length := workload.unpassed_choice:
        notes.append(f"No request reached the {length:,} tokens from which sparse attention has to choose among them.")
    return notes
