"""Calls from one of the cluster's processes to another, as from a worker to its stages."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import ray

from baton.deploy.control.processes.encoding import Encoded
from baton.deploy.ray import actors, succession
from baton.errors import UnavailableError

T = TypeVar("T")


@dataclass(frozen=True)
class RayLink:
    """It travels as the actor's name, and asks Ray's head for the actor only at its first call."""

    name: str

    def call(self, method: Callable[..., T], *arguments: object) -> T:
        try:
            result: T = ray.get(getattr(self._handle, method.__name__).remote(*map(Encoded, arguments)))
        except ray.exceptions.RayError as error:
            raise actors.cause_of(error) from None
        return result

    @cached_property
    def _handle(self) -> Any:
        try:
            return ray.get_actor(self.name, succession.NAMESPACE)
        except ValueError:
            raise UnavailableError("its process is gone") from None
