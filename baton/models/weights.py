"""A model's tensors by name, from safetensors files or from a seed."""

import math

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from baton.errors import StartupError
from baton.models.description import Architecture, ModelDescription, Progress
from baton.models.dtypes import bfloat16, numpy_dtype

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
_COMPARED_ROWS = 4096
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_MAX_RANDOM_VALUES = 2**22 - 3  # a larger tensor repeats them; a prime, so that its rows still differ


def layer_name(layer: int, part: str, kind: str = "weight") -> str:
    return f"model.layers.{layer}.{part}.{kind}"


def shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    hidden = model.hidden_size
    inner = model.intermediate_size
    queries, keys = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    parts = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    if model.qk_norm:
        parts |= {"self_attn.q_norm": (model.head_dim,), "self_attn.k_norm": (model.head_dim,)}
    layers = {layer_name(layer, part): shape for layer in range(model.num_layers) for part, shape in parts.items()}
    if model.qkv_bias:
        biased = [f"self_attn.{part}_proj" for part in "qkv"]
        layers |= {layer_name(i, part, "bias"): parts[part][:1] for i in range(model.num_layers) for part in biased}
    head = {} if model.tied_embeddings else {HEAD: (model.vocab_size, hidden)}
    return {EMBEDDING: (model.vocab_size, hidden), **layers, FINAL_NORM: (hidden,), **head}


def _files_by_tensor(files: tuple[str, ...]) -> dict[str, str]:
    bfloat16()  # safetensors asks NumPy for it by name
    found: dict[str, str] = {}
    for file in files:
        try:
            with safe_open(file, "numpy") as tensors:
                found |= dict.fromkeys(tensors.keys(), file)
        except SafetensorError as error:
            raise StartupError(f"cannot read {file}: {error}") from error
    return found


def has_a_head_of_its_own(files: tuple[str, ...]) -> bool:
    """Whether the checkpoint stores an output layer that differs from its embedding."""
    found = _files_by_tensor(files)
    if HEAD not in found or EMBEDDING not in found:
        return False
    with safe_open(found[HEAD], "numpy") as heads, safe_open(found[EMBEDDING], "numpy") as embeddings:
        head = heads.get_slice(HEAD)
        embedding = embeddings.get_slice(EMBEDDING)
        if (shape := head.get_shape()) != embedding.get_shape():
            return True
        parts = (slice(at, min(at + _COMPARED_ROWS, shape[0])) for at in range(0, shape[0], _COMPARED_ROWS))
        return any((head[rows].astype(np.float32) != embedding[rows].astype(np.float32)).any() for rows in parts)


class Weights:
    """Reads one tensor at a time, so that loading never holds two copies of the model."""

    def __init__(self, model: ModelDescription, progress: Progress) -> None:
        self._name = model.name
        self._shapes = shapes(model.architecture)
        self._progress = progress
        self._random = not model.weight_files
        self._files = _files_by_tensor(model.weight_files)
        # A tied checkpoint may store the one matrix under either name.
        only_head = model.architecture.tied_embeddings and EMBEDDING not in self._files and HEAD in self._files
        self._stored_as = {EMBEDDING: HEAD} if only_head else {}
        self._digests: dict[str, bytes] = {}

    def read(self, name: str) -> np.ndarray:
        tensor = self._make(name) if self._random else self._load(name)
        self._digests[name] = xxhash.xxh3_128_digest(tensor.view(np.uint8).data)
        self._progress("loading weights", len(self._digests), len(self._shapes))
        return tensor

    def is_float16(self) -> bool:
        return not self._random and self._check(EMBEDDING) == "float16"

    def matrix_dtype(self) -> np.dtype:
        """The narrowest type that holds every matrix without loss."""
        matrices = (name for name, shape in self._shapes.items() if len(shape) > 1)
        dtypes = {"bfloat16"} if self._random else set(map(self._check, matrices))
        return numpy_dtype(dtypes.pop() if len(dtypes) == 1 else "float32")

    def fingerprint(self) -> str:
        """A hash of every tensor that was read."""
        return xxhash.xxh3_64_hexdigest(b"".join(self._digests[name] for name in sorted(self._digests)))

    def _check(self, name: str) -> str:
        """Returns its dtype, from the file's header alone."""
        if (stored := self._stored_as.get(name, name)) not in self._files:
            raise StartupError(f"model {self._name!r} has no tensor {name}")
        with safe_open(self._files[stored], "numpy") as tensors:
            view = tensors.get_slice(stored)
            dtype = view.get_dtype()
            shape = tuple(view.get_shape())
        if dtype not in _DTYPES:
            raise StartupError(f"tensor {name} is {dtype}; only BF16, F16 and F32 are supported")
        if shape != self._shapes[name]:
            raise StartupError(f"tensor {name} has shape {shape}, but config.json implies {self._shapes[name]}")
        return _DTYPES[dtype]

    def _load(self, name: str) -> np.ndarray:
        self._check(name)
        stored = self._stored_as.get(name, name)
        with safe_open(self._files[stored], "numpy") as tensors:
            tensor: np.ndarray = tensors.get_tensor(stored)
            return tensor

    def _make(self, name: str) -> np.ndarray:
        shape = self._shapes[name]
        count = min(math.prod(shape), _MAX_RANDOM_VALUES)
        values = np.random.default_rng(list(name.encode())).standard_normal(count, np.float32)
        scaled: np.ndarray = 1 + values / 10 if len(shape) == 1 else values * (2 * shape[1] ** -0.5)
        return np.resize(scaled.astype(bfloat16()), shape)
