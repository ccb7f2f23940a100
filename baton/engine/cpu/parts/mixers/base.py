"""What the mixers of a compiled model share: their place in a cache, and the layout of their heads."""

import numpy as np

from baton.engine.cpu.kernels import drafting, step
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.mixers import attention
from baton.engine.cpu.loader import Loader
from baton.engine.cpu.memory import round_up
from baton.engine.cpu.program import Program
from baton.models.architecture import NO_WINDOW, Architecture, Attention, LatentAttention, Mixer
from baton.models.caches import taps_in
from baton.models.rope import Rope
from baton.models.tensors.arranging import places, shifted
from baton.models.tensors.sharding import Shard

ATTENTION_ROWS = 48  # query rows that share one pass over the keys


def span_tokens(model: Architecture) -> int:
    attending = [each for each in model.mixers if isinstance(each, Attention | LatentAttention)]
    return max(1, ATTENTION_ROWS // max(map(_sharing, attending), default=1))


def _sharing(part: Attention | LatentAttention, shard: Shard = Shard()) -> int:
    """The query heads of one task. Those of a latent are divided, so that one stream keeps two threads busy."""
    num_heads = shard.count(part.num_heads)
    if isinstance(part, Attention):
        return num_heads // shard.count(part.num_kv_heads)
    most = max(min(num_heads // 2, ATTENTION_ROWS), 1)
    return max(count for count in range(1, most + 1) if num_heads % count == 0)


def padded_halves(size: int) -> np.ndarray:
    """Each half of a head is padded, since rotation pairs one half with the other."""
    return places(2, size // 2, STRIP // 2)


def rotation_order(rope: Rope, size: int) -> np.ndarray:
    return np.where(padded_halves(size) < 0, -1, rope.order(size)[padded_halves(size)])


def order_of_heads(orders: list[np.ndarray], head_dim: int) -> np.ndarray:
    return np.concatenate([shifted(order, head * head_dim) for head, order in enumerate(orders)])


class PackedMixer:
    def __init__(self, part: Mixer, loader: Loader) -> None:
        self._loader = loader
        self._layer = loader.layer(part)
        self._num_heads = loader.shard.count(part.num_heads)
        model = loader.model
        index = model.branch_indices[part]
        self._is_last = part == model.mixers[-1] and all(tap.branch <= index for tap in taps_in(loader.caches))
        self._has_slots = not part.kept.is_state

    def _after_cache_write(self, program: Program) -> None:
        if self._has_slots:
            program.add(drafting.copy_slots, self._layer, step.COPIES)
        if self._is_last:
            program.keep_only_outputs()

    def _attending(
        self, program: Program, part: Attention | LatentAttention, qkv: np.ndarray, sizes: tuple[int, int]
    ) -> attention.Attending:
        """`sizes` are of a padded query and output. It has no window, sinks, gates or scales."""
        query_size, output_size = sizes
        sharing = _sharing(part, self._loader.shard)
        num_rows = span_tokens(self._loader.model) * sharing | 1

        def scratch(name: str, depth: int) -> np.ndarray:
            return program.buffer(name, (program.num_threads, round_up(depth, STRIP) // STRIP, num_rows, STRIP))

        return attention.Attending(
            qkv=qkv,
            layer=self._layer,
            window=NO_WINDOW,
            num_ahead=None,
            sharing=sharing,
            sinks=np.full(self._num_heads, -np.inf, np.float32),
            first_gate=0,
            value_scales=np.ones(self._num_heads, np.float32),
            queries=scratch("queries", query_size),
            scores=scratch("scores", self._loader.max_positions),
            outputs=scratch("outputs", output_size),
            sums=program.buffer("sums", (program.num_threads, round_up(num_rows, GROUP))),
            target=program.strips("attended", self._num_heads * output_size),
        )
