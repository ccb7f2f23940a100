"""The recurrence of DeltaNet and Mamba2 in chunks, for its gradient. Else autograd would keep a state for every token.

`baton/models/architecture/recurrent.py` has the formulas. A gradient needs no exact bits, so these chunks are longer.
"""

import torch
from torch import Tensor

_CHUNK = 64  # tokens. A chunk's own work grows with its square, and the number of states that are kept falls with it


def recur(
    queries: Tensor, keys: Tensor, values: Tensor, factors: Tensor, log_decays: Tensor, *, has_delta_rule: bool
) -> Tensor:
    """Return one sequence's outputs. The first three are [tokens, heads, size], and the others [tokens, heads].

    `factors` are DeltaNet's betas, or Mamba2's steps.
    """
    given = queries, keys, values, factors[..., None], log_decays[..., None]
    state = keys.new_zeros(keys.shape[1], keys.shape[2], values.shape[2])
    outputs = []
    for query, key, value, factor, log_decay in zip(
        *(each.transpose(0, 1).split(_CHUNK, 1) for each in given), strict=True
    ):
        total = log_decay.cumsum(1)
        is_later = torch.ones(total.shape[1], total.shape[1], dtype=torch.bool, device=total.device).triu(1)
        decays = (total - total.mT).masked_fill(is_later, -torch.inf).exp()  # [heads, t, s]
        if has_delta_rule:
            targets = factor * (value - total.exp() * key @ state)
            overlaps = factor * decays * (key @ key.mT)  # the solver reads only what lies below the diagonal
            updates = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
        else:
            updates = factor * value
        outputs.append(total.exp() * query @ state + (decays * (query @ key.mT)) @ updates)
        state = total[:, -1:].exp() * state + (decays[:, -1, :, None] * key).mT @ updates
    return torch.cat(outputs, 1).transpose(0, 1)
