"""A cluster of real processes that lasts for one block of code, and all that a trial can do to it.

A process can start a private Ray only once, so each cluster has a launcher process of its own, which runs
`run_launcher`. The launcher reads its config from standard input, and stops the cluster when that closes. So no
process is left behind, however `baton verify` ends.
"""

import os
import pickle
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from baton.admin import Admin
from baton.client import Client
from baton.config import ClusterConfig, Role
from baton.deploy.deployment import Summary
from baton.deploy.launch import launch
from baton.deploy.verification.workload import Probe
from baton.errors import BatonError, StartupError
from baton.models.architecture import Architecture
from baton.outputs import RequestOutput

_MOST_OPEN_REQUESTS = 64
_SILENCE_S = 60  # by default, the controller has replaced a silent worker long before that
_POLL_S = 0.1


@dataclass(frozen=True)
class Started:
    """What a launcher reports once its cluster serves."""

    config: ClusterConfig  # it is unsplit if two copies of the model did not fit
    model: Architecture
    summary: Summary


class Counters:
    """The workers' figures of /cluster_info at one moment."""

    def __init__(self, workers: list[dict[str, Any]]) -> None:
        self.workers = workers

    def since(self, earlier: "Counters", name: str, role: Role | None = None) -> int:
        """Return how much a counter has grown, over the workers of one role or of both. A new process starts at 0."""
        before = {_process_of(worker): worker.get(name) or 0 for worker in earlier.workers}
        workers = [worker for worker in self.workers if role in (None, worker["role"])]
        return sum((worker.get(name) or 0) - before.get(_process_of(worker), 0) for worker in workers)


def _process_of(worker: dict[str, Any]) -> tuple[int, str]:
    """Workers on different nodes can have the same process id."""
    return worker["pid"], worker["address"]


class RunningCluster:
    """Owns the clients of one cluster. The trials call it, from one thread."""

    def __init__(self, address: str, admin_key: str | None, launcher_pid: int) -> None:
        self._client = Client(address, admin_key)
        self._admin = Admin(address, admin_key)
        self._launcher = psutil.Process(launcher_pid)
        self._threads = ThreadPoolExecutor(_MOST_OPEN_REQUESTS)

    def send(self, probe: Probe, cache_salt: str | None = None) -> Future[RequestOutput]:
        """Start a request. Without a `cache_salt`, it gets a new one, so that it finds nothing cached."""
        salt = cache_salt or secrets.token_hex()
        call: Callable[..., RequestOutput] = self._client.chat if probe.has_images else self._client.generate
        return self._threads.submit(call, probe.prompt, probe.params, cache_salt=salt, model=probe.adapter)

    def count_tokens(self, probe: Probe) -> int:
        """Serve a probe, and return the length of its prompt."""
        usage = self.send(probe).result().usage
        assert usage
        return usage.prompt_tokens

    def counters(self) -> Counters:
        """Wait until every worker reports. A busy one may miss a status, and its counters would then read as 0."""
        deadline = time.monotonic() + _SILENCE_S
        while True:
            workers = self._admin.status()["workers"]
            silent = [worker for worker in workers if worker["state"] != "ready"]
            if not silent:
                return Counters(workers)
            if time.monotonic() > deadline:
                raise BatonError(f"worker {silent[0]['id']} is {silent[0]['state']}, so its counters cannot be read")
            time.sleep(_POLL_S)

    def remove_context_workers(self) -> None:
        self._admin.scale(context=0)

    def kill(self, pid: int) -> None:
        """Kill a worker with SIGKILL. Only a process that this cluster's launcher has started can be meant."""
        for process in self._launcher.children(recursive=True):
            if process.pid == pid:
                process.kill()
                return
        raise BatonError(f"process {pid} is not a worker that `baton verify` has started")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()  # which ends the requests that still run
        self._admin.close()


@contextmanager
def running(config: ClusterConfig) -> Iterator[tuple[RunningCluster, Started]]:
    """Start a cluster, and stop it when the block ends. What its processes print goes to standard error."""
    report_fd, launchers_fd = os.pipe()
    with ExitStack() as stack:
        report = stack.enter_context(open(report_fd, "rb"))
        with open(launchers_fd, "wb"):  # once only the launcher has this end, its death ends the report
            launcher = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import run_launcher; run_launcher()", str(launchers_fd)],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,
                pass_fds=[launchers_fd],
                start_new_session=True,  # Ctrl-C reaches only this process, which then stops the launcher in order
            )
        assert launcher.stdin
        stack.callback(launcher.wait)
        stack.callback(launcher.stdin.close)
        pickle.dump(config, launcher.stdin)
        launcher.stdin.flush()
        try:
            started: Started | str = pickle.load(report)
        except EOFError:
            raise StartupError(f"the cluster's launcher ended with status {launcher.wait()}") from None
        if isinstance(started, str):
            raise StartupError(started)
        cluster = RunningCluster(started.summary.routers[0].grpc, config.access.admin_key, launcher.pid)
        stack.callback(cluster.close)
        yield cluster, started


def run_launcher() -> None:
    """Serve until standard input closes. The file descriptor on the command line gets a `Started`, or an error."""
    config = pickle.load(sys.stdin.buffer)
    with suppress(KeyboardInterrupt, BrokenPipeError), open(int(sys.argv[1]), "wb") as report:
        try:
            with launch(config, until_stdin_closes=True) as cluster:
                deployment = cluster.deployment
                pickle.dump(Started(deployment.config, deployment.model.architecture, cluster.summary), report)
                report.flush()
                cluster.wait()
        except (BatonError, OSError) as error:
            pickle.dump(str(error), report)
