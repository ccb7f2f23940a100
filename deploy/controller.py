"""The controller: the Ray actor that starts a cluster's other actors and lists its members."""

import asyncio
from typing import Any

import ray

from baton.config import Member, Role
from baton.engine.cores import Seat
from deploy.hosting import Deployment, RouterHost, Stage, WorkerHost


def spawn(kind: type, *arguments: Any, **options: Any) -> Any:
    actor: Any = ray.remote(kind)
    return actor.options(num_cpus=0, **options).remote(*arguments)


class Controller:
    def __init__(self, deployment: Deployment, seats_path: str) -> None:
        config = deployment.config
        counts: dict[Role, int] = {"generation": config.generation, "context": config.context}
        self._roles = {f"{role}-{index}": role for role, count in counts.items() for index in range(count)}
        self._seats = Seat.make(seats_path, len(self._roles))  # the first seats get the cores left over
        # A second thread answers `stage` while `start` runs.
        self._workers = {worker_id: spawn(WorkerHost, deployment, max_concurrency=2) for worker_id in self._roles}
        self._router = spawn(RouterHost, deployment)
        self._members: list[Member] = []

    async def start(self) -> tuple[str, str]:
        """Start the workers, then the router. Returns its HTTP and gRPC addresses."""
        starting = [
            self._workers[worker_id].start.remote(worker_id, role, seat)
            for (worker_id, role), seat in zip(self._roles.items(), self._seats, strict=True)
        ]
        _, *members = await asyncio.gather(self._router.prepare.remote(), *starting)
        self._members = sorted(members, key=lambda member: member.role)
        addresses: tuple[str, str] = await self._router.start.remote(self._members)
        return addresses

    async def stages(self) -> dict[str, Stage]:
        return {worker_id: await worker.stage.remote() for worker_id, worker in self._workers.items()}

    async def members(self) -> list[Member]:
        return self._members

    async def watch(self) -> None:
        """Never returns, but raises when the router dies."""
        await self._router.stay.remote()
