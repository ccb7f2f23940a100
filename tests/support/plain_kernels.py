"""The kernels in plain torch. They are the Triton kernels' twins, and state their meaning.

Torch picks its order of adding, and its way to a sigmoid, by a tensor's shape and address. So each row is copied out
and computed alone, and whatever spans a rank's heads or features goes through `_sum` and `_sigmoid`.
"""

from itertools import pairwise

import torch
from torch import Tensor

from baton.engine.torch.kernels.batch import NO_SLOT, Batch
from baton.engine.torch.kernels.interface import (
    LEAST_FP8_PEAK,
    NO_EXPERT,
    Choices,
    Connection,
    Entries,
    Gains,
    Heads,
    Latents,
    Paged,
    Parts,
    Recurrence,
    Slices,
    Turning,
    Weight,
    query_dtype,
)
from baton.models.architecture import Activation, DeltaNet, Routing, SquaredRelu
from baton.models.formats.matrix import MIDDLE_CODE
from baton.models.tensors.slices import tree_sum
from tests.support.plain_tower_kernels import *  # noqa: F403 (a `RunnerSpec` names one module for all kernels)

_FLOAT4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def add_up(parts: Parts, out: Tensor | None = None) -> Tensor:
    total = tree_sum(parts.values.float().unbind())
    if parts.shared is not None:
        shared = tree_sum(parts.shared.unbind())
        total = total + (shared if parts.shared_gates is None else gate(shared, parts.shared_gates))
    return total.contiguous() if out is None else out.copy_(total)


def add_and_norm(hidden: Tensor, parts: Parts, norm: Gains | None, dtype: torch.dtype) -> Tensor:
    whole = add_up(parts)
    hidden += (torch.stack([_norm(_alone(row), parts.norm) for row in whole]) if parts.norm else whole) * parts.scale
    if parts.stream_scale is not None:
        hidden *= parts.stream_scale
    return torch.stack([_norm(_alone(row), norm) if norm else row for row in hidden]).to(dtype)


