"""A request as the engine holds it, and the events that the engine reports about it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from baton.engine.logits import LogitsBuffer
from baton.engine.sampling.constraints import Constraints
from baton.engine.search import Search
from baton.engine.speculation.pace import Pace
from baton.engine.stopping import StopCriteria
from baton.errors import BatonError
from baton.outputs import Piece, Sample
from baton.requests import Request


@dataclass(frozen=True)
class Reserved:
    """The blocks to fetch into. The engine leaves them alone until it hears how the fetch ended."""

    first_block: int
    block_ids: list[int]


@dataclass(frozen=True)
class PromptComputed:
    num_cached: int


@dataclass(frozen=True)
class Prefilled:
    """The engine holds these blocks until the job is aborted."""

    first_tokens: list[Sample]
    block_ids: list[int]
    num_cached: int


@dataclass(frozen=True)
class Ended:
    error: BatonError | None = None


Event = Piece | Reserved | PromptComputed | Prefilled | Ended


@dataclass(eq=False)
class Job:
    """Once it is submitted, only the engine's thread touches it."""

    id: int
    request: Request
    criteria: StopCriteria
    search: Search | None  # None on a context worker, which stops at the first token
    remote: bool
    constraints: Constraints | None
    receive: Callable[[list[Event]], None]
    num_computed: int = 0  # prompt tokens
    num_scored: int = 0  # prompt rows already reported, which a preemption must not repeat
    # By choice or beam:
    forks: dict[int, Constraints] = field(default_factory=dict)
    buffers: dict[int, LogitsBuffer] = field(default_factory=dict)
    paces: dict[int, Pace] = field(default_factory=dict)
    beam_rows: list[np.ndarray] = field(default_factory=list)  # by step after the first: [width, vocabulary]

    def constraints_of(self, choice: int) -> Constraints | None:
        if self.constraints and choice not in self.forks:
            self.forks[choice] = self.constraints.fork()
        return self.forks.get(choice)
