"""The sampler's routines on a GPU. They queue work behind the step, and wait only where a result is asked for."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.engine.sampling.routines import Edits, Setting, Strategy
from baton.engine.torch.gpu.pinned import download, upload
from baton.engine.torch.kernels.cuda import sampling


class CudaRoutines:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._edits: dict[int, Edits] = {}  # all slots' edits are made together, when the slots are next read
        self._fetched: np.ndarray | None = None
        self._allocate(0)

    def close(self) -> None:
        self._allocate(0)

    def reserve(self, num_slots: int) -> None:
        if num_slots > len(self._work):
            self._allocate(-(-num_slots // 64) * 64)

    def load(self, logits: Tensor, rows: list[int], slots: list[int]) -> None:
        self._apply_edits()
        if rows:
            self._work[self._select(slots)] = logits[self._select(rows), : self._vocab_size]

    def edit(self, slot: int, edits: Edits) -> None:
        self._edits[slot] = edits

    def draw(self, strategy: Strategy, slots: list[int], settings: list[Setting]) -> None:
        self._apply_edits()
        self._fetched = None
        if strategy is Strategy.GREEDY:
            sampling.argmax(self._work, self._indices(slots), self._results)
            return
        table = [(heat, math.log(min_p) if min_p else -math.inf, *rest) for heat, min_p, *rest in settings]
        sampling.draw(self._work, self._indices(slots), self._upload(np.array(table, np.float64)), self._results)

    def log_softmax(self, slots: list[int]) -> None:
        self._apply_edits()
        self._fetched = None
        sampling.log_softmax(self._work, self._indices(slots), self._results)

    def token_ids(self, num_slots: int) -> list[int]:
        token_ids: list[int] = self._fetch()[:num_slots, 0].astype(np.int64).tolist()
        return token_ids

    def peaks(self, num_slots: int) -> list[float]:
        peaks: list[float] = self._fetch()[:num_slots, 1].tolist()
        return peaks

    def values(self, slots: list[int], token_ids: list[int]) -> list[float]:
        self._apply_edits()
        at = np.array(slots, np.int64) * self._vocab_size + np.array(token_ids, np.int64)
        values: list[float] = download(self._work.view(-1)[self._upload(at)]).tolist()
        return values

    def top(self, slots: list[int], count: int) -> tuple[np.ndarray, np.ndarray]:
        """A key is a value's bits, made to sort as the value does, above its id counted down. So no keys tie."""
        self._apply_edits()
        rows = self._work[self._select(slots)] + 0.0  # -0 becomes 0
        bits = rows.view(torch.int32)
        keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
        keys.bitwise_left_shift_(32).sub_(torch.arange(self._vocab_size, device=self._device))
        best = keys.topk(min(count, self._vocab_size)).indices
        found = download(torch.stack([best.float(), rows.gather(1, best)]))
        missing = (0, 0), (0, count - best.shape[1])
        return np.pad(found[0].astype(np.int64), missing), np.pad(found[1], missing, constant_values=-np.inf)

    def probabilities(self, slot: int) -> np.ndarray:
        self._apply_edits()
        return download(self._work[slot].double().softmax(0)).copy()

    def _allocate(self, num_slots: int) -> None:
        self._work = torch.empty(num_slots, self._vocab_size, device=self._device)
        self._results = torch.zeros(num_slots, 2, device=self._device)

    def _fetch(self) -> np.ndarray:
        """A step's one copy to the host."""
        if self._fetched is None:
            self._fetched = download(self._results).copy()
        return self._fetched

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)

    def _indices(self, values: list[int]) -> Tensor:
        return self._upload(np.array(values, np.int64))

    def _select(self, values: list[int]) -> Tensor | slice:
        first, stop = values[0], values[0] + len(values)
        return slice(first, stop) if values == list(range(first, stop)) else self._indices(values)

    def _apply_edits(self) -> None:
        if not self._edits:
            return
        edits = self._edits
        self._edits = {}
        flat = self._work.view(-1)
        rows = [(slot * self._vocab_size, each) for slot, each in edits.items()]
        if biases := [(start + each.bias[0], each.bias[1]) for start, each in rows if each.bias]:
            at, amounts = self._upload_columns(biases)
            flat[at] += amounts
        if penalties := [_penalties(start, each) for start, each in rows if each.penalties]:
            at, factors, amounts = self._upload_columns(penalties)
            seen = flat[at]
            flat[at] = torch.where(seen > 0, seen / factors, seen * factors) - amounts
        if bans := [(start + banned,) for start, each in rows for banned in each.banned if len(banned)]:
            flat.index_fill_(0, self._upload_columns(bans)[0], -math.inf)
        if masks := {slot: each.allowed for slot, each in edits.items() if each.allowed is not None}:
            self._mask(masks)

    def _upload_columns(self, pieces: list[Any]) -> list[Tensor]:
        return [self._upload(np.concatenate(column)) for column in zip(*pieces, strict=True)]

    def _mask(self, masks: dict[int, bytes]) -> None:
        size = -(-self._vocab_size // 8)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
        packed = self._upload(np.frombuffer(joined, np.uint8)).view(len(masks), size, 1)
        bits = (packed >> torch.arange(8, dtype=torch.uint8, device=self._device) & 1).flatten(1)
        slots = self._select(list(masks))
        self._work[slots] = self._work[slots].masked_fill(bits[:, : self._vocab_size] == 0, -math.inf)


def _penalties(start: int, edits: Edits) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each token that was seen: where it is, what to scale it by, and what to take from it."""
    assert edits.penalties and edits.seen
    repetition, presence, frequency = edits.penalties
    seen, counts = edits.seen
    amounts = frequency * counts + presence * (counts > 0)
    return start + seen, np.full(len(seen), repetition, np.float32), amounts.astype(np.float32)
