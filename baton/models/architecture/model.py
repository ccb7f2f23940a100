"""A whole model, and the branches that it is a list of."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from baton.models.architecture.attention import Attention
from baton.models.architecture.compressed import CompressedAttention
from baton.models.architecture.latent import LatentAttention
from baton.models.architecture.layers import NO_WINDOW, Keeper, Kept, Linear, Norm, Vector
from baton.models.architecture.mlps import Experts, Mlp
from baton.models.architecture.recurrent import DeltaNet, Mamba2
from baton.models.architecture.streams import HyperConnection
from baton.models.architecture.vision import Tower
from baton.models.architecture.walking import keepers_of, parts_of
from baton.models.formats.encodings import Encoding, Float8

Mixer = Attention | CompressedAttention | LatentAttention | DeltaNet | Mamba2


@dataclass(frozen=True)
class Beside:
    """An MLP that reads the same residual stream as a branch's experts. The two together are that branch's body:

    after_mlp(mlp(before_mlp(hidden))) + after_experts(experts(before(hidden)))
    """

    before_mlp: Norm
    mlp: Mlp
    after_mlp: Norm
    before_router: Norm  # the experts' router reads the stream through this norm, and not through the branch's
    after_experts: Norm


@dataclass(frozen=True)
class Branch:
    """hidden += scale * after(body(before(hidden)))

    In a model with several residual streams, its `streams` say what it reads, and where its output goes.
    """

    before: Norm | None
    body: Mixer | Mlp | Experts
    after: Norm | None = None
    scale: float = 1.0
    streams: HyperConnection | None = None
    beside: Beside | None = None
    stream_scale: Vector | None = None  # one number, by which `hidden` is multiplied after the addition

    def __post_init__(self) -> None:
        assert not (self.streams and self.after), "no runner norms an output on its way into several streams"
        assert self.after or not (self.beside or self.stream_scale), "the runners have these only with a norm after"


@dataclass(frozen=True)
class Tap:
    """What is kept of every token for a reader outside the model.

    That is the residual stream before a branch or after the last, for a drafting head; or the experts of a branch.
    """

    branch: int
    size: int
    of_experts: bool = False

    @property
    def kept(self) -> Kept:
        return Kept(NO_WINDOW - 1, 1, (1, self.size))

    @property
    def num_heads(self) -> int:
        return 1


@dataclass(frozen=True)
class Fusion:
    """What makes a model a drafting head. Each row has a state, beside the embedding of the token after it.

    A state is made from the target's taps, or it is the head's own last residual. Both halves are normed and joined.
    """

    taps: tuple[Tap, ...]
    lift: Linear | Norm  # from the taps, side by side, to a state
    embedding_norm: Norm
    state_norm: Norm
    projection: Linear | None = None  # from the joined halves to the residual. Without it, the first branch reads them
    norms_residual: bool = False  # without a projection, the residual starts as the normed state and not the plain one
    norms_output: bool = False  # its own state passes the head's last norm
    token_ids: bytes = b""  # as int32, the target's id for each of the head's logits; empty if they are the same
    tap_norms: tuple[Norm, ...] = ()  # before a `lift` that is a matrix: one over all the taps, or one for each


@dataclass(frozen=True)
class Architecture:
    embedding: Linear
    branches: tuple[Branch, ...]
    norm: Norm
    head: Linear  # the embedding itself, if they are tied
    max_positions: int | None = None
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # a logit becomes cap * tanh(logit / cap)
    renames: tuple[tuple[str, str], ...] = ()  # (old, new) parts of tensor names that checkpoints spell otherwise
    unused: tuple[str, ...] = ()  # the starts of the names of tensors that are not loaded
    taps: tuple[Tap, ...] = ()
    fusion: Fusion | None = None
    merge: HyperConnection | None = None  # of several streams, before `norm`. Each stream starts as the embedding
    tower: Tower | None = None  # without one, the model takes no images
    overflows_float16: bool = field(default=False, repr=False)  # its activations pass 65,504
    ignores_kv_scales: bool = field(default=False, repr=False)  # its cache is not FP8, so it needs none

    @classmethod
    def opaque(cls, vocab_size: int, max_positions: int | None) -> "Architecture":
        """Of a model whose layers another backend computes."""
        tokens = Linear("", vocab_size, 0)
        return cls(tokens, (), Norm(Vector("", 0), 0), tokens, max_positions)

    @property
    def vocab_size(self) -> int:
        return self.embedding.features

    @property
    def hidden_size(self) -> int:
        return self.embedding.depth

    @property
    def num_streams(self) -> int:
        return self.merge.num_streams if self.merge else 1

    @property
    def residual_size(self) -> int:
        """Count the values of all of a token's residual streams, which is what one stage hands to the next."""
        return self.num_streams * self.hidden_size

    @property
    def tied_embeddings(self) -> bool:
        return self.head == self.embedding

    @cached_property
    def _encodings(self) -> set[Encoding]:
        """The formats of the language model's matrices. A tower's must not decide how text is computed."""
        return {linear.encoding for linear in parts_of(replace(self, tower=None), Linear)}

    @property
    def is_quantized(self) -> bool:
        return any(encoding != Encoding() for encoding in self._encodings)

    @property
    def takes_int8(self) -> bool:
        return any(encoding.takes_int8 for encoding in self._encodings)

    @property
    def has_fp8(self) -> bool:
        return any(isinstance(encoding, Float8) for encoding in self._encodings)

    @property
    def has_state(self) -> bool:
        return any(keeper.kept.is_state for keeper in self.keepers)

    @property
    def has_indexer(self) -> bool:
        return any(isinstance(each, LatentAttention | CompressedAttention) and each.indexer for each in self.mixers)

    @cached_property
    def sees_whole_tiles(self) -> bool:
        """Tell whether an image's tokens attend to later ones. A chunk may then not end inside a tile."""
        return any(each.sees_whole_tile for each in parts_of(self.branches, Attention))

    @cached_property
    def has_rope_axes(self) -> bool:
        """Tell whether an image's tokens have rotary positions on three axes, which shifts those of later tokens."""
        return any(each.rope.axes for each in parts_of(self.branches, Attention))

    @cached_property
    def routes(self) -> dict[Experts, Tap]:
        bodies = enumerate(branch.body for branch in self.branches)
        return {body: Tap(at, body.routing.top_k, of_experts=True) for at, body in bodies if isinstance(body, Experts)}

    @cached_property
    def mixers(self) -> tuple[Mixer, ...]:
        """The parts that keep something of a sequence."""
        return tuple(branch.body for branch in self.branches if isinstance(branch.body, Mixer))

    @cached_property
    def keepers(self) -> tuple[Keeper, ...]:
        """The mixers, each followed by those of its inner parts that have a cache of their own."""
        return tuple(keepers_of(self.mixers))

    @cached_property
    def branch_indices(self) -> dict[Keeper, int]:
        """For each of the `keepers`, the index of its branch."""
        bodies = enumerate(branch.body for branch in self.branches)
        return {keeper: index for index, body in bodies if isinstance(body, Mixer) for keeper in keepers_of(body)}
