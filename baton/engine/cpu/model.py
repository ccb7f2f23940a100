"""A description as the CPU computes it. Each part packs its weights once, and writes its phases into a program."""

from typing import Protocol

import numpy as np

from baton.engine.cpu.fusion import PackedFusion
from baton.engine.cpu.kernels import drafting, experts, norms, step
from baton.engine.cpu.kernels.attention import Layer
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.loader import Loader, PackedNorm, whole
from baton.engine.cpu.memory import padded, round_up
from baton.engine.cpu.mixers import PackedAttention, PackedDeltaNet, PackedLatentAttention
from baton.engine.cpu.packing import PackedMatrix
from baton.engine.cpu.program import Program
from baton.models.architecture import Attention, Branch, DeltaNet, Experts, LatentAttention, Mlp, parts_of
from baton.models.caches import taps_in
from baton.models.tensors.arranging import shifted


class _Body(Protocol):
    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        """The phases that add `scale` times its output to the rows of `target`."""


class _Mlp:
    """One MLP, or all the experts of a layer."""

    def __init__(self, mlps: list[Mlp], loader: Loader) -> None:
        self._part = part = mlps[0]
        inner = whole(part.gate.features).reshape(-1, STRIP)
        features = np.stack([inner, shifted(inner, part.gate.features)], axis=1).ravel()
        gates_and_ups = (loader.joined(mlp.gate, mlp.up) for mlp in mlps)
        self._gate_up = loader.packer.pack(gates_and_ups, features, whole(part.gate.depth), len(mlps))
        downs = (loader.weights.matrix(mlp.down) for mlp in mlps)
        self._down = loader.packer.pack(downs, np.arange(part.down.features), inner.ravel(), len(mlps))

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        self.write_for(program, inputs, target, How(matmul.ADD, scale))

    def write_for(
        self, program: Program, inputs: np.ndarray, target: np.ndarray, how: How, top_k: int = 1, used_count: int = 0
    ) -> None:
        gated = program.strips("gated", self._part.gate.features, top_k)
        gating = How(matmul.GATE, **vars(self._part.activation))
        program.multiply(inputs, self._gate_up, gated, gating, used_count)
        program.multiply(gated, self._down, target, how, used_count)


