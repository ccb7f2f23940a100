"""The MLPs and the experts of a compiled model. A rank holds some features of an MLP, and some whole experts."""

from itertools import accumulate, pairwise

import numpy as np

from baton.engine.cpu.kernels import experts, step
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.loader import Loader, whole
from baton.engine.cpu.memory import padded, round_up
from baton.engine.cpu.packing import PackedMatrix
from baton.engine.cpu.program import Program
from baton.models.architecture import Experts, Mlp
from baton.models.caches import taps_in
from baton.models.formats.matrix import Matrix
from baton.models.tensors.arranging import shifted
from baton.models.tensors.slices import even_edges, inner_edges


def _padded_slices(edges: list[int]) -> np.ndarray:
    """Return the features between these edges, with each slice padded to whole strips."""
    return np.concatenate([shifted(whole(stop - first), first) for first, stop in pairwise(edges)])


def _pack_gates_and_ups(mlps: list[Mlp], edges: list[int], loader: Loader) -> PackedMatrix:
    """Pack the inner features between these edges. Each strip of gates is followed by its strip of ups."""
    rows = slice(edges[0], edges[-1])
    gates = shifted(_padded_slices(edges), -rows.start).reshape(-1, STRIP)
    features = np.stack([gates, shifted(gates, rows.stop - rows.start)], axis=1).ravel()
    joined = (Matrix.join([loader.weights.matrix(each, rows) for each in (mlp.gate, mlp.up)]) for mlp in mlps)
    return loader.packer.pack(joined, features, whole(mlps[0].gate.depth), len(mlps))


class PackedMlp:
    def __init__(self, part: Mlp, loader: Loader) -> None:
        self._gating = How(matmul.GATE, **vars(part.activation))
        edges = inner_edges(part.gate.features, loader.num_slices)
        own = sorted(set().union(*loader.addends(edges)))
        self._gate_up = _pack_gates_and_ups([part], own, loader)
        in_strips = accumulate((len(whole(stop - first)) // STRIP for first, stop in pairwise(edges)), initial=0)
        self._down = loader.pack_sliced(part.down, _padded_slices(edges), list(in_strips))

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        self.write_as(program, inputs, target, How(matmul.ADD, scale))

    def write_as(self, program: Program, inputs: np.ndarray, target: np.ndarray, how: How) -> None:
        gated = program.strips("gated", self._gate_up.packed.num_groups * STRIP)
        program.multiply(inputs, self._gate_up, gated, self._gating)
        program.multiply_sliced(gated, self._down, target, how)


class PackedExperts:
    def __init__(self, part: Experts, loader: Loader) -> None:
        self._part = part
        self._shared = PackedMlp(part.shared, loader) if part.shared else None
        self._shared_gate = loader.pack(part.shared_gate) if part.shared_gate else None
        self._router = loader.pack(part.router)
        bias = part.routing.choice_bias
        values = loader.weights.vector(bias) if bias else np.zeros(0, np.float32)
        self._choice_bias = padded(values, round_up(part.count, GROUP))
        self._addends = loader.addends(even_edges(part.count, loader.num_slices))
        self._own = range(self._addends[0][0], self._addends[-1][-1])  # empty if there are more ranks than experts
        if mlps := [part.expert(index) for index in self._own]:
            down = part.template.down
            self._gate_up = _pack_gates_and_ups(mlps, [0, down.depth], loader)
            downs = (loader.weights.matrix(mlp.down) for mlp in mlps)
            self._down = loader.packer.pack(downs, np.arange(down.features), whole(down.depth), len(mlps))
        tap = loader.model.routes[part]
        self._routes = loader.layer(tap) if tap in taps_in(loader.caches) else None

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        self._write_shared(program, inputs, target, scale)
        choices = self._write_choices(program, inputs, scale)
        outputs = program.floats("experts", self._part.router.depth, self._part.routing.top_k)
        if self._own:
            self._write_own(program, inputs, choices, outputs)

        def combine(edges: list[int], into: np.ndarray) -> None:
            tree = program.tree(target.shape[1])
            combining = experts.Combining(choices, outputs, np.array(edges), tree, int(program.is_alone), into)
            program.for_rows(experts.combine, combining)

        if program.is_alone:
            combine(self._addends[0], target)
            return
        with program.summing(len(self._addends), target, How(matmul.ADD)) as own:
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
            sigmoid=int(routing.scoring == "sigmoid"),
            choice_bias=self._choice_bias,
            num_groups=routing.num_groups,
            top_groups=routing.top_groups,
            normalized=int(routing.normalized),
            scale=routing.scale * scale,
            choices=choices,
        )
        program.for_rows(experts.choose, choosing)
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
        gathered = program.strips("gathered", template.gate.depth, top_k)
        program.for_rows(experts.gather, experts.Moving(choices, inputs.view(np.int64), gathered.view(np.int64)))
        gated = program.strips("gated", template.gate.features, top_k)
        program.multiply(gathered, self._gate_up, gated, How(matmul.GATE, **vars(template.activation)), used_count)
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
