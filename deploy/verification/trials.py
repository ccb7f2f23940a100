"""The trials. Each serves probes in one way, and reads from the workers' counters whether that way was really taken.

Equal replies alone prove nothing: a cache that never hits gives equal replies too. No trial compares replies itself.
"""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

from baton.config import EngineConfig
from baton.deploy.verification.clusters import Counters, RunningCluster
from baton.deploy.verification.workload import Probe, Workload
from baton.errors import BatonError
from baton.outputs import RequestOutput
from baton.params import MAX_CHOICES

# Whether requests meet in a worker depends on timing. A trial that needs them to meet sends this many copies of its
# probes, and goes on to the next number if they did not.
_COPIES_FOR_A_BATCH = 1, 3, 6, 12
_COPIES_FOR_A_KILL = 3, 6, 12, 24
_POLL_S = 0.005
_TOKENS_BEFORE_THE_KILL = 16  # over all replies, so that several of them have begun
_SHORTCUTS = "kv_bytes_received", "prompt_tokens_cached", "drafts_proposed", "preemptions"

Reply = tuple[Probe, RequestOutput]


@dataclass(frozen=True)
class Trial:
    """What came of serving probes in one way."""

    replies: list[Reply]
    has_run: bool  # the counters show that the probes were served in that way
    evidence: str  # those counters, in words


RunTrial = Callable[[RunningCluster, Workload], Trial]


def alone(cluster: RunningCluster, workload: Workload) -> Trial:
    """Serve one request at a time on an unsplit cluster without drafts. The other trials are compared with this."""
    before = cluster.counters()
    replies = _in_turn(cluster, workload.probes)
    after = cluster.counters()
    if taken := [f"{name} grew by {count}" for name in _SHORTCUTS if (count := after.since(before, name))]:
        return Trial(replies, False, ", ".join(taken))
    num_computed = after.since(before, "prompt_tokens_computed")
    return Trial(replies, num_computed > 0, f"{num_computed:,} prompt tokens computed, none cached or moved")


def batched(cluster: RunningCluster, workload: Workload) -> Trial:
    """Send requests at once. Each has one choice and no drafts, so only a batch gives more tokens than steps."""
    replies: list[Reply] = []
    for num_copies in _COPIES_FOR_A_BATCH:
        before = cluster.counters()
        replies += _at_once(cluster, workload.batchable * num_copies)
        after = cluster.counters()
        num_tokens = after.since(before, "tokens_generated")
        num_steps = after.since(before, "steps")
        if num_tokens > num_steps > 0:
            break
    return Trial(replies, num_tokens > num_steps > 0, f"{num_tokens:,} tokens in {num_steps:,} steps")


def split(cluster: RunningCluster, workload: Workload) -> Trial:
    """Hand each prompt off. A generation worker would hide a failed transfer by computing the prompt itself."""
    before = cluster.counters()
    replies = _in_turn(cluster, workload.probes)
    after = cluster.counters()
    num_bytes = after.since(before, "kv_bytes_received", "generation")
    num_recomputed = after.since(before, "prompt_tokens_computed", "generation")
    evidence = f"{num_bytes:,} bytes of KV handed off, {num_recomputed:,} tokens recomputed"
    return Trial(replies, num_bytes > 0 and num_recomputed == 0, evidence)


def cached(cluster: RunningCluster, workload: Workload) -> Trial:
    """Send each prompt twice, and keep the second reply.

    All prompts have one salt. So a reply also differs if the cache takes an earlier prompt's picture for its own.
    """
    replies = []
    num_cached = 0
    salt = secrets.token_hex()
    for probe in workload.cacheable:
        cluster.send(replace(probe, params=replace(probe.params, max_tokens=1)), salt).result()
        before = cluster.counters()
        replies.append((probe, cluster.send(probe, salt).result()))
        num_cached += cluster.counters().since(before, "prompt_tokens_cached")
    return Trial(replies, num_cached > 0, f"{num_cached:,} prompt tokens from the cache")


def drafted(cluster: RunningCluster, workload: Workload) -> Trial:
    """Serve one request at a time, on a cluster that checks every draft.

    A grammar drafts the text that it forces, whatever the drafter does. So the probes without one are counted first.
    """
    before = cluster.counters()
    replies = _in_turn(cluster, [probe for probe in workload.probes if not probe.params.guided_decoding])
    num_from_drafter = cluster.counters().since(before, "drafts_proposed")
    replies += _in_turn(cluster, [probe for probe in workload.probes if probe.params.guided_decoding])
    after = cluster.counters()
    if not num_from_drafter:
        return Trial(replies, False, "the drafter proposed nothing")
    num_accepted = after.since(before, "drafts_accepted")
    num_proposed = after.since(before, "drafts_proposed")
    return Trial(replies, num_accepted > 0, f"{num_accepted:,} of {num_proposed:,} drafts accepted")


