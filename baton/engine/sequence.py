"""What the scheduler schedules, and the step that it hands to the engine."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


@dataclass(eq=False, slots=True)
class Sequence:
    """Prefill and decode differ only in the gap between the tokens and the computed ones."""

    token_ids: list[int]  # the prompt's, then the generated ones
    choice: int = 0
    num_computed: int = 0
    num_drafted: int = 0  # as num_computed, for the draft model
    block_ids: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)

    @property
    def gap(self) -> int:
        return len(self.token_ids) - self.num_computed


class State(Enum):
    WAITING = auto()
    FETCHING = auto()  # its trunk's blocks are being written from outside
    RUNNING = auto()
    HELD = auto()  # a computed prompt, kept for another worker to fetch


@dataclass(eq=False, slots=True)
class Group:
    """Sequences that are admitted and preempted together.

    A group starts as a trunk, the tokens that all its sequences share. Once that is computed, they
    fork from it. Beams then stay one group, and independent choices become a group each.
    """

    job_id: int  # in order of arrival
    prompt_ids: list[int]
    sequences: list[Sequence]  # none before the first token, which the trunk's last row then gives
    width: int = 1  # how many it will have then
    lockstep: bool = False
    remote: bool = False  # the prompt's KV is waiting elsewhere
    reuse: bool = True  # whether the trunk may come from the cache
    cache_salt: str | None = None
    priority: int = 0  # a lower one counts as older
    state: State = State.WAITING
    trunk: Sequence | None = None

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.priority, self.job_id, self.sequences[0].choice if self.sequences else 0

    @property
    def num_fetchable(self) -> int:
        """How many of the trunk's tokens a KV source has: it holds the prompt and no more."""
        assert self.trunk
        return min(len(self.prompt_ids), len(self.trunk.token_ids))

    @property
    def active(self) -> list[Sequence]:
        """The sequences that hold blocks now."""
        return [self.trunk] if self.trunk else self.sequences


class Work(NamedTuple):
    group: Group
    pieces: list[tuple[Sequence, int]]  # compute each sequence up to this many tokens
    samples: bool  # every piece reaches its last token, and needs the next


@dataclass
class Step:
    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target) blocks, before all else
    fetches: list[Group] = field(default_factory=list)  # their blocks have just been reserved
    works: list[Work] = field(default_factory=list)
