"""Plain torch twins of the compiled sampling routines. They state the meaning, and sort freely."""

import torch

from baton.engine.sampling.routines import Strategy


class TorchRoutines:
    def __init__(self):
        self._rows = {}
        self._token_ids = {}
        self._peaks = {}

    def reserve(self, num_slots):
        pass

    def load(self, logits, rows, slots):
        for row, slot in zip(rows, slots, strict=True):
            self._rows[slot] = torch.tensor(logits[row])

    def edit(self, edits):
        for slot, (bias, bans, allowed) in edits.items():
            row = self._rows[slot]
            if bias:
                row[bias[0]] += torch.tensor(bias[1])
            for banned in bans:
                row[banned] = -torch.inf
            if allowed is not None:
                bits = int.from_bytes(allowed, "little")
                row[[token_id for token_id in range(len(row)) if not bits >> token_id & 1]] = -torch.inf

    def penalize(self, penalties):
        for slot, each in penalties.items():
            row = self._rows[slot]
            seen, counts = (torch.tensor(list(values), dtype=torch.int64) for values in (each.token_ids, each.counts))
            row[seen] = torch.where(row[seen] > 0, row[seen] / each.repetition, row[seen] * each.repetition)
            row[seen] -= each.frequency * counts + each.presence * (counts > 0)

    def draw(self, strategy, slots, settings):
        for index, slot in enumerate(slots):
            row = self._rows[slot]
            self._peaks[slot] = row.max().item()
            if strategy is Strategy.GREEDY:
                self._token_ids[slot] = row.argmax().item()
                continue
            temperature, min_p, top_k, top_p, uniform = settings[index]
            row = (row - row.max()) / temperature
            row[row.exp() < min_p] = -torch.inf
            if strategy in (Strategy.TOP_K, Strategy.TOP_K_TOP_P):
                row[row < row.topk(min(int(top_k), len(row))).values[-1]] = -torch.inf
            if strategy in (Strategy.TOP_P, Strategy.TOP_K_TOP_P):
                ordered = row.sort(descending=True).values
                row[row < ordered[(ordered.double().softmax(0).cumsum(0) < top_p).sum()]] = -torch.inf
            self._rows[slot] = row
            self._token_ids[slot] = (row.double().softmax(0).cumsum(0) <= uniform).sum().item()

    def log_softmax(self, slots):
        for slot in slots:
            self._peaks[slot] = self._rows[slot].max().item()
            self._rows[slot] = self._rows[slot].log_softmax(0)

    def drawn(self, num_slots):
        return [self._token_ids.get(slot, 0) for slot in range(num_slots)]

    def results(self, num_slots):
        results = self.drawn(num_slots), [self._peaks[slot] for slot in range(num_slots)]
        return lambda: results

    def values(self, slots, token_ids=None):
        token_ids = token_ids or [self._token_ids[slot] for slot in slots]
        return [self._rows[slot][token_id].item() for slot, token_id in zip(slots, token_ids, strict=True)].copy

    def top(self, slots, count):
        values, ids = torch.stack([self._rows[slot] for slot in slots]).sort(descending=True, stable=True)
        return lambda: (ids[:, :count].numpy(), values[:, :count].numpy())

    def probabilities(self, slot):
        return self._rows[slot].double().softmax(0).numpy()
