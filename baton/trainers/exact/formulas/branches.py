"""Each part of a description as a formula in torch, from which an operation's backward pass takes its gradient.

A formula is evaluated at the rows that the forward pass really had, with its experts and its rounding of KV. Only the
gradient is used, so a branch's last product is not computed unless something reads it.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton.models.architecture import (
    NO_WINDOW,
    Activation,
    Attention,
    Beside,
    Branch,
    CompressedAttention,
    Compressor,
    DeltaNet,
    Experts,
    HyperConnection,
    LatentAttention,
    Linear,
    Mamba2,
    Mlp,
    Norm,
    Routing,
    SquaredRelu,
)
from baton.models.rope import Rope
from baton.trainers.exact.formulas import compressed
from baton.trainers.exact.formulas.chosen import attend_to_chosen
from baton.trainers.exact.formulas.compressed import SINK_SIZE
from baton.trainers.exact.formulas.recurrence import recur
from baton.trainers.exact.formulas.streams import Gates
from baton.trainers.exact.sequences import Sequences
from baton.trainers.exact.tensors import Tensors


class Precision(NamedTuple):
    products: torch.dtype  # of the inputs of matmuls, as under autocast. The residual stream and norms stay float32
    kv: torch.dtype


class Formulas:
    """The formulas over one operation's tensors. `is_read` tells whether anything needs the values of a result."""

    def __init__(self, tensors: Tensors, sequences: Sequences, precision: Precision) -> None:
        self._tensors = tensors
        self._sequences = sequences
        self._precision = precision

    def branch(self, part: Branch, hidden: Tensor, choices: Tensor | None) -> Tensor:
        gates = Gates(part.streams, self._tensors, hidden) if part.streams else None
        source = gates.read() if gates else hidden
        inputs = (self.norm(part.before, source) if part.before else source).to(self._precision.products)
        is_read = bool(part.after or part.streams)
        match body := part.body:
            case Attention():
                outputs = self.linear(body.out, self._attention(body, inputs), is_read)
            case CompressedAttention():
                outputs = self.linear(body.out, self._compressed_attention(body, inputs, choices), is_read)
            case LatentAttention():
                outputs = self.linear(body.out, self._latent_attention(body, inputs, choices), is_read)
            case DeltaNet():
                outputs = self.linear(body.out, self._delta_net(body, inputs), is_read)
            case Mamba2():
                outputs = self.linear(body.out, self._mamba(body, inputs), is_read)
            case Mlp():
                outputs = self._mlp(body, inputs, is_read)
            case Experts() if part.beside:
                assert choices is not None
                outputs = self._beside(part.beside, body, inputs, hidden, choices)
            case Experts():
                assert choices is not None
                outputs = self._experts(body, inputs, choices, router_inputs=inputs)
        if gates:
            return gates.write(outputs.float() * part.scale)
        hidden = torch.add(hidden, self.norm(part.after, outputs) if part.after else outputs, alpha=part.scale)
        return hidden * self._tensors[part.stream_scale.name] if part.stream_scale else hidden

    def head(self, part: Linear, inputs: Tensor, cap: float | None) -> Tensor:
        logits = self.linear(part, inputs, is_read=bool(cap))
        return cap * torch.tanh(logits.float() / cap) if cap else logits

    def merge(self, part: HyperConnection, hidden: Tensor) -> Tensor:
        return Gates(part, self._tensors, hidden).read()

    def norm(self, part: Norm, values: Tensor) -> Tensor:
        gains = (self._tensors[part.gains.name].float() + part.offset) * part.scale
        return torch.flatten(_unit_runs(values, part.gains.size, part.eps) * gains, -2)

    def router_logits(self, part: Branch, hidden: Tensor) -> Tensor:
        """Return those of a branch with experts, for a trainer's loss that balances them. No logprob reads these."""
        assert isinstance(part.body, Experts) and part.before
        source = self.merge(part.streams, hidden) if part.streams else hidden
        norm = part.beside.before_router if part.beside else part.before
        return self.linear(part.body.router, self.norm(norm, source), dtype=torch.float32)

    def linear(
        self,
        part: Linear,
        inputs: Tensor,
        is_read: bool = True,
        dtype: torch.dtype | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """`rows` are the matrix's among those of a fused module, if they do not lie together."""
        dtype = dtype or self._precision.products
        inputs = inputs.to(dtype)

        def own(tensor: Tensor) -> Tensor:
            if rows is not None:
                return tensor[rows].to(dtype)
            return (tensor[part.first : part.first + part.features] if part.fused_features else tensor).to(dtype)

        product = functional.linear if is_read else _UnreadProduct.apply
        outputs: Tensor = product(inputs, own(self._tensors[f"{part.module}.weight"]))
        if lora := self._tensors.lora(part.module):
            outputs = outputs + product(functional.linear(inputs, lora.down.to(dtype)), own(lora.up * lora.scale))
        return outputs + own(self._tensors[f"{part.module}.bias"]) if part.bias else outputs

    def _mlp(self, part: Mlp, inputs: Tensor, is_read: bool = True) -> Tensor:
        how = part.activation
        if isinstance(how, SquaredRelu):
            return self.linear(part.down, self.linear(part.up, inputs).relu().square(), is_read)
        gates, ups = (self.linear(each, inputs) for each in part.gate_and_up)
        if how == Activation():  # plain SiLU has a kernel of its own in torch, which saves several passes
            return self.linear(part.down, functional.silu(gates) * ups, is_read)
        gates = gates.float().clamp(max=how.limit)
        ups = ups.float().clamp(-how.limit, how.limit) + how.up_offset
        gated = gates * torch.sigmoid(gates * (how.linear + how.cubic * gates.square())) * ups
        return self.linear(part.down, gated, is_read)

    def _beside(self, part: Beside, body: Experts, inputs: Tensor, hidden: Tensor, experts: Tensor) -> Tensor:
        of_mlp = self._mlp(part.mlp, self.norm(part.before_mlp, hidden))
        of_experts = self._experts(body, inputs, experts, router_inputs=self.norm(part.before_router, hidden))
        return self.norm(part.after_mlp, of_mlp) + self.norm(part.after_experts, of_experts)

    def _experts(self, part: Experts, inputs: Tensor, experts: Tensor, router_inputs: Tensor) -> Tensor:
        """A slot is one row's place in one of its `experts`."""
        weights = _expert_weights(part.routing, self.linear(part.router, router_inputs, dtype=torch.float32), experts)
        if scales := part.routing.expert_scales:
            weights = weights * self._tensors[scales.name][experts]
        slots = experts.flatten().argsort(stable=True)
        rows = slots // part.routing.top_k
        counts = experts.flatten().bincount().tolist()
        routed = self.linear(part.latent.narrow, inputs) if part.latent else inputs
        by_expert = enumerate(routed.index_select(0, rows).split(counts))
        outputs = torch.cat([self._mlp(part.expert(index), own) for index, own in by_expert if len(own)])
        weighted = outputs * weights.flatten()[slots, None]
        total = weighted.new_zeros(routed.shape).index_add(0, rows, weighted)
        if part.latent:
            total = self.linear(part.latent.widen, total).float()
        if part.shared and part.shared_gate:
            gates = torch.sigmoid(self.linear(part.shared_gate, inputs, dtype=torch.float32))
            return total + gates * self._mlp(part.shared, inputs)
        return total + self._mlp(part.shared, inputs) if part.shared else total

    def _attention(self, part: Attention, inputs: Tensor) -> Tensor:
        queries = self.linear(part.query, inputs)
        keys = self.linear(part.key, inputs)
        values = self.linear(part.value, inputs)
        gates = None
        if part.gated:
            queries, gates = (each.flatten(1) for each in queries.unflatten(1, (-1, 2, part.head_dim)).unbind(2))
        if part.query_norm and part.key_norm:
            queries = self.norm(part.query_norm, queries)
            keys = self.norm(part.key_norm, keys)
            values = _unit_runs(values, part.value_dim, part.key_norm.eps).flatten(1) if part.norms_values else values
        queries, keys = (each.unflatten(1, (-1, part.head_dim)) for each in (queries, keys))
        values = values.unflatten(1, (-1, part.value_dim)) * part.value_scale
        attended = self._attend(
            self._rotated(part.rope, queries),
            self._as_kept(self._rotated(part.rope, keys)),
            self._as_kept(values),
            scale=part.scale,
            window=part.window,
            sinks=self._tensors[part.sinks.name] if part.sinks else None,
        )
        return attended if gates is None else attended * torch.sigmoid(gates)

    def _latent_attention(self, part: LatentAttention, inputs: Tensor, chosen: Tensor | None) -> Tensor:
        latents, shared_keys = self.linear(part.latent, inputs).tensor_split([part.latent_dim], 1)
        latents = self._as_kept(self.norm(part.latent_norm, latents))
        shared_keys = self._as_kept(self._rotated(part.rope, shared_keys[:, None])).expand(-1, part.num_heads, -1)
        if part.query_down and part.query_norm:
            inputs = self.norm(part.query_norm, self.linear(part.query_down, inputs))
        by_head = part.num_heads, -1
        plain, turned = self.linear(part.query, inputs).unflatten(1, by_head).tensor_split([part.plain_dim], 2)
        keys, values = self.linear(part.expand, latents).unflatten(1, by_head).tensor_split([part.plain_dim], 2)
        queries = torch.cat([plain, self._rotated(part.rope, turned)], 2)
        keys = torch.cat([keys, shared_keys], 2)
        if chosen is None:
            return self._attend(queries, keys, values, scale=part.scale)
        sequences = self._by_sequence(*(each.to(self._precision.products) for each in (queries, keys, values)), chosen)
        return torch.cat([attend_to_chosen(*own, scale=part.scale) for own in sequences]).flatten(1)

    def _compressed_attention(self, part: CompressedAttention, inputs: Tensor, chosen: Tensor | None) -> Tensor:
        sequences = self._by_sequence(inputs) if chosen is None else self._by_sequence(inputs, chosen)
        outputs = torch.cat([self._compressed_heads(part, *own) for own in sequences])
        groups = outputs.to(self._precision.products).view(len(outputs), part.num_heads, -1)
        matrices = self._tensors[f"{part.out_down.module}.weight"].to(groups.dtype).unflatten(0, (part.num_heads, -1))
        return torch.einsum("rgd,gfd->rgf", groups, matrices).flatten(1)

    def _compressed_heads(self, part: CompressedAttention, inputs: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Return the heads' outputs for one sequence."""
        table = angles_on(inputs.device, part.rope, self._sequences.max_positions)
        angles = table[: len(inputs)]
        narrowed = self.norm(part.query_norm, self.linear(part.query_down, inputs))
        queries = self.linear(part.query, narrowed).float().unflatten(1, (-1, part.head_dim))
        queries = compressed.turned(functional.rms_norm(queries, [part.head_dim], eps=part.query_norm.eps), angles)
        keys = self._turned_and_kept(part.key_norm, self.linear(part.key, inputs), angles)
        entries = keys[:0]
        is_seen = keys.new_zeros(len(keys), 0, dtype=torch.bool)
        if part.compressor:
            entries = self._entries(part.compressor, inputs, table)
            is_seen = compressed.seen_entries(len(keys), part.compressor.unpooled.stride, chosen, keys.device)
        sinks = self._tensors[part.sinks.name]
        outputs = compressed.attended(queries.to(self._precision.products), keys, entries, is_seen, sinks, part.window)
        return compressed.turned(outputs, angles, direction=-1)

    def _entries(self, part: Compressor, inputs: Tensor, table: Tensor) -> Tensor:
        unpooled = part.unpooled
        values, gates = (self.linear(each, inputs).float() for each in (unpooled.value, unpooled.gate))
        entries = compressed.pooled(unpooled, values, gates, self._tensors[part.position_bias.name])
        return self._turned_and_kept(part.norm, entries, table[:: unpooled.stride][: len(entries)])

    def _turned_and_kept(self, norm: Norm, vectors: Tensor, angles: Tensor) -> Tensor:
        return self._as_kept(compressed.turned(self.norm(norm, vectors)[:, None], angles)[:, 0])

    def _delta_net(self, part: DeltaNet, inputs: Tensor) -> Tensor:
        queries, keys, values = self._mixed(part, inputs)

        def of_length_one(heads: Tensor) -> Tensor:
            return heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + part.UNIT_EPS)

        betas = torch.sigmoid(self._projected(part, part.beta, inputs, torch.float32))
        _, log_decays = self._steps(part, inputs)
        given = of_length_one(queries) * part.key_dim**-0.5, of_length_one(keys), values, betas, log_decays
        outputs = torch.cat([recur(*own, has_delta_rule=True) for own in self._by_sequence(*given)])
        return self.norm(part.norm, outputs.flatten(1)) * functional.silu(self._projected(part, part.gate, inputs))

    def _mamba(self, part: Mamba2, inputs: Tensor) -> Tensor:
        queries, keys, values = self._mixed(part, inputs)
        given = queries, keys, values, *self._steps(part, inputs)
        outputs = torch.cat([recur(*own, has_delta_rule=False) for own in self._by_sequence(*given)])
        outputs = outputs + self._tensors[part.skips.name].float()[:, None] * values
        gated = outputs.flatten(1) * functional.silu(self.linear(part.gate, inputs))
        normed = _unit_runs(gated, part.heads_per_norm * part.value_dim, part.norm.eps)
        return normed.flatten(1) * self._tensors[part.norm.gains.name].float()

    def _projected(
        self, part: DeltaNet | Mamba2, linear: Linear, inputs: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Multiply by one of a recurrent mixer's matrices, whose rows may be interleaved with others."""
        num_runs, own = part.place_in_module(linear)
        if num_runs == 1:
            return self.linear(linear, inputs, dtype=dtype)
        rows = torch.arange(linear.stored_shape[0], device=inputs.device).view(num_runs, -1)[:, own]
        return self.linear(linear, inputs, dtype=dtype, rows=rows.flatten())

    def _steps(self, part: DeltaNet | Mamba2, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each value head's steps, and the logarithms of its decays."""
        decays = self._projected(part, part.decay, inputs, torch.float32)
        steps = functional.softplus(decays + self._tensors[part.decay_bias.name])
        return steps, -self._tensors[part.log_rates.name].float().exp() * steps

    def _mixed(self, part: DeltaNet | Mamba2, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values after the convolution, as [rows, value heads, size]."""
        projected = torch.cat([self._projected(part, each, inputs) for each in part.convolved], 1)
        mixed = self._convolved(projected.float(), self._tensors[part.convolution.name][:, 0].float())
        if isinstance(part, Mamba2) and part.convolution_bias:
            mixed = mixed + self._tensors[part.convolution_bias.name]
        sizes = [each.features for each in part.convolved]
        by_matrix = dict(zip(part.convolved, functional.silu(mixed).split(sizes, 1), strict=True))
        queries, keys = (
            by_matrix[each].unflatten(1, (-1, part.key_dim)).repeat_interleave(part.num_value_heads // part.num_keys, 1)
            for each in (part.query, part.key)
        )
        return queries, keys, by_matrix[part.value].unflatten(1, (-1, part.value_dim))

    def _convolved(self, rows: Tensor, taps: Tensor) -> Tensor:
        """`taps` is [channels, taps], and its last column weighs the row itself."""
        positions = self._sequences.positions[:, None]
        earlier = (rows.roll(back, 0) * (positions >= back) for back in range(taps.shape[1]))
        terms = [each * tap for each, tap in zip(earlier, taps.flip(1).unbind(1), strict=True)]
        return sum(terms[1:], terms[0])

    def _rotated(self, rope: Rope, heads: Tensor) -> Tensor:
        """The dimensions of a head come back in another order, which changes no product of a query and a key."""
        cos, sin = angles_on(heads.device, rope, self._sequences.max_positions)[self._sequences.positions].split(1, 1)
        half = len(rope.frequencies)
        if rope.spans_head and not rope.interleaved:  # bring the start of each half to the front
            halves = heads.unflatten(2, (2, -1))
            heads = torch.cat([halves[..., :half].flatten(2), halves[..., half:].flatten(2)], 2)
        turned, others = heads.split([2 * half, heads.shape[2] - 2 * half], 2)
        x, y = turned.unflatten(2, (half, 2)).unbind(3) if rope.interleaved else turned.chunk(2, 2)
        return torch.cat([x * cos - y * sin, y * cos + x * sin, others], 2)

    def _as_kept(self, values: Tensor) -> Tensor:
        return rounded(values, self._precision.kv)

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        scale: float,
        window: int = NO_WINDOW,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The first three are [rows, heads, size]. Return [rows, heads * size]."""
        size = values.shape[2]
        if sinks is not None:
            extra = (sinks / (scale * SINK_SIZE))[:, None].expand(len(queries), -1, SINK_SIZE)
            queries = torch.cat([queries, extra], 2)
            keys, values = (functional.pad(each, (0, SINK_SIZE)) for each in (keys, values))
        outputs = []
        for own in self._by_sequence(*(each.to(self._precision.products) for each in (queries, keys, values))):
            query, key, value = (each.transpose(0, 1)[None] for each in own)
            outputs.append(_causal_attention(query, key, value, scale=scale, window=window, has_sink=sinks is not None))
        return torch.cat(outputs)[..., :size].flatten(1)

    def _by_sequence(self, *rows: Tensor) -> list[tuple[Tensor, ...]]:
        return list(zip(*(each.split(self._sequences.lengths) for each in rows), strict=True))


def _unit_runs(values: Tensor, size: int, eps: float) -> Tensor:
    """Cut the last axis into runs of `size`, and divide each by its root mean square."""
    runs: Tensor = values.float().unflatten(-1, (-1, size))
    return runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps)


def _expert_weights(routing: Routing, logits: Tensor, experts: Tensor) -> Tensor:
    match routing.scoring:
        case "softmax":
            weights = logits.softmax(1).gather(1, experts)
        case "sigmoid":
            weights = torch.sigmoid(logits.gather(1, experts))
        case "sqrt_softplus":  # the root's slope at zero is infinite, so only the chosen logits pass through it
            weights = functional.softplus(logits.gather(1, experts)).sqrt()
    if routing.normalized:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)  # as in the kernels, for scores that are all zero
    return weights * routing.scale


def _causal_attention(
    query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int, has_sink: bool
) -> Tensor:
    """Attend within one sequence, given as [1, heads, tokens, size]. Return [tokens, heads, size].

    This keeps to what torch's fused kernels take, because its plain one holds every head's scores at once. So a sink
    is a position before the first, with a value of zeros. Its key picks the sink's score out of each query's end.
    """
    if has_sink:
        query, key, value = (functional.pad(each, (0, 0, 1, 0)) for each in (query, key, value))
        key[:, :, 0, -SINK_SIZE:] = 1
    mask = None
    if (length := query.shape[2]) > window:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        mask[:, 0] |= has_sink
    if mask is not None or query.dtype == torch.float32:  # a GPU's kernel for these does not share KV heads
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    attended = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=key.shape[1] < query.shape[1]
    )
    return attended[0, :, int(has_sink) :].transpose(0, 1)


@lru_cache(4)
def angles_on(device: torch.device, rope: Rope, num_positions: int) -> Tensor:
    return torch.from_numpy(rope.table(num_positions, len(rope.frequencies))).to(device)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to a dtype, and return float32. A cast would round the gradient too, and FP8 would lose most of it."""
    outputs: Tensor = _Rounding.apply(values.float(), dtype)
    return outputs


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, dtype: torch.dtype) -> Tensor:
        largest = torch.finfo(dtype).max
        return values.clamp(-largest, largest).to(dtype).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _UnreadProduct(torch.autograd.Function):
    """It has the gradient of `inputs @ weight.T`, for a product whose values nothing reads."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return inputs.new_zeros(()).expand(len(inputs), len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        of_inputs, of_weight = ctx.needs_input_grad
        return gradient @ weight if of_inputs else None, gradient.T @ inputs if of_weight else None
