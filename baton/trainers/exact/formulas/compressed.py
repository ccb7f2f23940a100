"""The steps of compressed attention within one sequence."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.models.architecture import Unpooled

SINK_SIZE = 8  # the dimensions that a sink adds to a head. A GPU's fused attention needs a multiple of 8


def turned(heads: Tensor, angles: Tensor, direction: int = 1) -> Tensor:
    """Rotate the pairs of neighbours at the end of [rows, heads, size], by angles [rows, (cos, sin), pairs]."""
    cos, sin = angles.split(1, 1)
    plain, pairs = heads.tensor_split([-2 * angles.shape[2]], 2)
    x, y = pairs.unflatten(2, (-1, 2)).unbind(3)
    sin = sin * direction
    return torch.cat([plain, torch.stack([x * cos - y * sin, y * cos + x * sin], 3).flatten(2)], 2)


def pooled(part: Unpooled, values: Tensor, gates: Tensor, position_bias: Tensor) -> Tensor:
    """Return [complete groups, size], before the norm."""
    num_groups = len(values) // part.stride
    values, gates = (
        each[: num_groups * part.stride].unflatten(0, (num_groups, part.stride)) for each in (values, gates)
    )
    gates = gates + position_bias
    if part.overlaps:
        values = _after_the_group_before(values, 0.0)
        gates = _after_the_group_before(gates, -torch.inf)
    return (values * gates.softmax(1)).sum(1)


def _after_the_group_before(groups: Tensor, missing: float) -> Tensor:
    """Join the first halves of the previous group's tokens to the second halves of each group's own."""
    for_next, own = groups.chunk(2, 2)
    return torch.cat([functional.pad(for_next, (0, 0, 0, 0, 1, 0), value=missing)[:-1], own], 1)


def seen_entries(num_tokens: int, stride: int, chosen: Tensor | None, device: torch.device) -> Tensor:
    """Mark, in [tokens, entries], the groups that are complete at each token, or those of them that it has `chosen`."""
    num_entries = num_tokens // stride
    num_complete = torch.arange(1, num_tokens + 1, device=device)[:, None] // stride
    is_complete = torch.arange(num_entries, device=device) < num_complete
    if chosen is None:
        return is_complete
    is_filled = torch.arange(chosen.shape[1], device=device) < num_complete
    with_spare_column = is_complete.new_zeros(num_tokens, num_entries + 1)
    return with_spare_column.scatter_(1, chosen.where(is_filled, num_entries).long(), value=True)[:, :-1]


def attended(queries: Tensor, keys: Tensor, entries: Tensor, is_seen: Tensor, sinks: Tensor, window: int) -> Tensor:
    """Attend to the window, and to the entries that `is_seen` marks for each token. Return [tokens, heads, size].

    A sink is one more key, which picks the sink's score out of some more dimensions of each query.
    """
    num_tokens, num_heads, size = queries.shape
    scale = size**-0.5
    sink_scores = (sinks / (scale * SINK_SIZE))[:, None].expand(num_tokens, -1, SINK_SIZE)
    query = torch.cat([queries, sink_scores.to(queries.dtype)], 2).transpose(0, 1)[None]
    sink_key = functional.pad(keys.new_ones(1, SINK_SIZE), (size, 0))
    key = torch.cat([sink_key, functional.pad(torch.cat([entries, keys]), (0, SINK_SIZE))])
    key = key.to(queries.dtype).expand(1, num_heads, -1, -1)
    in_window = is_seen.new_ones(num_tokens, num_tokens).tril().triu(1 - window)
    mask = torch.cat([is_seen.new_ones(num_tokens, 1), is_seen, in_window], 1)
    return functional.scaled_dot_product_attention(query, key, key, mask, scale=scale)[0, ..., :size].transpose(0, 1)
