"""What a model computes, and from which tensors. A family writes this, and every runner reads nothing else.

A model is an embedding, a list of branches that each add to the residual stream, a norm and a head.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from baton.models.formats.encodings import Encoding, Float8
from baton.models.rope import Rope

NO_WINDOW = 2**30  # more positions than there can be
EXPERT = "{expert}"  # stands for an expert's id in a module's name

Part = TypeVar("Part")
Whole = TypeVar("Whole")


@dataclass(frozen=True)
class Vector:
    name: str
    size: int
    inner_shape: tuple[int, ...] = ()  # of each of its entries, if they are not numbers


@dataclass(frozen=True)
class KvScale(Vector):
    """An FP8 cache keeps a layer's keys, or its values, divided by this, so that they fit the range of FP8.

    `size` is the number of KV heads. A checkpoint has one scale for each of them, or one for all.
    """


@dataclass(frozen=True)
class Norm:
    """An RMS norm over each run of `gains.size` values. It multiplies by (gain + offset) * scale."""

    gains: Vector
    eps: float
    offset: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Linear:
    """A matrix [features, depth]. A fused module holds several, and this one's rows start at `first`."""

    module: str
    features: int
    depth: int
    bias: bool = False
    first: int = 0
    fused_features: int | None = None
    encoding: Encoding = Encoding()

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.fused_features or self.features, self.depth


class Kept(NamedTuple):
    """What a layer keeps of a sequence. Ranks divide it by heads."""

    reach: int  # how many tokens back the next token needs
    num_heads: int
    shape: tuple[int, ...]  # of a head: (parts, size) for each token, or (floats,) for the whole sequence
    is_state: bool = False


@dataclass(frozen=True)
class Attention:
    query: Linear  # if `gated`, each head's rows are followed by as many of gates
    key: Linear
    value: Linear
    out: Linear
    head_dim: int
    rope: Rope
    scale: float  # of the scores
    window: int = NO_WINDOW  # how many positions a token sees, its own too
    query_norm: Norm | None = None  # before the rotation: of each head, or of all heads together
    key_norm: Norm | None = None
    sinks: Vector | None = None  # each head's score for a position that has no value
    gated: bool = False  # the output is multiplied by the sigmoid of the gates
    # The keys' scale comes first. The weights' fingerprint covers both, so the model's name leaves them out.
    kv_scales: tuple[KvScale, KvScale] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        query_eps, key_eps = (norm and norm.eps for norm in (self.query_norm, self.key_norm))
        assert query_eps == key_eps, "the runners norm both queries and keys or neither, with one eps"

    @property
    def kept(self) -> Kept:
        return Kept(self.window - 1, self.num_kv_heads, (2, self.head_dim))

    @property
    def num_heads(self) -> int:
        return self.out.depth // self.head_dim

    @property
    def num_kv_heads(self) -> int:
        return self.key.features // self.head_dim


@dataclass(frozen=True)
class LatentAttention:
    """All heads' keys and values are linear in one latent, beside a rotated key that they share. Only those are kept.

    Runners never expand them. They move each query into the latent's space, and each head's output out of it.
    """

    query: Linear  # each head's plain rows, then its rotated ones
    latent: Linear  # the latent's rows, then the rotated key's
    latent_norm: Norm
    expand: Linear  # from the latent to each head's plain key, then its value
    out: Linear
    num_heads: int
    rope: Rope
    scale: float
    query_down: Linear | None = None  # with its norm, it comes before `query`
    query_norm: Norm | None = None
    # As in `Attention`. The keys' scale holds for all that is kept, as it does in vLLM.
    kv_scales: tuple[KvScale, KvScale] | None = field(default=None, repr=False)

    @property
    def kept(self) -> Kept:
        return Kept(NO_WINDOW - 1, 1, (1, self.latent.features))

    @property
    def latent_dim(self) -> int:
        return self.expand.depth

    @property
    def rotated_dim(self) -> int:
        return self.latent.features - self.latent_dim

    @property
    def plain_dim(self) -> int:
        return self.query.features // self.num_heads - self.rotated_dim


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet. Queries, keys and values pass a short convolution and SiLU. Keys are scaled to length 1, and
    queries to key_dim ** -0.5. Then, for each token and value head:

    state *= exp(-exp(log_rate) * softplus(decay + decay_bias))
    state += key x sigmoid(beta) * (value - key . state)
    output = norm(query . state) * silu(gate)
    """

    TAPS: ClassVar = 4  # a shorter convolution is padded
    STRIP: ClassVar = 32  # runners pad a head to a multiple of this
    UNIT_EPS: ClassVar = 1e-6  # under the root, where a query or key is scaled to length 1

    query: Linear
    key: Linear
    value: Linear
    gate: Linear
    beta: Linear
    decay: Linear
    convolution: Vector
    log_rates: Vector
    decay_bias: Vector
    norm: Norm
    out: Linear
    key_dim: int

    @property
    def kept(self) -> Kept:
        """For each key head, the convolution's last inputs, then the matrices as [strips of values, keys, STRIP]."""
        keys, values = self.padded_sizes
        floats = (self.TAPS - 1) * (2 * keys + self.sharing * values) + self.sharing * keys * values
        return Kept(1, self.num_heads, (floats,), is_state=True)

    @property
    def num_heads(self) -> int:
        """Of keys."""
        return self.key.features // self.key_dim

    @property
    def sharing(self) -> int:
        """Value heads of one key head."""
        return self.beta.features // self.num_heads

    @property
    def value_dim(self) -> int:
        return self.norm.gains.size

    @property
    def padded_sizes(self) -> tuple[int, int]:
        """Of a key and of a value."""
        return self.key_dim + -self.key_dim % self.STRIP, self.value_dim + -self.value_dim % self.STRIP


