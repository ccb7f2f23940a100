"""The parts of a tower as the CPU computes them. Each packs its weights once, and writes its phases into a program."""

import math
from collections.abc import Sequence

import numpy as np

from baton.engine.cpu.kernels import norms
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import WIDTH
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.kernels.tower import attention, heads, rows
from baton.engine.cpu.loader import whole
from baton.engine.cpu.memory import padded, round_up
from baton.engine.cpu.packing import PackedMatrix, PackedParts, Packer
from baton.engine.cpu.tower.program import TileProgram
from baton.models.architecture import (
    TANH_GELU,
    BareNorm,
    LayerNorm,
    Linear,
    Norm,
    PlainMatrix,
    Projector,
    Tower,
    TowerAttention,
    TowerBranch,
    TowerMlp,
    TowerNorm,
)
from baton.models.formats.matrix import Matrix
from baton.models.images.patches import matrix_of, rope_order
from baton.models.tensors.arranging import places, shifted
from baton.models.tensors.weights import Weights


class TowerLoader:
    """What the parts of a tower share as they load."""

    def __init__(self, weights: Weights, packer: Packer) -> None:
        self.weights = weights
        self.packer = packer

    def pack(
        self,
        parts: Sequence[Linear | PlainMatrix],
        features: np.ndarray | None = None,
        columns: np.ndarray | None = None,
    ) -> PackedMatrix | PackedParts:
        """Pack matrices that share a matmul. They are read only if the packer has no records of them."""
        joined = (Matrix.join([matrix_of(part, self.weights) for part in each]) for each in [parts])
        features = np.arange(sum(part.features for part in parts)) if features is None else features
        return self.packer.pack_joined(joined, features, whole(parts[0].depth) if columns is None else columns)

    def norm(self, part: TowerNorm | None, size: int) -> rows.RowNorm:
        gains = np.ones(size, np.float32)
        bias = np.zeros(size, np.float32)
        kind = rows.RMS_NORM if part else rows.NO_NORM
        if isinstance(part, LayerNorm):
            gains = self.weights.vector(part.gains)
            bias = self.weights.vector(part.bias)
            kind = rows.LAYER_NORM
        elif isinstance(part, Norm):
            gains = self.weights.gains(part)
        return rows.RowNorm(kind, size, float(part.eps) if part else 0.0, _in_groups(gains), _in_groups(bias))


def _in_groups(values: np.ndarray) -> np.ndarray:
    return padded(values, round_up(len(values), GROUP))


def _write_norm(program: TileProgram, norm: rows.RowNorm, source: np.ndarray) -> np.ndarray:
    """Return the normed rows, as a matmul's inputs."""
    inputs = program.strips("inputs", norm.size)
    program.for_rows(rows.normalize, rows.Norming(source, norm, inputs))
    return inputs


class PackedMlp:
    def __init__(self, part: TowerMlp, loader: TowerLoader) -> None:
        inner = part.up.features
        if part.gate:  # each strip of gates is followed by its ups
            strips = whole(inner).reshape(-1, STRIP)
            self._up = loader.pack([part.gate, part.up], np.stack([strips, shifted(strips, inner)], axis=1).ravel())
            self._inner = strips.size
        else:
            self._up = loader.pack([part.up])
            self._inner = self._up.num_features
        kind = matmul.GATE if part.gate else matmul.GELU
        self._activating = How(kind, **vars(TANH_GELU), uses_erf=int(part.gelu == "erf"))
        self.out = loader.pack([part.down])

    def write_inside(self, program: TileProgram, inputs: np.ndarray) -> np.ndarray:
        """Write the phases of one window up to the last matmul, and return that matmul's inputs."""
        activations = program.strips("activations", self._inner)
        program.multiply(inputs, self._up, activations, self._activating)
        return activations


