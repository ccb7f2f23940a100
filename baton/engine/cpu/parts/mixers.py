"""The parts of a compiled model that keep something of a sequence. A rank holds some heads of each."""

import numpy as np

from baton.engine.cpu.kernels import attention, delta, drafting, latent, norms, step
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.loader import Loader, PackedNorm, whole
from baton.engine.cpu.memory import round_up
from baton.engine.cpu.packing import PackedMatrix
from baton.engine.cpu.program import Program
from baton.models.architecture import NO_WINDOW, Architecture, Attention, DeltaNet, LatentAttention, Mixer
from baton.models.caches import taps_in
from baton.models.formats.matrix import Matrix, take
from baton.models.rope import Rope
from baton.models.tensors.arranging import DeltaWeights, head_matrices, places, queries_and_gates, shifted
from baton.models.tensors.sharding import Shard

ATTENTION_ROWS = 48  # query rows that share one pass over the keys


def span_tokens(model: Architecture) -> int:
    attending = [each for each in model.mixers if isinstance(each, Attention | LatentAttention)]
    return max(1, ATTENTION_ROWS // max(map(_sharing, attending)))


def _sharing(part: Attention | LatentAttention, shard: Shard = Shard()) -> int:
    """The query heads of one task. Those of a latent are divided, so that one stream keeps two threads busy."""
    num_heads = shard.count(part.num_heads)
    if isinstance(part, Attention):
        return num_heads // shard.count(part.num_kv_heads)
    most = max(min(num_heads // 2, ATTENTION_ROWS), 1)
    return max(count for count in range(1, most + 1) if num_heads % count == 0)


def _halves(size: int) -> np.ndarray:
    """Each half of a head is padded, since rotation pairs one half with the other."""
    return places(2, size // 2, STRIP // 2)


def _turned(rope: Rope, size: int) -> np.ndarray:
    return np.where(_halves(size) < 0, -1, rope.order(size)[_halves(size)])


def _heads(orders: list[np.ndarray], head_dim: int) -> np.ndarray:
    return np.concatenate([shifted(order, head * head_dim) for head, order in enumerate(orders)])


class _Mixer:
    def __init__(self, part: Mixer, loader: Loader) -> None:
        self._loader = loader
        self._layer = loader.layer(part)
        self._num_heads = loader.shard.count(part.num_heads)
        model = loader.model
        index = next(index for index, branch in enumerate(model.branches) if branch.body == part)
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


class PackedAttention(_Mixer):
    def __init__(self, part: Attention, loader: Loader) -> None:
        super().__init__(part, loader)
        self._part = part
        weights = loader.weights
        shard = loader.shard
        halves = _halves(part.head_dim)
        self._size = len(halves)
        self._num_kv_heads = shard.count(part.num_kv_heads)
        num_turned = self._num_heads + self._num_kv_heads
        num_others = self._num_kv_heads + self._num_heads * part.gated
        features = _heads([_turned(part.rope, part.head_dim)] * num_turned + [halves] * num_others, part.head_dim)
        self._width = len(features)
        queries, gates = queries_and_gates(part, weights, shard)
        kv_rows = shard.of(part.num_kv_heads, part.head_dim)
        keys, values = (weights.matrix(each, kv_rows) for each in (part.key, part.value))
        qkv = Matrix.join([queries, keys, values, *([gates] if gates else [])])
        self._qkv = loader.pack(qkv, features, loader.residual_columns(part.query.depth))
        self._out = loader.pack_sliced(part.out, _heads([halves] * part.num_heads, part.head_dim))
        self._sinks = weights.vector(part.sinks)[shard.of(part.num_heads)] if part.sinks else None
        kv_scales = weights.kv_scales(part.kv_scales)
        self._kv_scales = None if kv_scales is None else kv_scales[shard.of(part.num_kv_heads)]
        self._gains = self._gains_of_heads(features[: num_turned * self._size])

    def _gains_of_heads(self, features: np.ndarray) -> np.ndarray:
        """Return the norms' gains for the rank's query and key heads, as [heads, padded size]. There may be none."""
        part = self._part
        if not (part.query_norm and part.key_norm):
            return np.zeros((0, self._size), np.float32)
        gains = [
            np.resize(self._loader.weights.gains(norm), (count, part.head_dim))[self._loader.shard.of(count)]
            for norm, count in ((part.query_norm, part.num_heads), (part.key_norm, part.num_kv_heads))
        ]
        return take(np.concatenate(gains).ravel(), features).reshape(-1, self._size)

    def _write_norms(self, program: Program, qkv: np.ndarray) -> attention.HeadNorms:
        """Write the phases of norms that span all heads. Return those of single heads, which the rotation applies."""
        part = self._part
        eps = float(part.query_norm.eps) if part.query_norm else 0.0
        if not part.query_norm or part.query_norm.gains.size == part.head_dim:
            return attention.HeadNorms(self._gains, part.head_dim, eps)
        shard = self._loader.shard
        queries, keys = (np.arange(count)[shard.of(count)] for count in (part.num_heads, part.num_kv_heads))
        norming = norms.WideNorming(
            qkv=qkv,
            places=np.append(queries, part.num_heads + keys),
            squares=program.exchange.buffer("squares", (program.num_rows, part.num_heads + part.num_kv_heads)),
            num_queries=part.num_heads,
            head_dim=part.head_dim,
            gains=self._gains,
            eps=eps,
        )
        program.for_rows(norms.square_heads, norming)
        program.meet()
        program.for_rows(norms.normalize_heads, norming)
        return attention.HeadNorms(self._gains[:0], part.head_dim, eps)

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        part = self._part
        qkv = program.floats("qkv", self._width)
        program.multiply(inputs, self._qkv, qkv, How(matmul.STORE))
        head_norms = self._write_norms(program, qkv)
        angles = self._loader.angles(part.rope)
        rotation = attention.Rotation(
            qkv=qkv,
            norms=head_norms,
            angles=angles,
            num_heads=self._num_heads,
            scale=float(part.scale),
            kv_scales=np.zeros((0, 2), np.float32) if self._kv_scales is None else self._kv_scales,
            layer=self._layer,
        )
        program.for_rows(attention.rotate_and_cache, rotation)
        self._after_cache_write(program)
        attending = self._attending(program, part, qkv, (self._size, self._size))
        attending = attending._replace(
            window=part.window,
            sinks=attending.sinks if self._sinks is None else self._sinks,
            first_gate=self._width - self._num_heads * self._size if part.gated else 0,
        )
        if self._kv_scales is not None:
            attending.value_scales[:] = self._kv_scales[:, attention.VALUES].repeat(attending.sharing)
        program.add(attention.attend, attending, program.spans, width=self._num_kv_heads)
        program.multiply_sliced(attending.target, self._out, target, How(matmul.ADD, scale))


class PackedLatentAttention(_Mixer):
    def __init__(self, part: LatentAttention, loader: Loader) -> None:
        super().__init__(part, loader)
        self._part = part
        self._down = loader.pack(part.query_down) if part.query_down else None
        self._query_norm = PackedNorm(part.query_norm, loader)
        self._no_norm = PackedNorm(None, loader)
        turned = _turned(part.rope, part.rotated_dim)
        query_dim = part.plain_dim + part.rotated_dim
        plain = _heads([whole(part.plain_dim)] * self._num_heads, query_dim)
        rotated = _heads([shifted(turned, part.plain_dim)] * self._num_heads, query_dim)
        self._first_rotated = len(plain)
        query = loader.weights.matrix(part.query, loader.shard.of(part.num_heads, query_dim))
        self._query = loader.pack(query, np.append(plain, rotated))
        self._latent = loader.pack(part.latent, np.append(whole(part.latent_dim), shifted(turned, part.latent_dim)))
        kv_scales = loader.weights.kv_scales(part.kv_scales)
        self._kv_scale = 1.0 if kv_scales is None else float(kv_scales[0, attention.KEYS])
        self._gains = take(loader.weights.gains(part.latent_norm), whole(part.latent_dim)) / self._kv_scale
        self._width = len(self._gains) + len(turned)
        by_head = head_matrices(part, loader.weights, loader.shard)
        self._into_latent, self._out_of_latent = map(self._pack_heads, by_head)
        self._out = loader.pack_sliced(part.out, places(part.num_heads, part.out.depth // part.num_heads, GROUP))

    def _pack_heads(self, matrices: np.ndarray) -> PackedMatrix:
        num_heads, num_features, depth = matrices.shape
        return self._loader.pack(Matrix(matrices.reshape(-1, depth)), places(num_heads, num_features, GROUP))

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        part = self._part

        def product(name: str, strips: np.ndarray, matrix: PackedMatrix, num_heads: int = 1) -> np.ndarray:
            rows = program.floats(name, matrix.packed.num_groups * GROUP)
            program.multiply(strips, matrix, rows, How(matmul.STORE, num_heads=num_heads))
            return rows

        def as_inputs(name: str, rows: np.ndarray, depth: int, norm: PackedNorm = self._no_norm) -> np.ndarray:
            strips = program.strips(name, depth)
            program.for_rows(norms.normalize, norm.arguments(rows, strips))
            return strips

        latents = product("latents", inputs, self._latent)
        if self._down:
            inputs = as_inputs("narrowed", product("down", inputs, self._down), part.query.depth, self._query_norm)
        queries = product("qkv", inputs, self._query)
        plain = as_inputs("plain", queries, self._first_rotated)
        absorbed = product("absorbed", plain, self._into_latent, self._num_heads)
        joining = latent.Joining(
            latents=latents,
            gains=self._gains,
            latent_dim=part.latent_dim,
            eps=float(part.latent_norm.eps),
            angles=self._loader.angles(part.rope),
            absorbed=absorbed.reshape(len(absorbed), self._num_heads, -1),
            rotated=queries,
            first_rotated=self._first_rotated,
            scale=float(part.scale) * self._kv_scale,
            key_scale=self._kv_scale,
            queries=program.floats("joined", self._num_heads * self._width),
            layer=self._layer,
        )
        program.for_rows(latent.join_and_cache, joining)
        self._after_cache_write(program)
        attending = self._attending(program, part, joining.queries, (self._width, len(self._gains)))
        attending.value_scales[:] = self._kv_scale
        keys = program.buffer(
            "latent keys", (program.num_threads, latent.PANEL_PAGES, 1, 1, 1, attention.PAGE * self._width)
        )
        reading = latent.Reading(attending, keys, np.arange(attention.PAGES_AHEAD + 1) % latent.PANEL_PAGES)
        program.add(latent.attend, reading, program.spans, width=self._num_heads // attending.sharing)
        values = product("values", attending.target, self._out_of_latent, self._num_heads)
        strips = as_inputs("values", values, values.shape[1])
        program.multiply_sliced(strips, self._out, target, How(matmul.ADD, scale))


class PackedDeltaNet(_Mixer):
    def __init__(self, part: DeltaNet, loader: Loader) -> None:
        super().__init__(part, loader)
        self._part = part
        weights = DeltaWeights.of(part, loader.weights, loader.shard)
        self._width = len(weights.features)
        self._projection = loader.pack(weights.projection, weights.features)
        self._controls = loader.pack(weights.controls)
        self._vectors = weights.taps, weights.decays, weights.gains
        self._out = loader.pack_sliced(part.out, places(part.beta.features, part.value_dim, STRIP))

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        part = self._part
        taps, decays, gains = self._vectors
        recurring = delta.Recurring(
            projected=program.floats("projected", self._width),
            controls=program.floats("controls", 2 * len(decays)),
            taps=taps,
            decays=decays,
            gains=gains,
            eps=float(part.norm.eps),
            value_dim=part.value_dim,
            padded_keys=part.padded_sizes[0],
            query_scale=part.key_dim**-0.5,
            layer=self._layer,
            span=self._loader.caches[self._layer.table].span,
            no_state=program.buffer("no state", part.kept.shape),
            drafted=program.buffer("drafted", (program.num_threads, *part.kept.shape)),
            mixed=program.buffer("mixed", (program.num_threads, taps.shape[2])),
            target=program.strips("attended", len(decays) * len(gains)),
        )
        program.multiply(inputs, self._controls, recurring.controls, How(matmul.STORE))
        program.multiply(inputs, self._projection, recurring.projected, How(matmul.STORE))
        program.add(delta.recur, recurring, step.CHUNKS, width=self._num_heads)
        self._after_cache_write(program)
        program.multiply_sliced(recurring.target, self._out, target, How(matmul.ADD, scale))