Mixer = Attention | LatentAttention | DeltaNet


@dataclass(frozen=True)
class Activation:
    """gate * sigmoid(linear * gate + cubic * gate ** 3) * (up + up_offset). The defaults make SiLU."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # gates are first clamped below it, and ups within it on both sides
    up_offset: float = 0.0


@dataclass(frozen=True)
class Mlp:
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation = Activation()


@dataclass(frozen=True)
class Routing:
    """How a token's router logits become its experts and their weights. Of equal ones, the lower id is chosen."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0
    # With sigmoid scores:
    choice_bias: Vector | None = None  # counts for the choice, and not for the weights
    num_groups: int = 1
    top_groups: int = 1  # experts come from the groups whose best two score highest


@dataclass(frozen=True)
class Stack:
    """A tensor [experts, rows, depth] that a checkpoint may have in place of each expert's own.

    Their biases and scales are then stacked too, under this name and the end of their own.
    """

    name: str
    modules: tuple[str, ...]  # whose weights lie one after another in its rows
    interleaved: bool = False  # or else they take turns
    transposed: bool = False  # floats are [experts, depth, rows]

    def name_of(self, end: str) -> str:
        return self.name + (end.removeprefix("weight") if end.startswith("weight") else f"_{end}")


@dataclass(frozen=True)
class Experts:
    """The weighted outputs of a token's experts are added in the order of their ids."""

    router: Linear
    routing: Routing
    template: Mlp  # its modules' names have EXPERT in them
    stacks: tuple[Stack, ...] = ()
    shared: Mlp | None = None  # every token takes it
    shared_gate: Linear | None = None  # the sigmoid of its one feature weighs the shared expert

    @property
    def count(self) -> int:
        return self.router.features

    def expert(self, index: int) -> Mlp:
        def named(linear: Linear) -> Linear:
            return replace(linear, module=linear.module.replace(EXPERT, str(index)))

        return changed(self.template, Linear, named)


@dataclass(frozen=True)
class Branch:
    """hidden += scale * after(body(before(hidden)))"""

    before: Norm | None
    body: Mixer | Mlp | Experts
    after: Norm | None = None
    scale: float = 1.0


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
    renames: tuple[tuple[str, str], ...] = ()  # (old, new) parts of tensor names that checkpoints spell otherwise
    unused: tuple[str, ...] = ()  # the starts of the names of tensors that text does not need
    taps: tuple[Tap, ...] = ()
    fusion: Fusion | None = None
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
    def tied_embeddings(self) -> bool:
        return self.head == self.embedding

    @cached_property
    def is_quantized(self) -> bool:
        return any(linear.encoding != Encoding() for linear in parts_of(self, Linear))

    @property
    def has_four_bits(self) -> bool:
        return any(linear.encoding.has_four_bits for linear in parts_of(self, Linear))

    @property
    def has_fp8(self) -> bool:
        return any(isinstance(linear.encoding, Float8) for linear in parts_of(self, Linear))

    @property
    def has_state(self) -> bool:
        return any(mixer.kept.is_state for mixer in self.mixers)

    @cached_property
    def routes(self) -> dict[Experts, Tap]:
        bodies = enumerate(branch.body for branch in self.branches)
        return {body: Tap(at, body.routing.top_k, of_experts=True) for at, body in bodies if isinstance(body, Experts)}

    @cached_property
    def mixers(self) -> tuple[Mixer, ...]:
        """The parts that keep something of a sequence."""
        return tuple(branch.body for branch in self.branches if isinstance(branch.body, Mixer))


def parts_of(whole: Any, kind: type[Part]) -> Iterator[Part]:
    """Yield every part of that kind in a description, in order."""
    waiting = [whole]
    while waiting:
        part = waiting.pop()
        if isinstance(part, kind):
            yield part
        elif isinstance(part, tuple):
            waiting += reversed(part)
        elif names := _field_names(part.__class__):
            waiting += [getattr(part, name) for name in reversed(names)]


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    """A start walks the description many times, and `fields` would take most of that time."""
    return tuple(each.name for each in fields(kind)) if is_dataclass(kind) else ()


def changed(whole: Whole, kind: type[Part], change: Callable[[Part], Part]) -> Whole:
    """A description with each part of that kind replaced."""
    result: Any = whole
    if isinstance(whole, kind):
        result = change(whole)
    elif is_dataclass(whole) and not isinstance(whole, type):
        result = replace(
            whole, **{each.name: changed(getattr(whole, each.name), kind, change) for each in fields(whole)}
        )
    elif isinstance(whole, tuple):
        result = tuple(changed(item, kind, change) for item in whole)
    same: Whole = result
    return same
