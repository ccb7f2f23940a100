"""What the torch-level model asks of its kernels. `cuda` has them, and the tests have their plain twins.

No row's result may depend on the other rows, and no head's or feature's on which others the rank has. The sums that
ranks divide follow `baton/models/tensors/slices.py`.

A layer's `cache` is [blocks, KV heads, (K, V), block size, head_dim],
or [blocks, 1, 1, block size, latent and rotated key], or [blocks, key heads, floats] of state.
With `kv_scales` [KV heads, (K, V)] of float32, a cache holds its keys and values divided by those.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.models.architecture import Activation, DeltaNet, HyperConnection, Mamba2, Routing, SquaredRelu

NO_EXPERT = -1  # of a row of padding
LEAST_FP8_PEAK = 1e-20  # of a group of inputs, so that zeros have a scale too


class Slices(NamedTuple):
    """A rank's slices of one sum."""

    edges: Tensor  # [slices + 1] of int32: among the rank's own columns, or among the ids of all experts
    multiple: int  # a power of two that divides the edges of all ranks, so that they all compile the same kernel
    has_first: bool  # the sum's first slice is among them

    @property
    def size(self) -> int:
        return len(self.edges) - 1


class Weight(NamedTuple):
    """A `Matrix` on the device, or one for each expert along a first axis. Kernels widen it to the inputs' dtype."""

    values: Tensor  # [features, depth] of floats, FP8 or int8; or of uint8 with two codes each, the first low
    scales: Tensor | None = None  # [groups, features], of the types that `Matrix` has
    zeros: Tensor | None = None  # [groups, features] of uint8
    group_size: int = 0
    bias: Tensor | None = None  # [features] of float32
    is_float4: bool = False  # its codes are floats (e2m1), and not integers
    site: int | None = None  # if adapters can change it, its place among the rank's
    slices: Slices | None = None  # of its depth, if it is the last matrix of a branch
    input_group: int = 0  # if its inputs are rounded to FP8 too, the columns of a row that share a scale
    feature_scales: Tensor | None = None  # [features] of float32, which multiply NVFP4's `scales` in FP8
    group_ids: Tensor | None = None  # [depth] of int32: each column's group, if a group's columns lie apart
    # Of a `MixedMatrix`, which only `LayerContext` multiplies by. Its `values` are a few columns of zeros.
    parts: tuple["Weight", ...] = ()
    places: Tensor | None = None  # [features] of int64, among those of all parts. The place after the last has zeros

    @property
    def num_features(self) -> int:
        return self.values.shape[-2]


class Gains(NamedTuple):
    """Of an RMS norm, in float32."""

    values: Tensor
    eps: float


class Parts(NamedTuple):
    """A branch's output, as addends that are equal branches of the tree. Only the values of a row are contiguous."""

    values: Tensor  # [addends, rows, size]
    norm: Gains | None = None  # of the whole sum
    scale: float = 1.0
    shared: Tensor | None = None  # [addends, rows, size] of a shared expert, whose sum is added to that of `values`
    shared_gates: Tensor | None = None  # [rows, 1] of float32: their sigmoids weigh the shared expert's sum
    stream_scale: Tensor | None = None  # [1] of float32: it multiplies the residual stream, once that has these parts


class Heads(NamedTuple):
    """What becomes of a layer's queries, keys and values between their matmul and the cache. All is float32."""

    norm: Gains | None  # [heads + KV heads, head_dim], and then as many KV heads again if values are normed
    angles: Tensor  # [positions, (cos, sin), the start of half a head]: the rest is not turned
    # [ranks, rows, heads + KV heads]: each rank's `head_squares`, if a norm spans all heads and not each alone.
    squares: Tensor | None = None
    kv_copies: int = 1  # how many neighbouring ranks hold each KV head


class Latents(NamedTuple):
    """The inputs of attention over latents."""

    absorbed: Tensor  # [rows, heads, latent]: the queries in the latent's space
    rotated: Tensor  # [rows, heads, rotated]: the rest of each query, yet to be turned
    latents: Tensor  # [rows, latent and rotated key], yet to be normed and turned


