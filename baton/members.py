"""What the controller tells the routers."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["context", "generation"]


@dataclass(frozen=True)
class Member:
    """A running worker."""

    id: str
    role: Role
    pid: int
    address: str