def read_streams(
    streams: Tensor, connection: Connection, norm: Gains | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    gates = torch.stack([_stream_gates(_alone(row), connection) for row in streams])
    count = connection.part.num_streams
    sums = _sum(streams.unflatten(1, (count, -1)) * gates[:, :count, None], 1)
    return torch.stack([_norm(_alone(row), norm) if norm else row for row in sums]).to(dtype), gates


def write_streams(streams: Tensor, parts: Parts, gates: Tensor) -> None:
    outputs = add_up(parts) * parts.scale
    before = streams.unflatten(1, (-1, outputs.shape[1]))
    by_stream = gates.unflatten(1, (-1, before.shape[1]))[..., None]
    before.copy_(by_stream[:, 1] * outputs[:, None] + _sum(by_stream[:, 2:] * before[:, :, None], 1))


def matmul(
    inputs: Tensor,
    weight: Weight,
    out: Tensor | None = None,
    choices: Choices | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    products = torch.stack(_products(inputs, weight, choices))
    products = products if addend is None else products + addend
    return products.to(inputs.dtype) if out is None else out.copy_(products)


def tower_matmul(inputs: Tensor, weight: Weight, out: Tensor, addend: Tensor | None = None) -> Tensor:
    """A tile is always computed alone, so its rows can go together."""
    inputs = _in_fp8(inputs, weight.input_group) if weight.input_group else inputs
    products = torch.nn.functional.linear(inputs.float(), _widened(weight, inputs), weight.bias)
    return out.copy_(products if addend is None else products + addend)


def sliced_matmul(
    inputs: Tensor,
    weight: Weight,
    out: Tensor | None = None,
    choices: Choices | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    assert weight.slices
    columns = [slice(*pair) for pair in pairwise(weight.slices.edges.tolist())]
    sums = [torch.stack(_products(inputs, weight._replace(bias=None), choices, each)) for each in columns]
    for extra in (weight.bias, addend):
        if extra is not None:
            sums[0] += extra
    return _as_addends(sums, out)


def gated_matmul(
    inputs: Tensor,
    weight: Weight,
    activation: Activation | SquaredRelu,
    choices: Choices | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    def activated(row: Tensor) -> Tensor:
        if isinstance(activation, SquaredRelu):
            return row.relu().square()
        gates = row[0::2].clamp(max=activation.limit)
        ups = row[1::2].clamp(-activation.limit, activation.limit) + activation.up_offset
        return gates * _sigmoid(gates * (activation.linear + activation.cubic * gates * gates)) * ups

    products = _products(inputs, weight, choices)
    products = products if addend is None else list(map(torch.add, products, addend))
    return torch.stack([activated(row) for row in products]).to(inputs.dtype)


def choose(
    logits: Tensor, routing: Routing, choice_bias: Tensor | None, batch: Batch, own: range, table: Tensor | None = None
) -> Choices:
    named = [None] * len(logits) if table is None else table[batch.token_ids].long()
    chosen = [_choose_for(_alone(row), routing, choice_bias, each) for row, each in zip(logits, named, strict=True)]
    experts, weights = (torch.stack(each) for each in zip(*chosen, strict=True))
    experts[int(batch.num_tokens) :] = NO_EXPERT
    taken = [(experts.flatten() == expert).nonzero().flatten() for expert in own]
    slots = logits.new_zeros(len(own), len(logits) if table is None else experts.numel(), dtype=torch.int32)
    for listed, each in zip(slots, taken, strict=True):
        listed[: len(each)] = each
    counts = torch.tensor([len(each) for each in taken], device=logits.device)
    return Choices(experts.int(), weights, slots, counts.int(), logits.shape[1])


def combine(outputs: Tensor, choices: Choices, slices: Slices, out: Tensor | None = None) -> Tensor:
    weighted = outputs.view(*choices.weights.shape, -1) * choices.weights[..., None]
    experts = choices.experts[..., None]
    edges = pairwise(slices.edges.tolist())
    return _as_addends(
        [_sum(weighted.where((first <= experts) & (experts < stop), 0), 1) for first, stop in edges], out
    )


def head_squares(qkv: Tensor, num_heads: int, head_dim: int) -> Tensor:
    return _sum(qkv.view(len(qkv), -1, head_dim)[:, :num_heads].float().square())


def rotate_and_cache(qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch, kv_scales: Tensor | None = None) -> Tensor:
    _, num_kv_heads, _, _, head_dim = cache.shape
    rotated = []
    for row, (position, slot) in enumerate(zip(batch.positions.tolist(), batch.slots.tolist(), strict=True)):
        queries, keys, values = _alone(qkv[row]).view(-1, head_dim).tensor_split([-2 * num_kv_heads, -num_kv_heads])
        if heads.norm:
            wide = _mean_squares(heads, row, num_kv_heads, head_dim)
            edges = [len(queries), len(queries) + num_kv_heads]
            query_gains, key_gains, value_gains = heads.norm.values.tensor_split(edges)
            queries = _norm(queries, Gains(query_gains, heads.norm.eps), wide[0])
            keys = _norm(keys, Gains(key_gains, heads.norm.eps), wide[1])
            values = _norm(values, Gains(value_gains, heads.norm.eps)) if len(value_gains) else values
        rotated.append(_rotate(queries, heads.angles[position]))
        _write(cache, slot, torch.stack([_rotate(keys, heads.angles[position]), values], 1), kv_scales)
    return torch.stack(rotated).to(query_dtype(cache))


def join_and_cache(
    given: Latents, norm: Gains, angles: Tensor, cache: Tensor, batch: Batch, kv_scales: Tensor | None = None
) -> Tensor:
    queries = []
    for row, (position, slot) in enumerate(zip(batch.positions.tolist(), batch.slots.tolist(), strict=True)):
        latent, key = _alone(given.latents[row]).tensor_split([len(norm.values)])
        _write(cache, slot, torch.cat([_norm(latent, norm), _rotate(key, angles[position])]), kv_scales)
        queries.append(torch.cat([given.absorbed[row], _rotate(_alone(given.rotated[row]), angles[position])], 1))
    return torch.stack(queries).to(query_dtype(cache))


def index_and_cache(
    queries: Tensor, keys: Tensor, norm: Gains, bias: Tensor, angles: Tensor, cache: Tensor, batch: Batch
) -> Tensor:
    turned = []
    for row, (position, slot) in enumerate(zip(batch.positions.tolist(), batch.slots.tolist(), strict=True)):
        key = _alone(keys[row])
        _write(cache, slot, _rotate(_norm(key - _sum(key) / len(key), norm) + bias, angles[position]))
        turned.append(_rotate(_alone(queries[row]), angles[position]))
    return torch.stack(turned).to(query_dtype(cache))


def choose_entries(
    queries: Tensor, head_weights: Tensor, cache: Tensor, batch: Batch, top_k: int, stride: int = 1
) -> Tensor:
    block_size = cache.shape[3]
    chosen = batch.positions.new_zeros(len(queries), top_k)
    for first_row, num_tokens, first_position, table in batch.spans.tolist():
        for row, position in enumerate(range(first_position, first_position + num_tokens), first_row):
            seen = torch.arange((position + 1) // stride, device=cache.device)
            keys = cache[batch.tables[table + seen // block_size], 0, 0, seen % block_size].float()
            scores = _sum(_sum(keys[:, None] * _alone(queries[row])).relu() * head_weights[row])
            best = scores.sort(descending=True, stable=True).indices[:top_k]
            chosen[row, : len(best)] = best.sort().values
    return chosen


def keep_tap(hidden: Tensor, cache: Tensor, batch: Batch) -> None:
    for row, slot in zip(hidden, batch.slots.tolist(), strict=True):
        _write(cache, slot, row)


def copy_slots(cache: Tensor, batch: Batch) -> None:
    for source, target, first, stop in batch.copies.tolist():
        cache[target, :, :, first:stop] = cache[source, :, :, first:stop]


def attend(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    window: int,
    scale: float,
    out: Tensor,
    sinks: Tensor | None = None,
    kv_scales: Tensor | None = None,
    chosen: Tensor | None = None,
    num_ahead: Tensor | None = None,
) -> None:
    _, num_kv_heads, _, block_size, head_dim = cache.shape
    for first_row, num_tokens, first_position, table in batch.spans.tolist():
        for row, position in enumerate(range(first_position, first_position + num_tokens), first_row):
            last = position if num_ahead is None else position + int(num_ahead[row])
            seen = torch.arange(max(position + 1 - window, 0), last + 1, device=cache.device)
            if chosen is not None:
                seen = chosen[row, : position + 1].long()
            kept = cache[batch.tables[table + seen // block_size], :, :, seen % block_size].float().permute(2, 1, 0, 3)
            if kv_scales is not None:
                kept = kept * kv_scales.T[: len(kept), :, None, None]
            keys, values = kept[0], kept[-1, ..., : out.shape[2]]  # each [KV heads, positions, size]
            scores = _sum(_alone(queries[row]).view(num_kv_heads, -1, 1, head_dim) * keys[:, None]) * scale
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(num_kv_heads, -1, 1)], 2)
            weights = (scores - scores.amax(2, keepdim=True)).exp()
            sums = _sum(weights[:, :, None, : len(seen)] * values.mT[:, None])
            out[row] = (sums / _sum(weights)[..., None]).flatten(0, 1)


def turn_heads(heads: Tensor, turning: Turning, batch: Batch, dtype: torch.dtype, direction: int = 1) -> Tensor:
    pairs = zip(heads, batch.positions.tolist(), strict=True)
    return torch.stack([_norm_and_turn(_alone(row), turning, position, direction) for row, position in pairs]).to(dtype)


def keep_keys(keys: Tensor, turning: Turning, window: Paged) -> None:
    keep_tap(turn_heads(keys, turning, window.batch, torch.float32), *window)


def pool(unpooled: Paged, position_bias: Tensor, turning: Turning, entries: Paged) -> None:
    stride, num_gates, size = position_bias.shape
    for row, num_tokens, position, table in unpooled.batch.spans.tolist():
        if not num_tokens or (position + 1) % stride:
            continue
        oldest = position + 1 - num_gates * stride
        tokens = torch.arange(max(oldest, 0), position + 1, device=position_bias.device)
        parts = (tokens - oldest) // stride
        kept = _vectors(unpooled, table, tokens).view(len(tokens), 2, num_gates, size)
        values, gates = kept[torch.arange(len(tokens)), :, parts].unbind(1)
        gates = gates + position_bias[tokens % stride, parts]
        weights = (gates - gates.amax(0)).exp()
        entry = _norm_and_turn(_sum(weights * values, 0) / _sum(weights, 0), turning, position + 1 - stride)
        _write(entries.cache, int(entries.batch.slots[row]) // stride, entry)


def attend_compressed(
    queries: Tensor, sinks: Tensor, window: Paged, width: int, entries: Entries | None, out: Tensor
) -> None:
    for span, (row, num_tokens, position, table) in enumerate(window.batch.spans.tolist()):
        if not num_tokens:
            continue
        seen = _vectors(window, table, torch.arange(max(position + 1 - width, 0), position + 1, device=out.device))
        if entries:
            indices = torch.arange((position + 1) // entries.stride, device=out.device)
            indices = indices if entries.chosen is None else entries.chosen[row, : len(indices)]
            seen = torch.cat([_vectors(entries.paged, int(entries.paged.batch.spans[span, 3]), indices), seen])
        scores = _sum(_alone(queries[row])[:, None] * seen) * seen.shape[1] ** -0.5
        scores = torch.cat([scores, sinks[:, None]], 1)
        weights = (scores - scores.amax(1, keepdim=True)).exp()
        out[row] = _sum(weights[:, None, :-1] * seen.T) / _sum(weights)[:, None]


def recur(projected: Tensor, controls: Tensor, net: Recurrence, cache: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """It takes a token at a time, from the start of the unfinished chunk, and uses none of the chunks' formulas."""
    part = net.part
    outputs = projected.new_zeros(len(projected), *net.gains.shape, dtype=torch.float32)
    slots = batch.slots.tolist()
    for first_row, num_tokens, position, table in batch.spans.tolist():
        state = cache[batch.tables[table]].clone() if position else torch.zeros_like(cache[0])
        tail, keys, values, kept_controls, at_edge = _state_parts(state, net)
        matrices = at_edge.clone()
        for place in range(position % part.CHUNK):
            matrices = _moved_on(matrices, keys[:, place], values[:, place], kept_controls[..., place], net)
        for row in range(first_row, first_row + num_tokens):
            place = (position + row - first_row) % part.CHUNK
            query, keys[:, place], values[:, place] = _convolved(_alone(projected[row]), tail, net)
            kept_controls[..., place] = controls[row].view(-1, len(state), part.sharing).permute(1, 2, 0)
            matrices = _moved_on(matrices, keys[:, place], values[:, place], kept_controls[..., place], net)
            if isinstance(part, DeltaNet):
                query = _of_length_one(query) * part.key_dim**-0.5
            outputs[row] = _sum(matrices * query[:, None, None, :, None], 3).view_as(net.gains)
            outputs[row] += values[:, place].reshape(net.gains.shape) * net.scalars[:, 2:]
            if place == part.CHUNK - 1:
                at_edge.copy_(matrices)
            if slots[row] != NO_SLOT:
                cache[slots[row]] = state
    gates = projected[:, -net.gains.numel() :]
    gated = outputs * torch.stack([_silu(_alone(row)) for row in gates]).view_as(outputs)
    return gated, _sum((outputs if isinstance(part, DeltaNet) else gated).square())


def norm_groups(gated: Tensor, squares: Tensor, rank: int, net: Recurrence, dtype: torch.dtype) -> Tensor:
    part = net.part
    count = part.heads_per_norm
    of_groups = _sum(squares.transpose(0, 1).reshape(len(gated), -1, count))
    scales = 1 / (of_groups / (count * part.value_dim) + part.norm.eps).sqrt()
    own = scales.repeat_interleave(count, 1).chunk(len(squares), 1)[rank]
    return (gated * own[:, :, None] * net.gains)[:, :, : part.value_dim].flatten(1).to(dtype)


def cap_logits(logits: Tensor, cap: float) -> None:
    logits.copy_(cap * (2 * _sigmoid(2 * logits / cap) - 1))


def gate(values: Tensor, gates: Tensor) -> Tensor:
    return (values * _sigmoid(gates.float())).to(values.dtype)


def _state_parts(state: Tensor, net: Recurrence) -> tuple[Tensor, ...]:
    """Return views of a state [heads, floats], in the order of `StateLayout`."""
    part = net.part
    key_size, _ = part.padded_sizes
    tail, keys, values, controls, matrices = state.tensor_split(part.state_layout[:-1], 1)
    return (
        tail.unflatten(1, (part.TAPS - 1, -1)),
        keys.unflatten(1, (part.CHUNK, -1)),
        values.unflatten(1, (part.CHUNK, part.sharing, -1, part.STRIP)),
        controls.unflatten(1, (part.sharing, 2, part.CHUNK))[:, :, : 2 if isinstance(part, DeltaNet) else 1],
        matrices.unflatten(1, (part.sharing, -1, key_size, part.STRIP)),
    )


def _convolved(projected: Tensor, tail: Tensor, net: Recurrence) -> tuple[Tensor, Tensor, Tensor]:
    """Return each head's query, key and values for one token, and move the convolution's tail on."""
    size, _ = net.part.padded_sizes
    num_values = tail.shape[2] - 2 * size
    inputs = [torch.cat([projected[query:][: 2 * size], projected[at:][:num_values]]) for query, at, _ in net.columns]
    recent = torch.cat([tail, torch.stack(inputs)[:, None]], 1)
    tail.copy_(recent[:, 1:])
    query, key, values = _silu(_sum(recent * net.taps[:, :-1], 1) + net.taps[:, -1]).tensor_split([size, 2 * size], 1)
    return query, key, values.unflatten(1, (net.part.sharing, -1, net.part.STRIP))


def _moved_on(matrices: Tensor, key: Tensor, values: Tensor, controls: Tensor, net: Recurrence) -> Tensor:
    """Return the matrices [heads, sharing, strips, key, STRIP] after one more token."""
    by_head = *controls.shape[:2], 1, 1, 1
    decay = controls[:, :, 0].flatten() + net.scalars[:, 1]
    steps = decay.clamp(min=0) + (-decay.abs()).exp().log1p()
    matrices = matrices * (-net.scalars[:, 0] * steps).exp().view(by_head)
    if not isinstance(net.part, DeltaNet):
        return matrices + key[:, None, None, :, None] * (values.unsqueeze(3) * steps.view(by_head))
    key = _of_length_one(key)[:, None, None, :, None]
    unknown = values - _sum(matrices * key, 3)
    return matrices + key * (unknown.unsqueeze(3) * _sigmoid(controls[:, :, 1]).view(by_head))


def _of_length_one(heads: Tensor) -> Tensor:
    return heads * (_sum(heads.square())[:, None] + DeltaNet.UNIT_EPS).rsqrt()


def _vectors(paged: Paged, table: int, indices: Tensor) -> Tensor:
    """Return some of one sequence's tokens or entries, in float32."""
    per_block = paged.cache.shape[3]
    return paged.cache[paged.batch.tables[table + indices // per_block], 0, 0, indices % per_block].float()


def _norm_and_turn(vectors: Tensor, turning: Turning, position: int, direction: int = 1) -> Tensor:
    vectors = _norm(vectors, turning.norm) if turning.norm else vectors
    cos, sin = turning.angles[position]
    plain, turned = vectors.tensor_split([-2 * len(cos)], -1)
    x, y = turned.unflatten(-1, (-1, 2)).unbind(-1)
    sin = sin * direction
    return torch.cat([plain, torch.stack([x * cos - y * sin, y * cos + x * sin], -1).flatten(-2)], -1)


def _write(cache: Tensor, slot: int, kept: Tensor, kv_scales: Tensor | None = None) -> None:
    if kv_scales is not None:
        kept = kept / kv_scales[:, : cache.shape[2], None]
    if cache.dtype == torch.float8_e4m3fn:
        kept = kept.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
    if slot != NO_SLOT:
        cache[slot // cache.shape[3], :, :, slot % cache.shape[3]] = kept


def _alone(row: Tensor) -> Tensor:
    return row.to(torch.float32, copy=True)


def _sum(terms: Tensor, dim: int = -1) -> Tensor:
    """Add from first to last, whatever the other axes hold."""
    return terms.cumsum(dim).select(dim, -1).clone() if terms.shape[dim] else terms.sum(dim)


def _sigmoid(values: Tensor) -> Tensor:
    """Torch's own takes another formula for the values that do not fill a vector."""
    return 1 / (1 + (-values).exp())


def _silu(values: Tensor) -> Tensor:
    return values * _sigmoid(values)


def _as_addends(slices: list[Tensor], out: Tensor | None) -> Tensor:
    if out is None:
        return torch.stack(slices)
    each = len(slices) // len(out)
    return out.copy_(torch.stack([tree_sum(slices[first : first + each]) for first in range(0, len(slices), each)]))


def _mean_squares(heads: Heads, row: int, num_kv_heads: int, head_dim: int) -> list[Tensor | None]:
    """Return those of a row's queries and of its keys, if a norm spans all heads."""
    if heads.squares is None:
        return [None, None]
    queries, keys = heads.squares[:, row].tensor_split([-num_kv_heads], 1)
    return [_sum(each.flatten()) / (each.numel() * head_dim) for each in (queries, keys[:: heads.kv_copies])]


def _products(inputs: Tensor, weight: Weight, choices: Choices | None, columns: slice = slice(None)) -> list[Tensor]:
    if choices is None:
        inputs = _in_fp8(inputs, weight.input_group) if weight.input_group else inputs
        widened = _widened(weight, inputs)[:, columns]
        products = [_sum(widened * _alone(row)) for row in inputs[:, columns]]
        return products if weight.bias is None else [product + weight.bias for product in products]
    num_slots = choices.experts.numel()
    products = [inputs.new_zeros(weight.num_features, dtype=torch.float32)] * num_slots
    for expert in choices.counts.nonzero().flatten().tolist():
        slots = choices.slots[expert, : choices.counts[expert]]
        own = Weight(*(each[expert] if isinstance(each, Tensor) else each for each in weight))  # type: ignore[arg-type]
        results = _products(inputs[slots // (num_slots // len(inputs))], own, None, columns)
        for slot, result in zip(slots.tolist(), results, strict=True):
            products[slot] = result
    return products


def _in_fp8(inputs: Tensor, group: int) -> Tensor:
    """Return what the inputs stand for once they are rounded, in float32."""

    def rounded(some: Tensor) -> Tensor:
        scales = some.abs().amax(1, keepdim=True).clamp(min=LEAST_FP8_PEAK) / some.new_tensor([448.0])
        return (some / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales

    return torch.cat([rounded(some) for some in inputs.float().split(group, 1)], 1)


def _widened(weight: Weight, inputs: Tensor) -> Tensor:
    """Rounded to the inputs' dtype, and then in float32."""
    values = weight.values
    if weight.scales is None:
        return values.float()
    groups = torch.arange(inputs.shape[1], device=values.device) // weight.group_size
    if weight.group_ids is not None:
        groups = weight.group_ids.long()
    scales = (weight.scales.float() - 127).exp2() if weight.scales.dtype == torch.uint8 else weight.scales.float()
    if weight.feature_scales is not None:
        scales = scales * weight.feature_scales
    if values.dtype == torch.uint8:
        codes = torch.stack([values & 0xF, values >> 4], -1).flatten(1)[:, : inputs.shape[1]]
        if weight.is_float4:
            values = torch.tensor(_FLOAT4, device=codes.device)[codes.long()]
        else:
            values = codes.float() - (MIDDLE_CODE if weight.zeros is None else weight.zeros[groups].T)
    return (values.float() * scales[groups].T).to(inputs.dtype).float().contiguous()


def _stream_gates(row: Tensor, connection: Connection) -> Tensor:
    part, projection, scales, biases = connection
    products = projection @ row * (_sum(row.square()) / len(row) + part.norm_eps).rsqrt()
    scales = scales.repeat_interleave(torch.tensor(part.run_lengths, device=row.device))
    logits = (products * scales + biases).view(-1, part.num_streams)
    reading = _sigmoid(logits[0]) + part.eps
    if not part.num_rounds:
        return reading
    mix = _alone(logits[2:]).softmax(1) + part.eps
    for axis in [0, *[1, 0] * (part.num_rounds - 1)]:
        mix = mix / (_sum(mix, axis).unsqueeze(axis) + part.eps)
    return torch.cat([reading, 2 * _sigmoid(logits[1]), mix.flatten()])


def _choose_for(
    logits: Tensor, routing: Routing, choice_bias: Tensor | None, named: Tensor | None
) -> tuple[Tensor, Tensor]:
    def best(keys: Tensor, count: int) -> Tensor:
        return keys.sort(descending=True, stable=True).indices[:count]

    if routing.scoring == "softmax":
        scores, keys = logits.softmax(0), logits
    else:
        scores = keys = logits.sigmoid() if routing.scoring == "sigmoid" else torch.nn.Softplus()(logits).sqrt()
    keys = keys if choice_bias is None else keys + choice_bias
    if routing.top_groups < routing.num_groups:
        groups = keys.view(routing.num_groups, -1)
        kept = best(groups.topk(2).values.sum(1), routing.top_groups)
        keys = torch.full_like(groups, -torch.inf).index_copy_(0, kept, groups[kept]).flatten()
    experts = best(keys, routing.top_k).sort().values if named is None else named
    weights = scores[experts]
    return experts, (weights / (weights.sum() + 1e-20) if routing.normalized else weights) * routing.scale


def _norm(vectors: Tensor, gains: Gains, mean_square: Tensor | None = None) -> Tensor:
    mean_square = _sum(vectors.square())[..., None] / vectors.shape[-1] if mean_square is None else mean_square
    return vectors * (mean_square + gains.eps).rsqrt() * gains.values


def _rotate(vectors: Tensor, angles: Tensor) -> Tensor:
    x, y = vectors.chunk(2, -1)
    rest = 0, x.shape[-1] - angles.shape[1]
    cos, sin = torch.nn.functional.pad(angles[0], rest, value=1), torch.nn.functional.pad(angles[1], rest)
    return torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
