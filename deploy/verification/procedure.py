"""Which trial runs on which cluster.

The clusters run one after the other, so no two need room at once.

1. The served cluster is the one that `baton serve` would start. It goes first, because its start refuses bad options
   and settles the device, the longest sequence and whether the cluster is split. It drafts, and it combines all paths.
2. The plain cluster has no drafts and small pools, and takes one path at a time. It starts split. Then its context
   worker is removed, and it gives the reference replies.
3. One more cluster for each other degree, and one for other stages, serves the same requests, if it fits the machine.

Replies are compared only at the end, when the reference is known.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from baton.config import ClusterConfig
from baton.deploy.deployment import Summary
from baton.deploy.fitting import fitted
from baton.deploy.verification import trials
from baton.deploy.verification.clusters import RunningCluster, running
from baton.deploy.verification.configs import (
    keeps_kv_behind_the_pool,
    other_layouts,
    plain_config,
    served_config,
    unused_options,
)
from baton.deploy.verification.judging import REFERENCE, Outcome, Row, judge
from baton.deploy.verification.trials import RunTrial, Trial
from baton.deploy.verification.workload import Workload, make_workload
from baton.errors import BatonError, StartupError
from baton.models.architecture import Architecture

_PATHS = REFERENCE, "batched", "split", "cached", "drafted", "preempted", "killed worker", "all at once"


@dataclass(frozen=True)
class Report:
    rows: list[Row]
    notes: list[str]  # on what the rows do not cover
    summary: Summary  # of the served cluster


def verify(asked: ClusterConfig, prompt: str | None, say: Callable[[str], None]) -> Report:
    """Run every trial that applies to these options. `say` gets a line of progress before each."""
    results: dict[str, Trial | Row] = {}

    def run(path: str, run_trial: RunTrial, cluster: RunningCluster) -> None:
        if path in skips:
            results[path] = Row(path, Outcome.SKIPPED, skips[path])
            return
        try:
            if run_trial is trials.killed:
                say(f"Checking: {path}. Ray will report that the worker has died.")
                results[path] = run_trial(cluster, workload)
            else:
                say(f"Checking: {path}")
                results[path] = trials.without_a_lost_worker(run_trial, cluster, workload)
        except BatonError as error:
            if path == REFERENCE:  # nothing could be compared
                raise
            results[path] = Row(path, Outcome.ERROR, str(error))

    say("Starting a cluster with your options")
    with running(served_config(asked)) as (cluster, served):
        summary = served.summary
        engine = next(worker.engine for worker in summary.workers if worker.member.role == "generation")
        workload = make_workload(served.model, engine, summary.max_model_len, asked.adapter_paths, prompt)
        skips = reasons_to_skip(asked, served.config, workload, summary.max_model_len)
        run("drafted", trials.drafted, cluster)
        run("all at once", trials.all_at_once, cluster)

    say("Starting a cluster with small KV pools and no drafts")
    plain = plain_config(served.config, served.model, workload)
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
        results[path] = _try_layout(path, config, served.model, workload, say)
    return Report(judge({path: results[path] for path in (*_PATHS, *layouts)}), _notes(asked, workload), summary)


def _try_layout(
    path: str, config: ClusterConfig, model: Architecture, workload: Workload, say: Callable[[str], None]
) -> Trial | Row:
    try:
        fitted(config, model)
    except StartupError as error:
        return Row(path, Outcome.SKIPPED, str(error).partition(": ")[0])  # without its advice for serving
    say(f"Checking: {path}, on a cluster of its own")
    try:
        with running(config) as (cluster, _):
            return trials.without_a_lost_worker(partial(trials.in_layout, config.engine), cluster, workload)
    except BatonError as error:
        return Row(path, Outcome.ERROR, str(error))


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