class PackedAttention:
    def __init__(self, part: TowerAttention, loader: TowerLoader) -> None:
        self._part = part
        size = part.head_dim
        self._width = round_up(size, WIDTH)
        # A score does not depend on the order of a head's dimensions, so those that turn together become neighbours.
        turned = rope_order(part.rope, size).reshape(2, -1).T.ravel() if part.rope else np.arange(size)
        orders = np.stack([turned, turned, np.arange(size)])
        firsts = size * np.arange(3 * part.num_heads).reshape(3, -1, 1)
        self._qkv = loader.pack([part.query, part.key, part.value], (firsts + orders[:, None]).ravel())
        columns = places(part.num_heads, size, WIDTH)
        self.out = loader.pack([part.out], columns=np.pad(columns, (0, -len(columns) % STRIP), constant_values=-1))

        head_norms: list[Norm | BareNorm | None] = [part.query_norm, part.key_norm, part.value_norm]
        self._eps = np.array([norm.eps if norm else heads.NO_NORM for norm in head_norms])
        gains = np.stack([loader.norm(norm, size).gains[order] for norm, order in zip(head_norms, orders, strict=True)])
        gains[heads.QUERIES] *= part.scale * math.log2(math.e)
        self._gains = padded(gains, 3, self._width)

    def write_heads(self, program: TileProgram, inputs: np.ndarray, window: slice) -> None:
        """Write the phases that give one window's queries, keys and values."""
        part = self._part
        qkv = program.floats("qkv", self._qkv.num_features + WIDTH)
        program.multiply(inputs, self._qkv, qkv, How(matmul.STORE))
        arranging = heads.Arranging(
            qkv=qkv,
            head_dim=part.head_dim,
            eps=self._eps,
            gains=self._gains,
            angles=program.angles(part.rope, part.head_dim),
            first_patch=window.start,
            target=self._heads(program),
        )
        program.for_rows(heads.arrange, arranging)

    def write_attending(self, program: TileProgram, window: slice) -> np.ndarray:
        """Write the phase in which one window attends to the whole tile, and return the inputs of `out`."""
        part = self._part
        attending = attention.Attending(
            heads=self._heads(program),
            head_dim=part.head_dim,
            num_patches=program.num_patches,
            first_patch=window.start,
            scratch=self._scratch(program),
            target=program.strips("attended", part.num_heads * self._width),
        )
        program.add(attention.attend, attending, program.rows, attention.QUERY_BLOCK, width=part.num_heads)
        return attending.target

    def _heads(self, program: TileProgram) -> np.ndarray:
        shape = 3, self._part.num_heads, program.num_patches + attention.SPARE_PATCHES, self._width
        return program.buffer("heads", shape, program.input_dtype)

    def _scratch(self, program: TileProgram) -> attention.Scratch:
        def by_query(name: str, num_rows: int, dtype: str = "float32") -> np.ndarray:
            return program.buffer(name, (program.num_threads, num_rows, attention.QUERY_BLOCK), dtype)

        num_words = self._width * np.dtype(program.input_dtype).itemsize // 4
        return attention.Scratch(
            queries=by_query("queries", round_up(num_words, WIDTH)),
            scores=by_query("scores", attention.KEY_BLOCK),
            weights=by_query("weights", attention.KEY_BLOCK, program.input_dtype),
            running=by_query("running", attention.NUM_RUNNING),
            outputs=by_query("outputs", self._width),
            square=program.buffer("square", (program.num_threads, WIDTH, WIDTH)),
        )


class PackedBranch:
    def __init__(self, part: TowerBranch, tower: Tower, loader: TowerLoader) -> None:
        self._before = loader.norm(part.before, tower.hidden_size)
        self._after = loader.norm(part.after, tower.hidden_size) if part.after else None
        body = part.body
        self._body = PackedMlp(body, loader) if isinstance(body, TowerMlp) else PackedAttention(body, loader)

    def write(self, program: TileProgram, hidden: np.ndarray) -> None:
        body = self._body
        if isinstance(body, PackedMlp):
            for window in program.windows():
                inputs = _write_norm(program, self._before, hidden[window])
                self._write_adding(program, body.write_inside(program, inputs), hidden[window])
            return
        for window in program.windows():
            body.write_heads(program, _write_norm(program, self._before, hidden[window]), window)
        for window in program.windows():
            self._write_adding(program, body.write_attending(program, window), hidden[window])

    def _write_adding(self, program: TileProgram, inputs: np.ndarray, hidden: np.ndarray) -> None:
        """Write the body's last matmul, whose product is added to the residual stream."""
        if after := self._after:
            output = program.product("branch", inputs, self._body.out)
            program.for_rows(norms.add_normalized, norms.Norming(output, after.gains, after.size, after.eps, hidden))
        else:
            program.multiply(inputs, self._body.out, hidden, How(matmul.ADD))


class PackedProjector:
    def __init__(self, part: Projector, tower: Tower, loader: TowerLoader) -> None:
        self._group_size = tower.group_side**2
        self._stride = 0 if part.averages else tower.hidden_size
        self._scale = part.scale / self._group_size if part.averages else float(part.scale)
        size = tower.hidden_size * (1 if part.averages else self._group_size)
        self._patch_norm = loader.norm(part.patch_norm, tower.hidden_size)
        self._group_norm = loader.norm(part.group_norm, size)
        if standardizing := part.standardizing:
            self._bias = _in_groups(loader.weights.vector(standardizing.bias))
            self._gains = _in_groups(loader.weights.vector(standardizing.gains))
        else:
            self._bias = _in_groups(np.zeros(size, np.float32))
            self._gains = _in_groups(np.ones(size, np.float32))
        self._mlp = None
        if isinstance(part.body, TowerMlp):
            self._mlp = PackedMlp(part.body, loader)
            self._out = self._mlp.out
        else:
            self._out = loader.pack([part.body])

    def write(self, program: TileProgram, hidden: np.ndarray, target: np.ndarray) -> None:
        """Write the phases that store each token's embedding in its row of `target`."""
        for tokens in program.windows(self._group_size):
            pooling = rows.Pooling(
                patches=hidden[tokens.start * self._group_size :],
                norm=self._patch_norm,
                group_size=self._group_size,
                stride=self._stride,
                scale=self._scale,
                bias=self._bias,
                gains=self._gains,
                target=program.floats("groups", self._group_norm.size + WIDTH),
            )
            program.for_rows(rows.pool, pooling)
            inputs = _write_norm(program, self._group_norm, pooling.target)
            if self._mlp:
                inputs = self._mlp.write_inside(program, inputs)
            program.multiply(inputs, self._out, target[tokens], How(matmul.STORE))
