"""What the controller asks of whatever runs its processes. `deploy/ray/runtime.py` implements it with Ray."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, Protocol, TypeVar

from baton.deploy.control.nodes import Node
from baton.deploy.hosts.host import Host
from baton.deploy.hosts.stage import Link

T = TypeVar("T")

Reservation = str  # the name under which the runtime holds a worker's GPUs
SavedItem = Literal["journal", "settings"]


class Actor(Protocol):
    """A `Host` in a process of its own. It outlives the controller, and the next controller finds it by its name."""

    name: str

    async def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """Run a method of the host's class there. Raise only `BatonError`s, and `UnavailableError` if it is gone."""

    def is_held_up(self) -> bool:
        """Tell whether the process is not to blame for its silence, because the runtime cannot start it at present."""

    def kill(self) -> None: ...

    def link(self) -> Link:
        """Return what another of the cluster's processes needs to call it."""


class Runtime(Protocol):
    """Each controller has its own. Once a later controller has begun, an earlier one can change nothing through it.

    The runtime may be unable to act for minutes, as when Ray's head is started again. Its methods then return all the
    same, and take effect later, in the order in which they were called.
    """

    epoch: int  # 1 for the first controller, and one more for each successor

    async def until_ready(self) -> None:
        """Wait until the runtime can act, and all that it was asked so far has taken effect."""

    def read(self, item: SavedItem) -> bytes | None:
        """Return what this or an earlier controller wrote last."""

    def write(self, item: SavedItem, data: bytes) -> None:
        """Save `data` where the next controller finds it, on whichever node that runs.

        Until it is saved, calls that would change an actor wait.
        """

    def has_written(self) -> bool:
        """Tell whether all that was given to `write` is saved."""

    def spawn(
        self,
        kind: type[Host],
        *arguments: Any,
        node_id: str,
        max_concurrency: int,
        reservation: Reservation | None = None,
    ) -> Actor:
        """Start a process that builds `kind(*arguments)`. An error in that shows in the first call."""

    def attach(self, name: str) -> Actor:
        """Find an actor that an earlier controller started. If it is gone, its calls say so."""

    def end_all_but(self, actor_names: Collection[str], reservations: Collection[Reservation]) -> None:
        """End the cluster's other actors, and release its other reservations."""

    def renew_controller(self) -> None:
        """End this controller's process, so that a new one takes over."""

    def nodes(self) -> list[Node]:
        """List the nodes that are alive, as far as the runtime knows. Their `roles` are empty."""

    def this_node(self) -> tuple[str, str]:
        """Return the id and the IP address of the controller's node."""

    def ask_for_nodes(self, gpus_of_stages: Sequence[float]) -> None:
        """Ask for enough nodes to hold these stages, the present ones included. An empty list withdraws the demand."""

    async def reserve_gpus(self, node: Node, gpus: float) -> Reservation:
        """Hold GPUs on one node for a stage's ranks. They stay held while the stage's process is replaced."""

    def release_gpus(self, reservation: Reservation) -> None: ...
