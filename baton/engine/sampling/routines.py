"""What the sampler asks of a device. Routines work on numbered slots, each of which holds one row of the vocabulary."""

from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from baton.engine.runner import Rows
from baton.engine.sampling.penalties import Penalties


class Strategy(IntEnum):
    GREEDY = auto()
    TEMPERATURE = auto()
    TOP_K = auto()
    TOP_P = auto()
    TOP_K_TOP_P = auto()


class Edits(NamedTuple):
    """Changes to one row before it is sampled, in the order of these fields."""

    bias: tuple[np.ndarray, np.ndarray] | None  # token ids, and what to add to each
    banned: list[np.ndarray]  # arrays of token ids
    allowed: bytes | None  # one bit for each token


T = TypeVar("T")
Later = Callable[[], T]  # waits for a result, which later work on the slots does not change
Setting = tuple[float, float, float, float, float]  # temperature, min_p, top_k, top_p, a uniform number


class Routines(Protocol):
    def reserve(self, num_slots: int) -> None:
        """Make sure that there are this many slots. What they held may be lost."""

    def load(self, logits: Rows, rows: list[int], slots: list[int]) -> None:
        """Copy rows of logits into slots."""

    def edit(self, edits: dict[int, Edits]) -> None:
        """Make each slot's edits."""

    def penalize(self, penalties: dict[int, Penalties]) -> None:
        """Apply each slot's penalties. No two slots may have the same object."""

    def draw(self, strategy: Strategy, slots: list[int], settings: list[Setting]) -> None:
        """Draw a token in each slot, and leave there the logits that it was drawn from."""

    def log_softmax(self, slots: list[int]) -> None:
        """Turn the slots' logits into logprobs."""

    def drawn(self, num_slots: int) -> Rows:
        """Return a copy of the drawn ids, on the device. All are in the vocabulary, even where a draw failed."""

    def results(self, num_slots: int) -> Later[tuple[list[int], list[float]]]:
        """Fetch the drawn ids, and the largest logit that `draw` or `log_softmax` found in each slot.

        The largest logit is NaN if any was NaN or +inf.
        """

    def values(self, slots: list[int], token_ids: list[int] | None = None) -> Later[list[float]]:
        """Fetch each slot's value for a token, which by default is the one that was drawn."""

    def top(self, slots: list[int], count: int) -> Later[tuple[np.ndarray, np.ndarray]]:
        """Fetch the ids and the values [slots, count] of each slot's largest values. Ties go to the lowest id."""

    def probabilities(self, slot: int) -> np.ndarray:
        """Return the softmax of a slot, on the host."""
