"""`baton serve`: start a cluster on this machine, and keep it until a signal comes."""

import json
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from baton import rpc
from baton.config import ClusterConfig, Member
from baton.errors import BatonError, StartupError
from deploy.hosting import Deployment
from deploy.local_ray import local_ray
from router.intake import IntakeSetup

_POLL_S = 0.2


@dataclass(frozen=True)
class Cluster:
    deployment: Deployment
    http_address: str
    grpc_address: str
    members: list[Member]
    controller: Any

    def describe(self) -> str:
        from baton.engine.models.cpu import block_bytes

        model, engine = self.deployment.model, self.deployment.config.engine
        assert engine.kv_blocks
        pool_gb = engine.kv_blocks * block_bytes(model.architecture, engine) / 1e9
        body = shlex.quote(json.dumps({"prompt": "The capital of France is", "max_tokens": 16, "temperature": 0}))
        inexact = ["  With --draft-acceptance rejection, a seed does not fix the answer."]
        lines = [
            f"Baton is serving {model.name}",
            f"  HTTP     http://{self.http_address}",
            f"  gRPC     {self.grpc_address}",
            f"  workers  {', '.join(f'{member.id} (pid {member.pid})' for member in self.members)}",
            f"  KV pool  {engine.kv_blocks} blocks of {engine.block_size} tokens each ({pool_gb:.1f} GB at most)",
            f"  max model length  {engine.max_model_len} tokens",
            *self.deployment.intake.describe(),
            *(inexact if engine.draft_acceptance == "rejection" else []),
            "Try it:",
            f"  curl --noproxy '*' http://{self.http_address}/v1/completions -d {body}",
        ]
        return "\n".join(lines)

    def wait(self) -> NoReturn:
        import ray

        with suppress(ray.exceptions.RayError):
            ray.get(self.controller.watch.remote())
        raise BatonError("the router or the controller died")


def prepare(config: ClusterConfig) -> Deployment:
    """Everything that can be refused before Ray starts."""
    for port in (config.router.port, config.router.grpc_port):
        rpc.listen(config.router.host, port).close()
    from baton.hub import describe

    with_weights, draft_name = config.engine.load_format != "dummy", config.engine.draft_model
    model = describe(config.model, with_weights)
    draft = describe(draft_name, with_weights) if draft_name else None
    from baton.engine.loading import size_pool

    engine = size_pool(config.engine, model, draft, config.context + config.generation)
    return Deployment(
        replace(config, engine=engine), model, draft, IntakeSetup.read(config.intake, model), str(Path.home())
    )


@contextmanager
def launch(config: ClusterConfig) -> Iterator[Cluster]:
    """SIGINT and SIGTERM both raise `KeyboardInterrupt`, once."""
    _catch_signals()
    deployment = prepare(config)
    with local_ray() as folder:
        _catch_signals()  # Ray has put its own handler in
        import ray

        from deploy.controller import Controller, spawn

        controller = spawn(Controller, deployment, str(folder / "seats"))
        try:
            addresses = _follow(controller)
        except ray.exceptions.RayError as error:
            cause: Any = error
            while getattr(cause, "cause", None):
                cause = cause.cause
            if isinstance(cause, BatonError):
                raise cause from None
            raise StartupError(f"the cluster did not start: {error}") from error
        yield Cluster(deployment, *addresses, ray.get(controller.members.remote()), controller)


def _catch_signals() -> None:
    def interrupt(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)


def _follow(controller: Any) -> tuple[str, str]:
    """Start the cluster, with a bar for each stage of each worker."""
    import ray

    console, starting = Console(stderr=True), controller.start.remote()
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
    addresses: tuple[str, str] = ray.get(starting)
    return addresses
