"""Attention over the tokens that the forward pass has chosen. The choice has no gradient, so an indexer gets zeros."""

import torch
from torch import Tensor
from torch.nn import functional


def attend_to_chosen(queries: Tensor, keys: Tensor, values: Tensor, chosen: Tensor, *, scale: float) -> Tensor:
    """Attend within one sequence, given as [tokens, heads, size]. `chosen` is as `choose_entries` returns it."""
    length, top_k = chosen.shape
    is_filled = torch.ones(length, top_k, dtype=torch.bool, device=chosen.device).tril()
    positions = chosen.where(is_filled, chosen[:, :1]).long()
    mask = is_filled.new_zeros(length, length).scatter_(1, positions, value=True)
    query, key, value = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)[0].transpose(0, 1)
