"""DeltaNet's recurrence in chunks, for its gradient. A token at a time, autograd would keep a state for every token.

Within a chunk, let S be the state before it, and g[t] the sum of the log decays up to token t. Each token adds the
outer product of its key and a delta to the state, and the deltas follow from one triangular system:

    delta[t] = beta[t] * (value[t] - e^g[t] key[t] S - sum over s < t of e^(g[t] - g[s]) (key[t] . key[s]) delta[s])
    output[t] = e^g[t] query[t] S + sum over s <= t of e^(g[t] - g[s]) (query[t] . key[s]) delta[s]
"""

import torch
from torch import Tensor

_CHUNK = 64  # tokens. A chunk's own work grows with its square, and the number of states that are kept falls with it


def delta_rule(queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor) -> Tensor:
    """Return one sequence's outputs. The first three are [tokens, heads, size], and the others [tokens, heads]."""
    given = queries, keys, values, betas[..., None], log_decays[..., None]
    state = keys.new_zeros(keys.shape[1], keys.shape[2], values.shape[2])
    outputs = []
    for query, key, value, beta, log_decay in zip(
        *(each.transpose(0, 1).split(_CHUNK, 1) for each in given), strict=True
    ):
        total = log_decay.cumsum(1)
        is_later = torch.ones(total.shape[1], total.shape[1], dtype=torch.bool, device=total.device).triu(1)
        decays = (total - total.mT).masked_fill(is_later, -torch.inf).exp()  # [heads, t, s]
        targets = beta * (value - total.exp() * key @ state)
        # The solver reads only what lies below the diagonal.
        deltas = torch.linalg.solve_triangular(beta * decays * (key @ key.mT), targets, upper=False, unitriangular=True)
        outputs.append(total.exp() * query @ state + (decays * (query @ key.mT)) @ deltas)
        state = total[:, -1:].exp() * state + (decays[:, -1, :, None] * key).mT @ deltas
    return torch.cat(outputs, 1).transpose(0, 1)
