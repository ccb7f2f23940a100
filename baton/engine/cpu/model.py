"""A description as the CPU computes it. Each part packs its weights once, and writes its phases into a program."""

from typing import NamedTuple, Protocol

import numpy as np

from baton.engine.cpu.kernels import norms
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.loader import Loader, PackedNorm, whole
from baton.engine.cpu.memory import round_up
from baton.engine.cpu.packing import PackedMatrix
from baton.engine.cpu.parts.beside import PackedBeside
from baton.engine.cpu.parts.fusion import PackedFusion
from baton.engine.cpu.parts.images import write_deep_feature
from baton.engine.cpu.parts.mixers.attention import PackedAttention
from baton.engine.cpu.parts.mixers.compressed import PackedCompressedAttention
from baton.engine.cpu.parts.mixers.latent import PackedLatentAttention
from baton.engine.cpu.parts.mixers.recurrent import PackedRecurrent
from baton.engine.cpu.parts.mlps import PackedExperts, PackedMlp
from baton.engine.cpu.parts.streams import PackedConnection, stream_rows
from baton.engine.cpu.program import Exchange, Program
from baton.models.architecture import (
    Attention,
    Branch,
    CompressedAttention,
    DeltaNet,
    Experts,
    LatentAttention,
    Mamba2,
    Mlp,
    parts_of,
)
from baton.models.caches import taps_in
from baton.models.tensors.slices import even_edges


class _Body(Protocol):
    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        """The phases that add `scale` times its output to the rows of `target`."""


class PackedBranch:
    def __init__(self, part: Branch, loader: Loader) -> None:
        self._scale = float(part.scale)
        self._size = loader.model.hidden_size
        self._before = PackedNorm(part.before, loader)
        self._after = PackedNorm(part.after, loader, part.scale) if part.after else None
        self._streams = PackedConnection(part.streams, loader) if part.streams else None
        self._beside = PackedBeside(part.beside, loader) if part.beside else None
        self._stream_scale = loader.weights.vector(part.stream_scale).item() if part.stream_scale else None
        self._body: _Body
        match part.body:
            case Attention():
                self._body = PackedAttention(part.body, loader)
            case CompressedAttention():
                self._body = PackedCompressedAttention(part.body, loader)
            case LatentAttention():
                self._body = PackedLatentAttention(part.body, loader)
            case DeltaNet() | Mamba2():
                self._body = PackedRecurrent(part.body, loader)
            case Mlp():
                self._body = PackedMlp(part.body, loader)
            case Experts():
                self._body = PackedExperts(part.body, loader)

    def write(self, program: Program, hidden: np.ndarray, inputs: np.ndarray | None = None) -> None:
        source, target = self._streams.write_reading(program, hidden) if self._streams else (hidden, hidden)
        if inputs is None:
            inputs = program.strips("inputs", self._size)
            program.for_rows(norms.normalize, self._before.arguments(source, inputs))
        if self._after:
            output = program.floats("branch", hidden.shape[1])
            if self._beside and isinstance(self._body, PackedExperts):
                self._beside.write(program, self._body, inputs, hidden, output)
            else:
                self._body.write(program, inputs, output, 1.0)
            program.for_rows(norms.add_normalized, self._after.arguments(output, hidden))
        else:
            self._body.write(program, inputs, target, self._scale)
        if self._streams:
            self._streams.write_writing(program, hidden, target)
        if self._stream_scale is not None:
            program.for_rows(norms.scale_rows, norms.Scaling(hidden, self._stream_scale))


class Compiled(NamedTuple):
    program: Program
    phases: np.ndarray
    hidden: np.ndarray  # it takes the embeddings or the previous stage's results, and is left with this stage's
    logits: np.ndarray | None  # only the last stage has them. All its ranks fill them, and pad them with -inf


