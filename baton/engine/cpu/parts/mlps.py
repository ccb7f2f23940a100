"""The MLPs and the experts of a compiled model. A rank holds some features of an MLP, and some whole experts."""

from itertools import accumulate, pairwise

import numpy as np

from baton.engine.cpu.kernels import experts, norms, step
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.loader import Loader, PackedNorm, whole
from baton.engine.cpu.memory import padded, round_up
from baton.engine.cpu.packing import PackedMatrix, PackedParts
from baton.engine.cpu.program import Program
from baton.models.architecture import Experts, Mlp, SquaredRelu
from baton.models.caches import taps_in
from baton.models.formats.matrix import Matrix
from baton.models.tensors.arranging import shifted
from baton.models.tensors.slices import even_edges, inner_edges


def _padded_slices(edges: list[int]) -> np.ndarray:
    """Return the features between these edges, with each slice padded to whole strips."""
    return np.concatenate([shifted(whole(stop - first), first) for first, stop in pairwise(edges)])


def _pack_gates_and_ups(mlps: list[Mlp], edges: list[int], loader: Loader) -> PackedMatrix | PackedParts:
    """Pack the inner features between these edges. If there are gates, each strip of them is followed by its ups."""
    rows = slice(edges[0], edges[-1])
    features = shifted(_padded_slices(edges), -rows.start).reshape(-1, STRIP)
    if mlps[0].gate:
        features = np.stack([features, shifted(features, rows.stop - rows.start)], axis=1)
    joined = (Matrix.join([loader.weights.matrix(each, rows) for each in mlp.gate_and_up]) for mlp in mlps)
    return loader.packer.pack_joined(joined, features.ravel(), whole(mlps[0].up.depth), len(mlps))


def _activating(part: Mlp) -> How:
    if isinstance(part.activation, SquaredRelu):
        return How(matmul.SQUARE)
    return How(matmul.GATE, **vars(part.activation))


def _num_activations(part: Mlp, gate_up: PackedMatrix | PackedParts) -> int:
    """Count the values that the packed gates and ups give for a row, with their padding."""
    return gate_up.num_features // len(part.gate_and_up)