def preempted(cluster: RunningCluster, workload: Workload) -> Trial:
    """Send more at once than the pool holds.

    Quick requests may end before the next ones arrive. So the last request has enough choices to overfill the pool by
    itself. It is greedy, so each of its choices is a reply to the greedy probe.
    """
    greedy = workload.greedy
    num_choices = min(workload.num_blocks // 2 + 1, MAX_CHOICES)  # each takes more than two blocks
    crowd = replace(greedy, params=replace(greedy.params, n=num_choices))
    before = cluster.counters()
    *replies, (_, of_crowd) = _at_once(cluster, [*workload.probes, *workload.probes, crowd])
    replies += [(greedy, replace(of_crowd, outputs=[choice])) for choice in of_crowd.outputs]
    num_preemptions = cluster.counters().since(before, "preemptions")
    return Trial(replies, num_preemptions > 0, f"{num_preemptions:,} preemptions")


def killed(cluster: RunningCluster, workload: Workload) -> Trial:
    """Kill the only generation worker in the middle of replies. Its successor has to finish them."""
    replies: list[Reply] = []
    for num_copies in _COPIES_FOR_A_KILL:
        probes = workload.batchable * num_copies
        before = cluster.counters()
        (pid,) = [worker["pid"] for worker in before.workers if worker["role"] == "generation"]
        pending = _send_all(cluster, probes)
        is_in_time = _await_first_tokens(cluster, before, pending)
        if is_in_time:
            cluster.kill(pid)
        replies += _collect(probes, pending)
        if is_in_time and (num_resumed := sum(_was_resumed(output) for _, output in replies)):
            return Trial(replies, True, f"{num_resumed:,} replies resumed after SIGKILL to pid {pid}")
        cluster.send(probes[0]).result()  # if the worker was killed just too late, this waits for its successor
    return Trial(replies, False, "no reply was under way when the worker was killed")


def all_at_once(cluster: RunningCluster, workload: Workload) -> Trial:
    """Send everything at once, and then again under the same salt, so that all that the cluster does is combined."""
    before = cluster.counters()
    num_workers = sum(worker["role"] == "generation" for worker in before.workers)
    salts = [secrets.token_hex() for _ in range(num_workers)]
    probes = workload.probes * num_workers
    replies = []
    for _ in range(2):
        replies += _collect(probes, [cluster.send(probe, salt) for salt in salts for probe in workload.probes])
    after = cluster.counters()
    num_tokens = after.since(before, "tokens_generated")
    num_busy = sum(Counters([worker]).since(before, "steps") > 0 for worker in after.workers)
    return Trial(replies, num_tokens > 0, f"{num_tokens:,} tokens from {num_busy} of {len(after.workers)} workers")


def in_layout(engine: EngineConfig, cluster: RunningCluster, workload: Workload) -> Trial:
    """Send everything at once to a worker with these ranks and stages. Its stages must have had several steps."""
    before = cluster.counters()
    replies = _at_once(cluster, workload.probes)
    after = cluster.counters()
    (worker,) = after.workers
    num_steps = after.since(before, "steps")
    has_run = num_steps > 0 and worker["ranks"] == engine.num_ranks
    evidence = f"{num_steps:,} steps on {worker['ranks']} rank{'s' * (worker['ranks'] > 1)}"
    if engine.pipeline_parallel_size == 1:
        return Trial(replies, has_run, evidence)
    num_overlapped = after.since(before, "steps_overlapped")
    return Trial(replies, has_run and num_overlapped > 0, f"{evidence}, {num_overlapped:,} behind another step")


def with_encoded_tiles(run_trial: RunTrial, cluster: RunningCluster, workload: Workload) -> Trial:
    """Run a trial of probes with images. It counts only if a tower has read some."""
    before = cluster.counters()
    trial = run_trial(cluster, workload)
    num_tiles = cluster.counters().since(before, "tiles_encoded")
    return Trial(trial.replies, trial.has_run and num_tiles > 0, f"{trial.evidence}; {num_tiles:,} tiles encoded")


def without_a_lost_worker(run_trial: RunTrial, cluster: RunningCluster, workload: Workload) -> Trial:
    """Run a trial that kills nothing, and raise if a worker is lost in it. Recovery would hide a path that crashes."""
    before = cluster.counters()
    trial = run_trial(cluster, workload)
    pids = {worker["pid"] for worker in cluster.counters().workers}
    for worker in before.workers:
        if worker["pid"] not in pids:
            raise BatonError(f"worker {worker['id']} died or fell silent, and was replaced: see --log-level debug")
    return trial


def _in_turn(cluster: RunningCluster, probes: Sequence[Probe]) -> list[Reply]:
    return [(probe, cluster.send(probe).result()) for probe in probes]


def _at_once(cluster: RunningCluster, probes: Sequence[Probe]) -> list[Reply]:
    return _collect(probes, _send_all(cluster, probes))


def _send_all(cluster: RunningCluster, probes: Sequence[Probe]) -> list[Future[RequestOutput]]:
    """Probes with images share a salt, so that each picture is encoded once.

    A CPU takes longer over a picture than over a reply, so their replies would otherwise never meet.
    """
    salt = secrets.token_hex()
    return [cluster.send(probe, salt if probe.has_images else None) for probe in probes]


def _collect(probes: Sequence[Probe], pending: Sequence[Future[RequestOutput]]) -> list[Reply]:
    wait(pending)  # even if one fails, none may run on into the next trial
    return [(probe, future.result()) for probe, future in zip(probes, pending, strict=True)]


def _await_first_tokens(cluster: RunningCluster, before: Counters, pending: Sequence[Future[RequestOutput]]) -> bool:
    """Wait until the replies have begun. Return False if they have all ended by then."""
    while wait(pending, _POLL_S).not_done:
        if cluster.counters().since(before, "tokens_generated") >= _TOKENS_BEFORE_THE_KILL:
            return not all(future.done() for future in pending)
    return False


def _was_resumed(output: RequestOutput) -> bool:
    """Tell whether a request went back to the queue after it had begun to decode."""
    assert output.usage
    stages = [span.stage for span in output.usage.timeline]
    return "decode" in stages and "queue" in stages[stages.index("decode") :]