class _Experts:
    def __init__(self, part: Experts, loader: Loader) -> None:
        self._part = part
        self._shared = _Mlp([part.shared], loader) if part.shared else None
        self._shared_gate = loader.pack(part.shared_gate) if part.shared_gate else None
        self._router = loader.pack(part.router)
        bias = part.routing.choice_bias
        values = loader.weights.vector(bias) if bias else np.zeros(0, np.float32)
        self._choice_bias = padded(values, round_up(part.count, GROUP))
        self._experts = _Mlp([part.expert(index) for index in range(part.count)], loader)
        tap = loader.model.routes[part]
        self._routes = loader.layer(tap) if tap in taps_in(loader.caches) else None

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        part = self._part
        routing = part.routing
        top_k = routing.top_k
        self._write_shared(program, inputs, target, scale)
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
            _write_tap(program, program.floats("choices", top_k), self._routes)
        used_count = program.new_count()
        ends = program.buffer("ends", (part.count,), np.int64)
        program.add(experts.sort, experts.Sorting(choices, ends, program.used, program.rows, used_count), step.ONE)
        gathered = program.strips("gathered", part.router.depth, top_k)
        program.for_rows(experts.gather, experts.Moving(choices, inputs.view(np.int64), gathered.view(np.int64)))
        outputs = program.floats("experts", part.router.depth, top_k)
        self._experts.write_for(program, gathered, outputs, How(matmul.STORE), top_k, used_count)
        program.for_rows(experts.combine, experts.Moving(choices, outputs, target))

    def _write_shared(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        if self._shared and self._shared_gate:
            gating = experts.Gating(
                program.floats("gates", 1), scale, program.floats("shared", target.shape[1]), target
            )
            program.multiply(inputs, self._shared_gate, gating.gates, How(matmul.STORE))
            self._shared.write_for(program, inputs, gating.source, How(matmul.STORE))
            program.for_rows(experts.add_gated, gating)
        elif self._shared:
            self._shared.write(program, inputs, target, scale)


class _Branch:
    def __init__(self, part: Branch, loader: Loader) -> None:
        self._scale = float(part.scale)
        self._size = loader.model.hidden_size
        self._before = PackedNorm(part.before, loader)
        self._after = PackedNorm(part.after, loader, part.scale) if part.after else None
        self._body: _Body
        match part.body:
            case Attention():
                self._body = PackedAttention(part.body, loader)
            case LatentAttention():
                self._body = PackedLatentAttention(part.body, loader)
            case DeltaNet():
                self._body = PackedDeltaNet(part.body, loader)
            case Mlp():
                self._body = _Mlp([part.body], loader)
            case Experts():
                self._body = _Experts(part.body, loader)

    def write(self, program: Program, hidden: np.ndarray, inputs: np.ndarray | None = None) -> None:
        if inputs is None:
            inputs = program.strips("inputs", self._size)
            program.for_rows(norms.normalize, self._before.arguments(hidden, inputs))
        if self._after:
            output = program.floats("branch", hidden.shape[1])
            self._body.write(program, inputs, output, 1.0)
            program.for_rows(norms.add_normalized, self._after.arguments(output, hidden))
        else:
            self._body.write(program, inputs, hidden, self._scale)


def _write_tap(program: Program, rows: np.ndarray, layer: Layer | None) -> None:
    if layer:
        program.for_rows(drafting.keep_tap, drafting.Tapping(rows, layer))
        program.add(drafting.copy_slots, layer, step.COPIES)


class PackedModel:
    """It never changes. An update makes another, which shares the parts that stay with the `earlier` one."""

    def __init__(self, loader: Loader, earlier: "PackedModel | None" = None) -> None:
        self._model = model = loader.model
        self.inputs = loader.packer.inputs

        def stays(part: object) -> "PackedModel | None":
            return earlier if earlier and not loader.weights.has_changed(part) else None

        self.embedding_scale = model.embedding_scale
        self.embedding: np.ndarray = (
            same.embedding
            if (same := stays(model.embedding))
            else loader.packer.keep(loader.weights.matrix(model.embedding).values)
        )
        self._branches: list[_Branch] = [
            same._branches[index] if (same := stays(branch)) else _Branch(branch, loader)
            for index, branch in enumerate(model.branches)
        ]
        self._norm = PackedNorm(model.norm, loader)
        self._head: PackedMatrix = same._head if (same := stays(model.head)) else loader.pack(model.head)
        self.fusion = PackedFusion(model.fusion, loader) if model.fusion else None
        self._taps = {tap.branch: loader.layer(tap) for tap in model.taps}
        self.records = loader.packer.take_records()

    def program(self, num_rows: int, num_threads: int, max_rank: int) -> tuple[Program, np.ndarray, np.ndarray]:
        """With its buffers for the embeddings and for the logits, which are padded with -inf."""
        model = self._model
        max_experts = max((each.count for each in parts_of(model, Experts)), default=0)
        program = Program(num_rows, num_threads, self.inputs, max_experts, max_rank)
        embedded = program.floats("hidden", model.hidden_size)
        hidden, first_inputs = self.fusion.write_inputs(program, embedded) if self.fusion else (embedded, None)
        _write_tap(program, hidden, self._taps.get(0))
        for index, branch in enumerate(self._branches):
            branch.write(program, hidden, None if index else first_inputs)
            _write_tap(program, hidden, self._taps.get(index + 1))
        program.keep_only_outputs()
        inputs = program.strips("inputs", model.hidden_size)
        logits = program.floats("logits", model.head.features)
        program.for_rows(norms.normalize, self._norm.arguments(hidden, inputs))
        program.multiply(inputs, self._head, logits, How(matmul.STORE, num_real=model.head.features))
        if self.fusion:
            self.fusion.write_outputs(program, hidden)
        return program, embedded, logits