class Paged(NamedTuple):
    """One layer of a cache, and where a step's rows are in it."""

    cache: Tensor
    batch: Batch


class Turning(NamedTuple):
    """How compressed attention norms a vector, and then rotates the pairs of neighbours at its end."""

    norm: Gains | None
    angles: Tensor  # [positions, (cos, sin), pairs]


class Entries(NamedTuple):
    """A compressor's entries. A row sees those of the groups that are complete with its own token."""

    paged: Paged  # its cache is [blocks, 1, 1, the groups of a block, size]
    stride: int
    chosen: Tensor | None = None  # [rows, top k] of int32: a row reads only these, as far as it has so many


class Recurrence(NamedTuple):
    """A recurrent layer, and a rank's vectors of it, as in `RecurrentWeights`."""

    part: DeltaNet | Mamba2
    columns: Tensor
    taps: Tensor
    scalars: Tensor
    gains: Tensor


class Connection(NamedTuple):
    """A hyper-connection, and its tensors in float32."""

    part: HyperConnection
    projection: Tensor
    scales: Tensor
    biases: Tensor


class Choices(NamedTuple):
    """A row has a slot for each expert that it takes, in the order of their ids."""

    experts: Tensor  # [rows, top k] of int32
    weights: Tensor  # [rows, top k] of float32
    slots: Tensor  # [the rank's experts, the most that one can have]: each one's slots, as row * top k + place
    counts: Tensor  # [the rank's experts]: how many of those there are
    num_experts: int  # of all ranks

    @classmethod
    def of_all(cls, num_rows: int, count: int, device: torch.device) -> "Choices":
        """Every row takes every expert. So a matmul gives each head a matrix of its own."""
        slots = torch.arange(num_rows * count, dtype=torch.int32, device=device).view(num_rows, count)
        return cls(slots % count, slots.new_empty(0), slots.T.contiguous(), slots.new_full((count,), num_rows), count)


