"""Which tokens a sequence has had, kept up at a cost that follows its new tokens and not its length."""

from copy import copy

import numpy as np

_SPARE = 64  # places for tokens that are yet to be seen


class SeenTokens:
    """Repetition counts the prompt's tokens too; presence and frequency count generated tokens."""

    def __init__(self, prompt_ids: list[int], with_prompt: bool = True) -> None:
        self._num_read = len(prompt_ids)
        self._of_prompt = np.unique(np.array(prompt_ids if with_prompt else [], np.int64))  # in the first places
        self._places: dict[int, int] = {}  # of generated tokens
        self._size = len(self._of_prompt)
        self._table = np.zeros((2, self._size + _SPARE), np.int64)  # ids, and how often each was generated
        self._table[0, : self._size] = self._of_prompt

    def fork(self) -> "SeenTokens":
        forked = copy(self)
        forked._places = self._places.copy()
        forked._table = self._table.copy()
        return forked

    def count(self, token_ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each token that was seen, and how often it was generated. `token_ids` continue those of the last call."""
        for token_id in token_ids[self._num_read :]:
            if token_id not in self._places:
                self._places[token_id] = self._place_for(token_id)
            self._table[1, self._places[token_id]] += 1
        self._num_read = len(token_ids)
        return self._table[0, : self._size], self._table[1, : self._size]

    def _place_for(self, token_id: int) -> int:
        place = int(self._of_prompt.searchsorted(token_id))
        if place < len(self._of_prompt) and self._of_prompt[place] == token_id:
            return place
        if self._size == self._table.shape[1]:
            self._table = np.concatenate([self._table, np.zeros_like(self._table)], axis=1)
        self._table[0, self._size] = token_id
        self._size += 1
        return self._size - 1
