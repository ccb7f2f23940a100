"""The torch-level model: one rank's share of a description, computed by the kernels that it is given.

A rank holds some heads, some features of each MLP, and some experts. Each branch ends in a sliced sum, whose addends
the ranks exchange, as `exchange.py` tells.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from baton.engine.torch.adapters import AdapterSlots
from baton.engine.torch.exchange import RowShare
from baton.engine.torch.group import Alone, RankGroup
from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.interface import Kernels, Parts, Weight
from baton.engine.torch.parts.attention import RankAttention
from baton.engine.torch.parts.beside import RankBeside
from baton.engine.torch.parts.compressed import RankCompressedAttention
from baton.engine.torch.parts.context import LayerContext, normed
from baton.engine.torch.parts.images import AxisRopes, StepImages
from baton.engine.torch.parts.latent import RankLatentAttention
from baton.engine.torch.parts.mlps import RankExperts, RankMlp
from baton.engine.torch.parts.recurrent import RankRecurrent
from baton.engine.torch.parts.streams import Residual, Streams
from baton.engine.torch.share import Share, copy_into
from baton.models.architecture import (
    Architecture,
    Attention,
    Branch,
    CompressedAttention,
    DeltaNet,
    Experts,
    Fusion,
    LatentAttention,
    Mamba2,
    Mlp,
    Norm,
    parts_of,
)
from baton.models.caches import place_of, taps_in
from baton.models.stages import Stage
from baton.models.tensors.weights import Weights


class _Body(Protocol):
    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        """Return all ranks' addends of this rank's rows."""


class RankBranch:
    def __init__(self, part: Branch, share: Share) -> None:
        self.before = share.gains(part.before)
        self.after = share.gains(part.after)
        self.scale = float(part.scale)
        self.streams = share.connection(part.streams)
        self._beside = RankBeside(part.beside, share) if part.beside else None
        self._stream_scale = share.place(share.weights.vector(part.stream_scale)) if part.stream_scale else None
        self.body: _Body
        match part.body:
            case Attention():
                self.body = RankAttention(part.body, share)
            case CompressedAttention():
                self.body = RankCompressedAttention(part.body, share)
            case LatentAttention():
                self.body = RankLatentAttention(part.body, share)
            case DeltaNet() | Mamba2():
                self.body = RankRecurrent(part.body, share)
            case Mlp():
                self.body = RankMlp(part.body, share)
            case Experts():
                self.body = RankExperts(part.body, share)

    def forward(self, inputs: Tensor, hidden: Tensor, step: LayerContext) -> Parts:
        """Return what the branch adds to `hidden`, which has this rank's rows of the residual stream."""
        if self._beside and isinstance(self.body, RankExperts):
            parts = self._beside.forward(self.body, inputs, hidden, step)
        else:
            parts = self.body.forward(inputs, step)
        return parts._replace(norm=self.after, scale=self.scale, stream_scale=self._stream_scale)


