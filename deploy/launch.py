"""Starting a cluster, on a private Ray (`baton serve`) or on one that exists (`baton up`)."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from baton.config import ClusterConfig
from baton.deploy.deployment import Deployment, Summary
from baton.deploy.hosts.host import trim_heap
from baton.deploy.preparing import prepare
from baton.deploy.ray.local import local_ray
from baton.errors import BatonError
from baton.storage.state import make_private
from baton.storage.temporary import temporary_folder

_POLL_S = 0.2
_WATCH_S = 5  # between two checks that Ray still has a controller


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP came."""


@dataclass(frozen=True)
class Cluster:
    deployment: Deployment
    summary: Summary
    controller: Any

    def wait(self) -> NoReturn:
        """Serve until a signal comes. After SIGTERM, running requests finish first, unless Ctrl-C follows."""
        import ray

        with suppress(ray.exceptions.RayError):
            try:
                while True:  # one endless call would do, but Ray logs an error for a call that is open at its end
                    _get(self.controller.stages.options(max_task_retries=-1).remote())
                    threading.Event().wait(_WATCH_S)
            except Terminated:
                signal.signal(signal.SIGINT, _interrupt)
                print("Stopping once the running requests have finished, or at once on Ctrl-C.", file=sys.stderr)
                _get(self.controller.stop.options(max_task_retries=-1).remote())
                raise
        raise BatonError("the controller died, and Ray could not start another")


def _get(result: Any) -> Any:
    """Wait for a call's result. Signal handlers run between the waits, where Ray cannot change what they raise."""
    import ray

    while not ray.wait([result], timeout=0)[0]:
        threading.Event().wait(_POLL_S)
    return ray.get(result)


@contextmanager
def launch(config: ClusterConfig, until_stdin_closes: bool = False) -> Iterator[Cluster]:
    """Run a cluster on this machine. SIGINT, SIGTERM and SIGHUP all raise `KeyboardInterrupt`, once."""
    catch_signals()
    if until_stdin_closes:
        threading.Thread(target=_follow_stdin, daemon=True).start()
    deployment = prepare(config, has_private_ray=True, on_this_machine=True)
    # Machines may share a home, and each can tell only of its own launchers whether they still run.
    own_states = deployment.state.parent / socket.gethostname()
    make_private(own_states)
    with ExitStack() as stack:
        state = stack.enter_context(temporary_folder(own_states))
        scratch = stack.enter_context(local_ray()) / "baton"
        catch_signals()  # Ray has put its own handler in
        environment = {"HOME": str(Path.home())}  # Ray's processes have another, which confines them
        cluster = start(
            replace(deployment, scratch_folder=str(scratch), state_folder=str(state), environment=environment)
        )
        for router in cluster.summary.routers:
            stack.callback(deployment.forget_keys, router.grpc_port)
        trim_heap()
        yield cluster


def start(deployment: Deployment, **options: Any) -> Cluster:
    """Start the controller on this node of the Ray cluster, and wait until it serves."""
    import ray

    from baton.deploy.ray.actors import cause_of, spawn, this_node
    from baton.deploy.ray.runtime import ControllerActor
    from baton.deploy.ray.succession import remove_cluster, save_deployment

    remove_cluster(deployment.config.name)  # what one of this name may have left
    save_deployment(deployment)
    controller = spawn(
        ControllerActor, deployment.config.name, node_id=this_node(), may_move=True, max_restarts=-1, **options
    )
    try:
        summary = _follow(controller)
        # The router has stored them too, but Ray may run it as another user.
        deployment.made_keys.store(deployment.config.router.host, summary.routers[0].grpc_port)
        return Cluster(deployment, summary, controller)
    except BaseException as error:
        remove_cluster(deployment.config.name, controller)
        if isinstance(error, ray.exceptions.RayError):
            raise cause_of(error) from None
        raise


def _interrupt(number: int, frame: object) -> None:
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated


def catch_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _interrupt)


def _follow_stdin() -> None:
    """A parent that dies, however it does, closes the pipe."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGINT)


def _follow(controller: Any) -> Summary:
    """Start the cluster, with a bar for each stage of each worker."""
    import ray

    console = Console(stderr=True)
    starting = controller.start.remote()
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bars: dict[str, tuple[str, TaskID]] = {}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        while not ray.wait([starting], timeout=_POLL_S)[0]:
            for worker_id, (stage, done, total) in ray.get(controller.stages.remote()).items():
                last_stage, bar = bars.get(worker_id) or ("", progress.add_task(worker_id))
                bars[worker_id] = stage, bar
                if stage != last_stage:
                    progress.reset(bar, description=f"{worker_id}: {stage}")
                    if progress.disable:
                        console.print(f"{worker_id}: {stage}")
                progress.update(bar, completed=done, total=total)
    summary: Summary = ray.get(starting)
    return summary
