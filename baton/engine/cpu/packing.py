"""Lay a model's weights out for the CPU kernels, and write its table of phases.

Every dimension is padded with zeros to whole strips or groups, so no kernel has a remainder loop.
"""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.kernels import formats, step
from baton.engine.cpu.kernels.matmul import Matrices
from baton.engine.cpu.kernels.squeeze import squeeze, squeezed_bytes
from baton.engine.cpu.kernels.tiles import STRIP
from baton.errors import StartupError
from baton.models.description import Architecture
from baton.models.weights import EMBEDDING, FINAL_NORM, HEAD, Weights, layer_name

_PACK_ROWS = 4 * formats.GROUP  # packed at a time, to keep the temporary copies small


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(array: np.ndarray, *shape: int) -> np.ndarray:
    if array.shape == shape:
        return array
    result = np.zeros(shape, array.dtype)
    result[tuple(slice(size) for size in array.shape)] = array
    return result


def allocate(shape: tuple[int, ...], dtype: Any, file: int = -1) -> np.ndarray:
    """Zeros that start on a page boundary and take no memory until they are touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = mmap.mmap(file, size, flags=mmap.MAP_PRIVATE if file < 0 else mmap.MAP_SHARED)
    with suppress(AttributeError, OSError):  # only some Linux systems have huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


@dataclass(frozen=True)
class PaddedSizes:
    """A model's dimensions after padding."""

    hidden: int
    inner: int
    head: int
    attention: int
    qkv: int
    vocab: int

    @classmethod
    def of(cls, model: Architecture) -> "PaddedSizes":
        head = round_up(model.head_dim, STRIP)
        return cls(
            hidden=round_up(model.hidden_size, formats.GROUP),
            inner=round_up(model.intermediate_size, STRIP),
            head=head,
            attention=model.num_heads * head,
            qkv=round_up((model.num_heads + 2 * model.num_kv_heads) * head, formats.GROUP),
            vocab=round_up(model.vocab_size, formats.GROUP),
        )


def choose_format(stored: np.dtype, config: EngineConfig) -> formats.Format:
    if config.quantization == "int8":
        return formats.Int8Dot() if formats.Int8Dot.available else formats.Int8()
    if config.compute_dtype == "bfloat16":
        if not formats.BFloat16Dot.available:
            raise StartupError("--compute-dtype bfloat16 needs a processor with AVX512-BF16")
        return formats.BFloat16Dot()
    return {"bfloat16": formats.BFloat16, "float16": formats.Float16, "float32": formats.Format}[stored.name]()