class PackedModel:
    """One rank's share of one stage.

    It never changes. An update makes another, which shares the parts that stay with the `earlier` one.
    """

    def __init__(self, loader: Loader, earlier: "PackedModel | None" = None) -> None:
        self._model = model = loader.model
        self._shard = shard = loader.shard
        self._stage = stage = loader.weights.stage
        self._inputs = loader.packer.inputs

        def stays(part: object) -> "PackedModel | None":
            return earlier if earlier and not loader.weights.has_changed(part) else None

        self._tokens = shard.of(model.vocab_size)
        self._embedding: np.ndarray | None = None
        if same := stays(model.embedding):
            self._embedding = same._embedding
        elif stage.is_first:
            self._embedding = loader.packer.keep(loader.weights.matrix(model.embedding, self._tokens).values)
        self._branches: dict[int, PackedBranch] = {}
        for index in stage.branches(model):
            same = stays(model.branches[index])
            self._branches[index] = same._branches[index] if same else PackedBranch(model.branches[index], loader)
        self._merge = PackedConnection(model.merge, loader) if model.merge and stage.is_last else None
        self._norm = PackedNorm(model.norm, loader) if stage.is_last else None
        edges = even_edges(round_up(model.head.features, GROUP) // GROUP, shard.degree, GROUP)
        self._columns = range(edges[shard.rank], edges[shard.rank + 1])  # of the logits; a tiny head may leave none
        self._head: PackedMatrix | None = same._head if (same := stays(model.head)) else self._pack_head(loader)
        self.fusion = PackedFusion(model.fusion, loader) if model.fusion else None
        self._taps = {tap.branch: loader.layer(tap) for tap in model.taps if tap in taps_in(loader.caches)}
        loader.packer.take_records()  # each part has its own weights now, so the packer lets go of them

    def embed(self, token_ids: list[int], rows: np.ndarray) -> None:
        """Write the embeddings of those tokens that this rank has into their rows."""
        assert self._embedding is not None
        size = self._model.hidden_size
        if self._shard.degree == 1:
            rows[:, :size] = self._embedding[token_ids]
            return
        places = np.array(token_ids) - self._tokens.start
        is_own = (places >= 0) & (places < len(self._embedding))
        rows[is_own, :size] = self._embedding[places[is_own]]

    def compile(self, num_rows: int, num_threads: int, max_lora_rank: int, exchange: Exchange) -> Compiled:
        model = self._model
        program = Program(
            num_rows=num_rows,
            num_threads=num_threads,
            inputs=self._inputs,
            max_experts=max((each.count for each in parts_of(model, Experts)), default=0),
            max_lora_rank=max_lora_rank,
            exchange=exchange,
            rank=self._shard.rank,
        )
        given = stream_rows(program, model)
        hidden, first_inputs = self.fusion.write_inputs(program, given) if self.fusion else (given, None)
        deep_levels = self._stage.deep_levels(model)
        for index, branch in self._branches.items():
            program.keep_tap(hidden, self._taps.get(index))
            write_deep_feature(program, hidden, deep_levels.get(index))
            branch.write(program, hidden, None if index else first_inputs)
        write_deep_feature(program, hidden, deep_levels.get(len(model.branches)))
        program.keep_tap(hidden, self._taps.get(len(model.branches)))
        logits = self._write_head(program, hidden) if self._stage.is_last else None
        program.meet()  # so that a step has ended on all ranks when it ends on the first
        return Compiled(program, program.compile(), given, logits)

    def _pack_head(self, loader: Loader) -> PackedMatrix | None:
        if not (self._stage.is_last and self._columns):
            return None
        head = self._model.head
        rows = slice(self._columns.start, min(self._columns.stop, head.features))
        matrices = (loader.weights.matrix(each, rows) for each in [head])  # packed weights on disk spare reading it
        return loader.packer.pack(matrices, np.arange(rows.stop - rows.start), whole(head.depth))

    def _write_head(self, program: Program, hidden: np.ndarray) -> np.ndarray:
        assert self._norm
        head = self._model.head
        program.keep_only_outputs()
        if self._merge:
            hidden, _ = self._merge.write_reading(program, hidden)
        inputs = program.strips("inputs", head.depth)
        logits = program.exchange.buffer("logits", (program.num_rows, round_up(head.features, GROUP)))
        if self._head:
            program.for_rows(norms.normalize, self._norm.arguments(hidden, inputs))
            how = How(matmul.STORE, num_real=head.features, first_column=self._columns.start)
            program.multiply(inputs, self._head, logits, how)
            if cap := self._model.logit_cap:
                stop = min(self._columns.stop, head.features)
                program.for_rows(norms.cap_logits, norms.Capping(logits, self._columns.start, stop, float(cap)))
        if self.fusion:
            self.fusion.write_outputs(program, hidden)
        return logits
