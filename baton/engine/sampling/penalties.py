"""The repetition, presence and frequency penalties of one sequence."""

from array import array
from bisect import bisect_left
from copy import copy

import numpy as np


class Penalties:
    """Counts the tokens that a sequence has had, at a cost that follows its new tokens and not its length.

    The repetition penalty also applies to the prompt's tokens. The other two count only generated tokens.

    After the prompt [7, 3, 7] and the reply [9, 3, 9], `token_ids` is [3, 7, 9], `counts` is [1, 0, 2] and `history` is
    [2, 0, 2].
    """

    __slots__ = (  # every step reads these for every stream
        "__weakref__", "_num_of_prompt", "_num_read", "_places",
        "counts", "frequency", "history", "presence", "repetition", "token_ids",
    )  # fmt: skip

    def __init__(self, prompt_ids: list[int], repetition: float, presence: float, frequency: float) -> None:
        self.repetition = float(repetition)
        self.presence = float(presence)
        self.frequency = float(frequency)
        of_prompt = np.unique(np.array(prompt_ids if repetition != 1 else [], np.int64))
        self.token_ids = array("q", of_prompt.tobytes())  # each once: the prompt's in order, and then the others
        self.counts = array("q", bytes(of_prompt.nbytes))  # how often each of those was generated
        self.history = array("q")  # the place of each generated token, so that a copy on a GPU can catch up
        self._num_of_prompt = len(of_prompt)
        self._num_read = len(prompt_ids)
        self._places: dict[int, int] = {}  # by generated token

    def fork(self) -> "Penalties":
        forked = copy(self)
        forked.token_ids = self.token_ids[:]
        forked.counts = self.counts[:]
        forked.history = self.history[:]
        forked._places = self._places.copy()
        return forked

    def read(self, token_ids: list[int]) -> None:
        """Count the tokens that the sequence has gained since the last call."""
        for token_id in token_ids[self._num_read :]:
            place = self._places.get(token_id)
            if place is None:
                place = self._places[token_id] = self._find_or_add(token_id)
            self.counts[place] += 1
            self.history.append(place)
        self._num_read = len(token_ids)

    def _find_or_add(self, token_id: int) -> int:
        place = bisect_left(self.token_ids, token_id, hi=self._num_of_prompt)
        if place < self._num_of_prompt and self.token_ids[place] == token_id:
            return place
        self.token_ids.append(token_id)
        self.counts.append(0)
        return len(self.token_ids) - 1
