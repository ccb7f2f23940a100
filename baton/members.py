"""What the controller tells the routers."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["context", "generation"]
ROLES: tuple[Role, ...] = ("context", "generation")

FIRST_VERSION = "0"  # of the weights that a cluster starts with


@dataclass(frozen=True)
class Member:
    """A worker. One that is starting has no address yet."""

    id: str
    role: Role
    pid: int
    address: str
    max_batch_size: int = 1024
    draining: bool = False
    restarts: int = 0
