"""The sampler's routines on a GPU. They queue work behind the step, and wait only where a result is asked for."""

import math
from array import array
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from baton.engine.sampling.penalties import Penalties
from baton.engine.sampling.routines import Edits, Later, Setting, Strategy
from baton.engine.torch.gpu.pinned import download, start_download, upload
from baton.engine.torch.kernels.cuda import sampling


class CudaRoutines:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._seen = SeenTokens(device)
        self._allocate(0)

    def close(self) -> None:
        self._seen = SeenTokens(self._device)
        self._allocate(0)

    def reserve(self, num_slots: int) -> None:
        if num_slots > len(self._work):
            self._allocate(-(-num_slots // 64) * 64)

    def load(self, logits: Tensor, rows: list[int], slots: list[int]) -> None:
        if rows:
            self._work[self._select(slots)] = logits[self._select(rows), : self._vocab_size]

    def edit(self, edits: dict[int, Edits]) -> None:
        rows = [(slot * self._vocab_size, each) for slot, each in edits.items()]
        if biases := [(start + each.bias[0], each.bias[1]) for start, each in rows if each.bias]:
            at, amounts = self._upload_columns(biases)
            self._flat[at] += amounts
        if bans := [(start + banned,) for start, each in rows for banned in each.banned if len(banned)]:
            self._flat.index_fill_(0, self._upload_columns(bans)[0], -math.inf)
        if masks := {slot: each.allowed for slot, each in edits.items() if each.allowed is not None}:
            self._mask(masks)

    def penalize(self, penalties: dict[int, Penalties]) -> None:
        at, factors, amounts = self._seen.entries(penalties, self._vocab_size, spare_slot=len(self._work))
        if not len(at):
            return
        values = self._flat.index_select(0, at)
        self._flat.scatter_(0, at, torch.where(values > 0, values / factors, values * factors).sub_(amounts))

    def draw(self, strategy: Strategy, slots: list[int], settings: list[Setting]) -> None:
        if strategy is Strategy.GREEDY:
            sampling.argmax(self._work, self._indices(slots), self._results)
            return
        table = np.array(settings, np.float64)
        table[:, 1] = [math.log(setting[1]) if setting[1] else -math.inf for setting in settings]  # of min_p
        sampling.draw(self._work, self._indices(slots), self._upload(table), self._results)

    def log_softmax(self, slots: list[int]) -> None:
        sampling.log_softmax(self._work, self._indices(slots), self._results)

    def drawn(self, num_slots: int) -> Tensor:
        return self._results[:num_slots, 0].int()

    def results(self, num_slots: int) -> Later[tuple[list[int], list[float]]]:
        """This is a step's one copy to the host."""
        copied = start_download(self._results[:num_slots])

        def wait() -> tuple[list[int], list[float]]:
            token_ids, peaks = copied().T
            return token_ids.astype(np.int64).tolist(), peaks.tolist()

        return wait

    def values(self, slots: list[int], token_ids: list[int] | None = None) -> Later[list[float]]:
        rows = self._indices(slots)
        columns = self._indices(token_ids) if token_ids else self._results[rows, 0].long()
        copied = start_download(self._work[rows, columns])
        return lambda: list(copied().tolist())

    def top(self, slots: list[int], count: int) -> Later[tuple[np.ndarray, np.ndarray]]:
        """A key is a value's bits, made to sort as the value does, above its id counted down. So no keys tie."""
        rows = self._work[self._select(slots)] + 0.0  # -0 becomes 0
        bits = rows.view(torch.int32)
        keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
        keys.bitwise_left_shift_(32).sub_(torch.arange(self._vocab_size, device=self._device))
        best = keys.topk(min(count, self._vocab_size)).indices
        copied = start_download(torch.stack([best.float(), rows.gather(1, best)]))

        def wait() -> tuple[np.ndarray, np.ndarray]:
            ids, values = copied()
            missing = (0, 0), (0, count - ids.shape[1])
            return np.pad(ids.astype(np.int64), missing), np.pad(values, missing, constant_values=-np.inf)

        return wait

    def probabilities(self, slot: int) -> np.ndarray:
        return download(self._work[slot].double().softmax(0)).copy()

    def _allocate(self, num_slots: int) -> None:
        """A spare row follows the slots. It takes the penalties of the sequences that are not being sampled."""
        rows = torch.empty(num_slots + 1 if num_slots else 0, self._vocab_size, device=self._device)
        self._flat = rows.view(-1)
        self._work = rows[:num_slots]
        self._results = torch.zeros(num_slots, 2, device=self._device)

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)

    def _indices(self, values: list[int]) -> Tensor:
        return self._upload(np.array(values, np.int64))

    def _select(self, values: list[int]) -> Tensor | slice:
        first, stop = values[0], values[0] + len(values)
        return slice(first, stop) if values == list(range(first, stop)) else self._indices(values)

    def _upload_columns(self, by_slot: list[Any]) -> list[Tensor]:
        return [self._upload(np.concatenate(column)) for column in zip(*by_slot, strict=True)]

    def _mask(self, masks: dict[int, bytes]) -> None:
        size = -(-self._vocab_size // 8)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
        packed = self._upload(np.frombuffer(joined, np.uint8)).view(len(masks), size, 1)
        bits = (packed >> torch.arange(8, dtype=torch.uint8, device=self._device) & 1).flatten(1)
        slots = self._select(list(masks))
        self._work[slots] = self._work[slots].masked_fill(bits[:, : self._vocab_size] == 0, -math.inf)


@dataclass(slots=True)
class _Owner:
    """Where one sequence's tokens are in `SeenTokens`."""

    index: int
    columns: "array[int]"  # for each of its `Penalties.token_ids`
    num_read: int  # of its `Penalties.history`


class SeenTokens:
    """Keeps on the device a column for each token that a penalized sequence has had, so a step uploads only the news.

    A column has four int32: the index of its sequence, the token's id, the bits of the float32 to subtract from its
    logit, and those of the repetition penalty.

    Columns are only added or changed. Once most of them belong to sequences that have ended, all are dropped, and each
    living sequence uploads its own again.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._clear()

    def entries(
        self, penalties: dict[int, Penalties], slot_size: int, spare_slot: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return where each column's logit lies among the slots, its repetition penalty and the amount to subtract.

        The columns of a sequence that has no slot in `penalties` get the `spare_slot`.
        """
        try:
            starts = self._catch_up(penalties, slot_size, spare_slot)
        except BaseException:  # such as a lack of memory; a column that was never written would point anywhere
            self._clear()
            raise
        indices, token_ids, amounts, factors = self._table[:, : self._size].unbind()
        at = upload(np.array(starts, np.int32), self._device).index_select(0, indices).add_(token_ids)
        return at.long(), factors.view(torch.float32), amounts.view(torch.float32)

    def _catch_up(self, penalties: dict[int, Penalties], slot_size: int, spare_slot: int) -> list[int]:
        """Upload the columns that are new or have changed. Return where each sequence's slot starts, by its index."""
        owners = list(map(self._owners.get, penalties.values()))
        if not all(owners):
            if self._is_mostly_dead():
                self._clear()
            owners = [self._owners.get(each) or self._add(each) for each in penalties.values()]
        starts = [spare_slot * slot_size] * self._num_owners
        changes: list[float] = []  # five numbers for each: the column, and then its four values
        for (slot, each), owner in zip(penalties.items(), owners, strict=True):
            assert owner
            starts[owner.index] = slot * slot_size
            for place in each.history[owner.num_read :]:
                if place == len(owner.columns):
                    owner.columns.append(self._size)
                    self._size += 1
                amount = each.frequency * each.counts[place] + each.presence
                changes += (owner.columns[place], owner.index, each.token_ids[place], amount, each.repetition)
            owner.num_read = len(each.history)
        if changes:  # a column may be there twice, but then with the same values
            self._make_room()
            columns, *values = np.array(changes, np.float64).reshape(-1, 5).T
            self._table.index_copy_(1, upload(columns.astype(np.int64), self._device), self._upload_table(*values))
        return starts

    def _clear(self) -> None:
        self._owners: WeakKeyDictionary[Penalties, _Owner] = WeakKeyDictionary()
        self._num_owners = 0  # with those that have ended
        self._table = torch.empty(4, 0, dtype=torch.int32, device=self._device)
        self._size = 0  # the columns in use

    def _is_mostly_dead(self) -> bool:
        """An owner counts as a column too, because some have no tokens."""
        num_living = sum(1 + len(owner.columns) for owner in self._owners.values())
        return self._num_owners + self._size > 2 * num_living

    def _add(self, penalties: Penalties) -> _Owner:
        first = self._size
        self._size += len(penalties.token_ids)
        owner = _Owner(self._num_owners, array("q", range(first, self._size)), len(penalties.history))
        self._owners[penalties] = owner
        self._num_owners += 1
        if penalties.token_ids:
            counts = np.array(penalties.counts)
            amounts = penalties.frequency * counts + penalties.presence * (counts > 0)
            self._make_room()
            columns = self._upload_table(owner.index, penalties.token_ids, amounts, penalties.repetition)
            self._table[:, first : self._size] = columns
        return owner

    def _make_room(self) -> None:
        old = self._table
        if self._size > old.shape[1]:
            self._table = old.new_empty(4, 2 * self._size)
            self._table[:, : old.shape[1]] = old

    def _upload_table(self, indices: Any, token_ids: Any, amounts: Any, factors: Any) -> Tensor:
        """Upload columns. Each argument has a value for every column, or one for all."""
        table = np.empty((4, len(token_ids)), np.int32)
        table[0] = indices
        table[1] = token_ids
        table.view(np.float32)[2] = amounts
        table.view(np.float32)[3] = factors
        return upload(table, self._device)
