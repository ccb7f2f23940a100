"""What the controller asks of whatever runs its processes. `deploy/ray/runtime.py` is Ray's answer."""

from typing import Any, Protocol

from baton.deploy.control.nodes import Node

Reservation = Any  # of GPUs


class Actor(Protocol):
    """An object in a process of its own."""

    async def call(self, method: str, *arguments: Any) -> Any:
        """Raises only `BatonError`s, and `UnavailableError` if the process is gone."""

    def kill(self) -> None: ...


class Runtime(Protocol):
    def nodes(self) -> list[Node]:
        """Those that are alive, without any worker's role."""

    def this_node(self) -> tuple[str, str]:
        """Its id and its IP address."""

    async def reserve_gpus(self, node: Node, gpus: float) -> Reservation:
        """A reservation keeps a worker's ranks together, and its GPUs through a restart."""

    def release_gpus(self, reservation: Reservation) -> None: ...

    def spawn(
        self, kind: type, *arguments: Any, node_id: str, max_concurrency: int, reservation: Reservation = None
    ) -> Actor: ...