class PackedMlp:
    def __init__(self, part: Mlp, loader: Loader) -> None:
        self._part = part
        edges = inner_edges(part.up.features, loader.num_slices)
        own = sorted(set().union(*loader.addends(edges)))
        self._gate_up = _pack_gates_and_ups([part], own, loader)
        in_strips = accumulate((len(whole(stop - first)) // STRIP for first, stop in pairwise(edges)), initial=0)
        self._down = loader.pack_sliced(part.down, _padded_slices(edges), list(in_strips))

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        self.write_as(program, inputs, target, How(matmul.ADD, scale))

    def write_as(self, program: Program, inputs: np.ndarray, target: np.ndarray, how: How) -> None:
        gated = program.strips("gated", _num_activations(self._part, self._gate_up))
        program.multiply(inputs, self._gate_up, gated, _activating(self._part))
        program.multiply_sliced(gated, self._down, target, how)


class PackedExperts:
    def __init__(self, part: Experts, loader: Loader) -> None:
        self._part = part
        self._shared = PackedMlp(part.shared, loader) if part.shared else None
        self._shared_gate = loader.pack(part.shared_gate) if part.shared_gate else None
        self._router = loader.pack(part.router)
        self._latent = (loader.pack(part.latent.narrow), loader.pack(part.latent.widen)) if part.latent else None
        self._as_inputs = PackedNorm(None, loader)
        bias = part.routing.choice_bias
        values = loader.weights.vector(bias) if bias else np.zeros(0, np.float32)
        self._choice_bias = padded(values, round_up(part.count, GROUP))
        scales = part.routing.expert_scales
        self._expert_scales = loader.weights.vector(scales) if scales else None
        table = part.routing.table
        self._table = loader.weights.expert_table(table) if table else np.zeros((0, 0), np.int32)
        self._addends = loader.addends(even_edges(part.count, loader.num_slices))
        self._own = range(self._addends[0][0], self._addends[-1][-1])  # empty if there are more ranks than experts
        if mlps := [part.expert(index) for index in self._own]:
            down = part.template.down
            self._gate_up = _pack_gates_and_ups(mlps, [0, down.depth], loader)
            downs = (loader.weights.matrix(mlp.down) for mlp in mlps)
            self._down = loader.packer.pack(downs, np.arange(down.features), whole(down.depth), len(mlps))
        tap = loader.model.routes[part]
        self._routes = loader.layer(tap) if tap in taps_in(loader.caches) else None

    def write(
        self,
        program: Program,
        inputs: np.ndarray,
        target: np.ndarray,
        scale: float,
        router_inputs: np.ndarray | None = None,
    ) -> None:
        router_inputs = inputs if router_inputs is None else router_inputs
        self._write_shared(program, inputs, target, scale)
        if not self._latent:
            choices = self._write_choices(program, router_inputs, scale)
            self._write_routed(program, inputs, choices, target, How(matmul.ADD))
            return
        narrow, widen = self._latent
        size = self._part.template.up.depth
        latents = program.floats("experts' latents", size)
        strips = program.strips("experts' latents", size)
        choices = self._write_choices(program, router_inputs, 1.0)
        program.multiply(inputs, narrow, latents, How(matmul.STORE))
        program.for_rows(norms.normalize, self._as_inputs.arguments(latents, strips))
        self._write_routed(program, strips, choices, latents, How(matmul.STORE))
        program.for_rows(norms.normalize, self._as_inputs.arguments(latents, strips))
        program.multiply(strips, widen, target, How(matmul.ADD, scale))

    def _write_routed(
        self, program: Program, inputs: np.ndarray, choices: experts.Choices, target: np.ndarray, how: How
    ) -> None:
        """Write the phases that add the weighted outputs of all ranks' experts to the target, or store them there."""
        outputs = program.floats("experts", self._part.template.down.features, self._part.routing.top_k)
        if self._own:
            self._write_own(program, inputs, choices, outputs)

        def combine(edges: list[int], into: np.ndarray) -> None:
            tree = program.tree(target.shape[1])
            accumulates = int(program.is_alone and how.kind == matmul.ADD)
            combining = experts.Combining(choices, outputs, np.array(edges), tree, accumulates, into)
            program.for_rows(experts.combine, combining)

        if program.is_alone:
            combine(self._addends[0], target)
            return
        with program.summing(len(self._addends), target, how) as own:
            for edges, addend in zip(self._addends, own, strict=True):
                combine(edges, addend)

    def _write_choices(self, program: Program, inputs: np.ndarray, scale: float) -> experts.Choices:
        part = self._part
        routing = part.routing
        top_k = routing.top_k
        logits = program.floats("router", part.count)
        program.multiply(inputs, self._router, logits, How(matmul.STORE, num_real=part.count))
        kinds = {"experts": np.int64, "weights": np.float32, "slots": np.int64}
        choices = experts.Choices(*(program.buffer(name, (program.num_rows, top_k), kinds[name]) for name in kinds))
        choosing = experts.Choosing(
            logits=logits,
            keys=program.buffer("keys", (program.num_threads, 2, logits.shape[1])),
            num_experts=part.count,
            scoring=experts.SCORINGS.index(routing.scoring),
            choice_bias=self._choice_bias,
            num_groups=routing.num_groups,
            top_groups=routing.top_groups,
            table=self._table,
            token_ids=program.token_ids() if routing.table else np.zeros(0, np.int64),
            normalized=int(routing.normalized),
            scale=routing.scale * scale,
            choices=choices,
        )
        program.for_rows(experts.choose, choosing)
        if self._expert_scales is not None:
            program.for_rows(experts.scale_weights, (choices, self._expert_scales))
        if self._routes:
            program.for_rows(experts.list_choices, (choices.experts, program.floats("choices", top_k)))
            program.keep_tap(program.floats("choices", top_k), self._routes)
        return choices

    def _write_own(self, program: Program, inputs: np.ndarray, choices: experts.Choices, outputs: np.ndarray) -> None:
        """Write the phases that fill the slots of this rank's experts in `outputs`."""
        template = self._part.template
        top_k = self._part.routing.top_k
        used_count = program.new_count()
        ends = program.buffer("ends", (len(self._own),), np.int64)
        sorting = experts.Sorting(choices, self._own.start, ends, program.used, program.rows, used_count)
        program.add(experts.sort, sorting, step.ONE)
        gathered = program.strips("gathered", template.up.depth, top_k)
        program.for_rows(experts.gather, experts.Moving(choices, inputs.view(np.int64), gathered.view(np.int64)))
        gated = program.strips("gated", _num_activations(template, self._gate_up), top_k)
        program.multiply(gathered, self._gate_up, gated, _activating(template), used_count)
        program.multiply(gated, self._down, outputs, How(matmul.STORE), used_count)

    def _write_shared(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        if self._shared and self._shared_gate:
            gating = experts.Gating(
                program.floats("gates", 1), scale, program.floats("shared", target.shape[1]), target
            )
            program.multiply(inputs, self._shared_gate, gating.gates, How(matmul.STORE))
            self._shared.write_as(program, inputs, gating.source, How(matmul.STORE))
            program.for_rows(experts.add_gated, gating)
        elif self._shared:
            self._shared.write(program, inputs, target, scale)