class PackedModel:
    def __init__(self, model: Architecture, weights: Weights, config: EngineConfig) -> None:
        self._model = model
        self._source = weights
        self.sizes = PaddedSizes.of(model)
        self._dtype = weights.matrix_dtype()
        self.embedding = self._read(EMBEDDING)
        self.format = choose_format(self._dtype, config)
        self._squeezed = config.squeeze_weights and self.format.squeezable
        self.phases = self._plan()
        self.matrices = self._pack()
        parts = ("input_layernorm", "post_attention_layernorm")
        names = [layer_name(layer, part) for layer in range(model.num_layers) for part in parts] + [FINAL_NORM]
        self.norms = np.stack([padded(weights.read(name).astype(np.float32), self.sizes.hidden) for name in names])
        self.biases = self._per_head([f"{part}_proj" for part in "qkv" if model.qkv_bias], "bias")
        self.head_norms = self._per_head([f"{part}_norm" for part in "qk" if model.qk_norm], "weight")

    def _per_head(self, parts: list[str], kind: str) -> np.ndarray:
        """[layers, the parts' heads side by side]; no rows without parts."""
        layers = range(self._model.num_layers)
        vectors = [self._source.read(layer_name(i, f"self_attn.{part}", kind)) for i in layers for part in parts]
        if not vectors:
            return np.zeros((0, 0), np.float32)
        return self._pad_heads(np.concatenate(vectors, dtype=np.float32)[:, None]).reshape(len(layers), -1)

    def _plan(self) -> np.ndarray:
        sizes = self.sizes
        num_layers = self._model.num_layers
        shapes = {
            step.QKV: (sizes.qkv, sizes.hidden),
            step.ADD_ATTENTION: (sizes.hidden, sizes.attention),
            step.GATE: (2 * sizes.inner, sizes.hidden),
            step.ADD_MLP: (sizes.hidden, sizes.inner),
            step.LOGITS: (sizes.vocab, sizes.hidden),
        }
        order = []
        for i in range(num_layers):
            order += [(step.NORM, 2 * i), (step.QKV, i), (step.ROTATE, i), (step.ATTEND, i), (step.ADD_ATTENTION, i)]
            order += [(step.NORM, 2 * i + 1), (step.GATE, i), (step.ADD_MLP, i)]
        order += [(step.NORM, 2 * num_layers), (step.LOGITS, 0)]

        phases = np.zeros(len(order), step.PHASE)
        phases["kind"], phases["index"] = zip(*order, strict=True)
        phases["outputs_only"][order.index((step.ATTEND, num_layers - 1)) :] = True
        phases["window"][phases["kind"] == step.ATTEND] = [self._model.window(i) for i in range(num_layers)]
        for kind, (features, depth) in shapes.items():
            these = phases["kind"] == kind
            phases["num_groups"][these] = features // formats.GROUP
            phases["num_strips"][these] = depth // STRIP
            num_bytes = self.format.group_bytes(depth // STRIP)
            phases["group_bytes"][these] = squeezed_bytes(num_bytes) if self._squeezed else num_bytes
        phases["offset"][1:] = np.cumsum(phases["num_groups"] * phases["group_bytes"])[:-1]
        matmuls = np.flatnonzero(phases["kind"] >= step.QKV)
        phases["next_matmul"] = matmuls[np.searchsorted(matmuls, np.arange(len(order)), "right") % len(matmuls)]
        return phases

    def _pack(self) -> Matrices:
        matmuls = self.phases[self.phases["kind"] >= step.QKV]
        memory = allocate((int((matmuls["num_groups"] * matmuls["group_bytes"]).sum()),), np.uint8)
        patches = [np.zeros(0, np.int64)]
        num_patches = 0
        for offset, matrix in zip(matmuls["offset"], self._matrices(), strict=True):
            for row in range(0, len(matrix), _PACK_ROWS):
                groups = self.format.pack(matrix[row : row + _PACK_ROWS])
                if self._squeezed:
                    groups, more = squeeze(groups, num_patches)
                    patches.append(more)
                    num_patches += len(more)
                memory[offset : offset + groups.size] = groups.ravel()
                offset += groups.size
        return Matrices(memory.view(self.format.marker), np.concatenate(patches))

    def _matrices(self) -> Iterator[np.ndarray]:
        sizes = self.sizes
        for layer in range(self._model.num_layers):
            q, k, v, o = (self._read(layer_name(layer, f"self_attn.{part}_proj")) for part in "qkvo")
            yield padded(self._pad_heads(np.concatenate([q, k, v])), sizes.qkv, sizes.hidden)
            yield padded(self._pad_heads(o.T).T, sizes.hidden, sizes.attention)
            gate, up, down = (self._read(layer_name(layer, f"mlp.{part}_proj")) for part in ("gate", "up", "down"))
            strips = [padded(each, sizes.inner, sizes.hidden).reshape(-1, STRIP, sizes.hidden) for each in (gate, up)]
            yield np.stack(strips, axis=1).reshape(-1, sizes.hidden)
            yield padded(down, sizes.hidden, sizes.inner)
        yield padded(self.embedding if self._model.tied_embeddings else self._read(HEAD), sizes.vocab, sizes.hidden)

    def _read(self, name: str) -> np.ndarray:
        return self._source.read(name).astype(self._dtype, copy=False)

    def _pad_heads(self, matrix: np.ndarray) -> np.ndarray:
        """Pad each half of each head's rows, since rotation pairs one half with the other."""
        halves = matrix.reshape(-1, self._model.head_dim // 2, matrix.shape[1])
        return padded(halves, len(halves), self.sizes.head // 2, matrix.shape[1]).reshape(-1, matrix.shape[1])