class _Fusion:
    """The inputs of a drafting head, which has one rank. States are float32."""

    def __init__(self, part: Fusion, share: Share, kernels: Kernels, dtype: torch.dtype) -> None:
        self._part = part
        self._kernels = kernels
        self._dtype = dtype
        self._lift_norm = share.gains(part.lift) if isinstance(part.lift, Norm) else None
        self._lift = None if isinstance(part.lift, Norm) else share.weight(share.weights.matrix(part.lift))
        self._tap_norms = [share.gains(norm) for norm in part.tap_norms]
        self._embedding_norm = share.gains(part.embedding_norm)
        self._state_norm = share.gains(part.state_norm)
        self._projection = share.weight(share.weights.matrix(part.projection)) if part.projection else None

    def lift(self, taps: Tensor) -> Tensor:
        if self._lift is None:
            return normed(self._kernels, taps, self._lift_norm)
        if self._tap_norms:
            pairs = zip(taps.chunk(len(self._tap_norms), 1), self._tap_norms, strict=True)
            taps = torch.cat([normed(self._kernels, part.contiguous(), norm) for part, norm in pairs], 1)
        return self._kernels.matmul(
            taps.to(self._dtype), self._lift, taps.new_empty(len(taps), self._lift.num_features)
        )

    def forward(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the start of the residual stream, and the first branch's inputs unless it makes them from that."""
        state = normed(self._kernels, states, self._state_norm)
        joined = torch.cat([normed(self._kernels, embedded, self._embedding_norm), state.to(self._dtype)], 1)
        if self._projection:
            return self._kernels.matmul(joined, self._projection), None
        return state if self._part.norms_residual else states, joined


class Decoder:
    """Owns one rank's weights of one stage. Only the first stage embeds tokens, and only the last has the head."""

    def __init__(self, model: Architecture, stage: Stage, share: Share, kernels: Kernels) -> None:
        self._model = model
        self._stage = stage
        self._degree = share.shard.degree
        self._kernels = kernels
        self._share = share
        self._embedding = share.weight(share.weights.matrix(model.embedding)).values if stage.is_first else None
        self._branches = {index: RankBranch(model.branches[index], share) for index in stage.branches(model)}
        self._merge = share.connection(model.merge) if stage.is_last else None
        self._norm = share.gains(model.norm) if stage.is_last else None
        self.fusion = _Fusion(model.fusion, share, kernels, share.like.dtype) if model.fusion else None
        self._taps = {tap.branch: place_of(tap, share.caches) for tap in model.taps if tap in taps_in(share.caches)}
        self._deep_levels = stage.deep_levels(model)
        ropes = {each.rope for each in parts_of(model.branches, Attention) if each.rope.axes}
        self._axis_ropes = AxisRopes(ropes, share) if ropes else None
        self.adapters: AdapterSlots | None = None
        self._width = -(-model.head.features // self._degree)  # a gather needs equal parts
        self._tokens = slice(share.shard.rank * self._width, (share.shard.rank + 1) * self._width)
        self._is_tied = stage.count == 1 and model.tied_embeddings and self._tokens.stop <= model.vocab_size
        self._head: Weight | None = None
        if self._is_tied and self._embedding is not None:
            self._head = Weight(self._embedding[self._tokens])
        elif stage.is_last:
            self._head = self._own_head(share)

    def update(self, weights: Weights) -> None:
        """Write what has changed into the tensors that it has, a branch at a time."""
        model = self._model
        share = self._share.on_host(weights)
        if self._stage.is_first and weights.has_changed(model.embedding):
            copy_into(self._embedding, share.weight(weights.matrix(model.embedding)))
        for index, branch in self._branches.items():
            if weights.has_changed(model.branches[index]):
                copy_into(branch, RankBranch(model.branches[index], share))
        if self._stage.is_last:
            copy_into(self._merge, share.connection(model.merge))
            copy_into(self._norm, share.gains(model.norm))
            if weights.has_changed(model.head) and not self._is_tied:
                copy_into(self._head, self._own_head(share))

    def new_logits(self, num_rows: int) -> Tensor:
        return self._share.like.new_empty(num_rows, self._degree * self._width, dtype=torch.float32)

    def new_stream(self, num_rows: int) -> Tensor:
        """Return room for the residual stream of so many rows."""
        return self._share.like.new_zeros(num_rows, self._model.residual_size, dtype=torch.float32)

    def forward(
        self,
        batches: list[Batch],
        pools: list[Tensor],
        group: RankGroup | Alone,
        out: Tensor,
        given: Tensor | None = None,
        images: StepImages | None = None,
    ) -> None:
        """Fill `out` with logits, or with the residual stream if another stage follows.

        A later stage is `given` the residual stream, on rank 0. A drafting head is `given` a state for each row, and
        leaves those of its outputs at the start of it. Only rank 0 has the values of the `images`' embeddings.
        """
        kernels = self._kernels
        if self._stage.is_first:  # only rank 0 knows the tokens that have just been drawn
            batches = [batches[0]._replace(token_ids=group.gather(batches[0].token_ids)[0]), *batches[1:]]
        if images:
            group.broadcast(images.embeddings)
        batch = batches[0]
        rows = RowShare(group, len(batch.token_ids), self._model.hidden_size)
        angles = self._axis_ropes.angles_of(batch) if self._axis_ropes else None
        step = LayerContext(
            kernels, batches, pools, rows, self._share.num_addends, self.adapters, chosen=[], row_angles=angles
        )
        hidden = self.new_stream(rows.num_own)
        residual = (Streams if self._model.merge else Residual)(kernels, hidden, self._share.like.dtype)
        parts, first_inputs = self._start(batch, rows, given, images)
        for index, branch in self._branches.items():
            inputs = residual.read(parts, branch.streams, branch.before)
            self._keep_tap(step, index, hidden)
            if features := self._deep_features(index, rows, images):
                inputs = residual.read(features, branch.streams, branch.before)
            inputs = rows.whole(inputs) if index or first_inputs is None else first_inputs
            parts = branch.forward(inputs, hidden, step)
        inputs = residual.finish(parts, self._merge, self._norm)
        if features := self._deep_features(len(self._model.branches), rows, images):
            inputs = residual.finish(features, self._merge, self._norm)
        self._keep_tap(step, len(self._model.branches), hidden)
        if self._head is None:
            out.copy_(rows.whole(hidden))
        if self._head is None or not len(out):
            return
        inputs = rows.whole(inputs).index_select(0, batch.outputs)
        if self._model.fusion and given is not None:
            given[: len(inputs)] = inputs if self._model.fusion.norms_output else hidden.index_select(0, batch.outputs)
        if self._degree == 1:
            kernels.matmul(inputs, self._head, out)
        else:
            own = kernels.matmul(inputs, self._head, out.new_empty(len(out), self._width))
            out.view(len(out), self._degree, -1).copy_(group.gather(own).transpose(0, 1))
        if self._model.logit_cap:
            kernels.cap_logits(out, self._model.logit_cap)

    def _start(
        self, batch: Batch, rows: RowShare, given: Tensor | None, images: StepImages | None
    ) -> tuple[Parts, Tensor | None]:
        """Return what the residual stream starts as, and the first branch's inputs unless it makes them from that."""
        if self._embedding is None:
            assert given is not None
            return Parts(rows.own(rows.group.broadcast(given))[None]), None
        start = self._embedding.index_select(0, batch.token_ids)
        if images:  # only the tokens' own embeddings are scaled. The product is the one that the kernel would take
            return Parts(rows.own(images.placed_in(start.float() * self._model.embedding_scale, level=0))[None]), None
        first_inputs = None
        if self.fusion and given is not None:
            start, first_inputs = self.fusion.forward(start, given[: len(start)])
        return Parts(rows.own(start)[None], scale=float(self._model.embedding_scale)), first_inputs

    def _deep_features(self, branch: int, rows: RowShare, images: StepImages | None) -> Parts | None:
        """Return what the images add before a branch, if anything. Rows of text get zeros, which change no bit."""
        if images is None or branch not in self._deep_levels:
            return None
        return Parts(rows.own(images.placed_in(self.new_stream(rows.num_rows), self._deep_levels[branch]))[None])

    def _keep_tap(self, step: LayerContext, branch: int, hidden: Tensor) -> None:
        if branch in self._taps:
            step.keep(step.rows.whole(hidden), self._taps[branch])

    def _own_head(self, share: Share) -> Weight:
        head = share.weights.matrix(self._model.head, self._tokens)
        rows = np.arange(self._width)
        return share.weight(head.rows(np.where(rows < len(head.values), rows, -1)))