class Kernels(Protocol):
    def add_up(self, parts: Parts, out: Tensor | None = None) -> Tensor:
        """Add the parts by the tree, in float32. Their norm and scale are left out."""

    def add_and_norm(self, hidden: Tensor, parts: Parts, norm: Gains | None, dtype: torch.dtype) -> Tensor:
        """Add the parts' sum to the float32 `hidden`. Return its norm, or a copy, in `dtype`."""

    def read_streams(
        self, streams: Tensor, connection: Connection, norm: Gains | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return the normed sum that a branch reads of float32 [rows, streams * size], and its [rows, gates]."""

    def write_streams(self, streams: Tensor, parts: Parts, gates: Tensor) -> None:
        """Mix the streams by the gates that `read_streams` gave, and add the parts' scaled sum to each."""

    def matmul(
        self,
        inputs: Tensor,
        weight: Weight,
        out: Tensor | None = None,
        choices: Choices | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """[rows, depth] by the weight, summed in float32, and then any float32 `addend`.

        With `choices`, the result has a row for each slot, from that slot's expert. So may the inputs.
        """

    def sliced_matmul(
        self,
        inputs: Tensor,
        weight: Weight,
        out: Tensor | None = None,
        choices: Choices | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """Sum each of the weight's slices as `matmul` does, and return float32 [addends, rows, features].

        The tree adds the slices until they are as few as the addends of `out`. Without `out`, it may stop at any level.
        The bias and the `addend` go into the first slice. With `choices`, a row has one slot.
        """

    def gated_matmul(
        self,
        inputs: Tensor,
        weight: Weight,
        activation: Activation | SquaredRelu,
        choices: Choices | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """As `matmul`, with features in pairs of a gate and an up. For `SquaredRelu`, all features are ups."""

    def choose(
        self,
        logits: Tensor,
        routing: Routing,
        choice_bias: Tensor | None,
        batch: Batch,
        own: range,
        table: Tensor | None = None,
    ) -> Choices:
        """Choose by the router's float32 logits, and list the slots of the rank's `own` experts.

        With a `table` of int32 [token ids, top k] in order, the batch's tokens choose, and the logits only weigh.
        """

    def combine(self, outputs: Tensor, choices: Choices, slices: Slices, out: Tensor | None = None) -> Tensor:
        """Sum a row's weighted outputs in each slice of the experts, and return addends as `sliced_matmul` does."""

    def head_squares(self, qkv: Tensor, num_heads: int, head_dim: int) -> Tensor:
        """Return the sum of squares of each of a row's first heads, as float32 [rows, heads]."""

    def rotate_and_cache(
        self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch, kv_scales: Tensor | None = None
    ) -> Tensor:
        """Write the rows' keys and values. Returns their queries [rows, heads, head_dim], in `query_dtype`."""

    def join_and_cache(
        self, given: Latents, norm: Gains, angles: Tensor, cache: Tensor, batch: Batch, kv_scales: Tensor | None = None
    ) -> Tensor:
        """Write the rows' latents and rotated keys. Returns queries with the same two parts, in `query_dtype`."""

    def index_and_cache(
        self, queries: Tensor, keys: Tensor, norm: Gains, bias: Tensor, angles: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Write an indexer's keys, after a layer norm and the rotation. Return its turned queries, in `query_dtype`."""

    def choose_entries(
        self, queries: Tensor, head_weights: Tensor, cache: Tensor, batch: Batch, top_k: int, stride: int = 1
    ) -> Tensor:
        """Return int32 [rows, top k]: each row's best entries, in rising order. Of equal ones, the earlier is better.

        A score is the sum over the heads of weight * relu(query . key), with float32 `head_weights` [rows, heads].
        The row at position p has (p + 1) // stride entries. If those are too few, the rest of its list is undefined.
        """

    def keep_tap(self, hidden: Tensor, cache: Tensor, batch: Batch) -> None:
        """Write the rows as they are."""

    def copy_slots(self, cache: Tensor, batch: Batch) -> None:
        """Make the batch's copies, in every head."""

    def attend(
        self,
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
        """Each row attends to the last `window` positions up to its own. `out` is [rows, heads, a value or latent].

        With `chosen`, a row reads only the positions that `choose_entries` has listed. Each span must then be one row.
        With `num_ahead`, each row also sees so many later positions. No row of a span sees further than the next.
        """

    def recur(
        self, projected: Tensor, controls: Tensor, net: Recurrence, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """DeltaNet or Mamba2, from its first matmuls up to its norm. Both results are float32.

        Return the gated outputs [rows, value heads, padded value], and each head's sum of squares for the norm.
        """

    def norm_groups(self, gated: Tensor, squares: Tensor, rank: int, net: Recurrence, dtype: torch.dtype) -> Tensor:
        """Norm what `recur` gave, as [rows, value heads * value_dim]. `squares` are [ranks, rows, value heads]."""

    def turn_heads(
        self, heads: Tensor, turning: Turning, batch: Batch, dtype: torch.dtype, direction: int = 1
    ) -> Tensor:
        """Return [rows, heads, size] normed and rotated by each row's position, or back if `direction` is -1."""

    def keep_keys(self, keys: Tensor, turning: Turning, window: Paged) -> None:
        """Write the rows, normed and rotated."""

    def pool(self, unpooled: Paged, position_bias: Tensor, turning: Turning, entries: Paged) -> None:
        """Write the entry of each group that ends with a row. `position_bias` is [stride, a token's gates, size]."""

    def attend_compressed(
        self, queries: Tensor, sinks: Tensor, window: Paged, width: int, entries: Entries | None, out: Tensor
    ) -> None:
        """Each row attends to its entries and to its last `width` tokens, which are keys and values at once."""

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        """Replace each float32 logit with cap * tanh(logit / cap)."""

    def gate(self, values: Tensor, gates: Tensor) -> Tensor:
        """[rows, size] times the sigmoid of a gate for each value."""


def query_dtype(cache: Tensor) -> torch.dtype:
    """Attention computes in the cache's dtype, but widens FP8."""
    return torch.float16 if cache.dtype == torch.float8_e4m3fn else cache.dtype
