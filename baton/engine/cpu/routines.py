"""The sampler's routines on a CPU: compiled kernels over preallocated buffers."""

import numpy as np

from baton.engine.cpu.kernels import sampling
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.memory import round_up
from baton.engine.sampling.penalties import Penalties
from baton.engine.sampling.routines import Edits, Later, Setting, Strategy


def _indices(values: list[int]) -> np.ndarray:
    return np.array(values, np.int64)


class CpuRoutines:
    def __init__(self, vocab_size: int) -> None:
        self._width = round_up(vocab_size, GROUP)
        self._scratch = np.zeros((sampling.SCRATCH_ROWS, self._width + GROUP), np.float32)
        self._allocate(64)

    def _allocate(self, num_slots: int) -> None:
        self._work = np.empty((num_slots, self._width), np.float32)
        self._token_ids = np.zeros(num_slots, np.int64)
        self._peaks = np.zeros(num_slots, np.float32)

    def reserve(self, num_slots: int) -> None:
        if num_slots > len(self._work):
            self._allocate(num_slots + 64)

    def load(self, logits: np.ndarray, rows: list[int], slots: list[int]) -> None:
        sampling.load_rows(logits, _indices(rows), self._work, _indices(slots))

    def edit(self, edits: dict[int, Edits]) -> None:
        for slot, (bias, banned, allowed) in edits.items():
            values = self._work[slot]
            if bias:
                values[bias[0]] += bias[1]
            for token_ids in banned:
                values[token_ids] = -np.inf
            if allowed is not None:
                sampling.mask(values, np.frombuffer(allowed, np.uint8))

    def penalize(self, penalties: dict[int, Penalties]) -> None:
        for slot, each in penalties.items():
            if not each.token_ids:
                continue
            token_ids = np.frombuffer(each.token_ids, np.int64)
            counts = np.frombuffer(each.counts, np.int64)
            sampling.penalize(self._work[slot], token_ids, counts, (each.repetition, each.presence, each.frequency))

    def draw(self, strategy: Strategy, slots: list[int], settings: list[Setting]) -> None:
        if strategy is Strategy.GREEDY:
            sampling.argmax(self._work, _indices(slots), self._token_ids, self._peaks)
            return
        both = strategy is Strategy.TOP_K_TOP_P
        filters = both or strategy is Strategy.TOP_K, both or strategy is Strategy.TOP_P
        out = self._token_ids, self._peaks, self._scratch
        sampling.draw(self._work, _indices(slots), filters, np.array(settings, np.float64), out)

    def log_softmax(self, slots: list[int]) -> None:
        sampling.log_softmax(self._work, _indices(slots), self._peaks)

    def drawn(self, num_slots: int) -> np.ndarray:
        return self._token_ids[:num_slots].copy()

    def results(self, num_slots: int) -> Later[tuple[list[int], list[float]]]:
        results = self._token_ids[:num_slots].tolist(), self._peaks[:num_slots].tolist()
        return lambda: results

    def values(self, slots: list[int], token_ids: list[int] | None = None) -> Later[list[float]]:
        values: Later[list[float]] = self._work[slots, token_ids or self._token_ids[slots]].tolist
        return values

    def top(self, slots: list[int], count: int) -> Later[tuple[np.ndarray, np.ndarray]]:
        ids = np.zeros((len(slots), count), np.int64)
        values = np.empty((len(slots), count), np.float32)
        sampling.top(self._work, _indices(slots), ids, values)
        return lambda: (ids, values)

    def probabilities(self, slot: int) -> np.ndarray:
        weights: np.ndarray = np.exp(self._work[slot] - self._work[slot].max(), dtype=np.float64)
        weights /= weights.sum()
        return weights
