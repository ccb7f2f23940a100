"""The tensors that a model is made of, and the other names and layouts under which they may come."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from baton.models.architecture import (
    EXPERT,
    Architecture,
    Experts,
    ExpertTable,
    KvScale,
    Linear,
    Stack,
    Vector,
    parts_of,
)
from baton.models.formats.dtypes import FLOAT8, FLOATS
from baton.models.formats.encodings import TensorSpec
from baton.models.formats.kv_scales import is_kv_calibration

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
# The tables of the rotation, which the config implies.
_ROTARY_BUFFER = re.compile(r"rotary_emb\w*\.\w*(inv_freq|cos_cached|sin_cached)$")
# These are for engines that round the inputs of matmuls, queries or attention's weights. Baton rounds none of them.
_ACTIVATION_ENDS = (
    *(".input_scale", ".input_scale_ub", ".input_global_scale", ".input_zero_point"),
    *(".activation_scale", ".act_scale"),
    *(".q_scale", ".q_zero_point", ".q_proj.output_scale", ".prob_scale", ".prob_output_scale"),
)
_MOST_UNUSED_VALUES = 2**25  # a tower's tensor may outgrow a small model's own. Gemma 4's largest has 24 million
_VALUE_HEADS = ("v_head.", "value_head.")  # a trainer's critic, which reads the last hidden states
# What torch.compile, FSDP, activation checkpointing and PEFT put into a name, and what DDP and PEFT put before it.
_WRAPPERS = re.compile(
    r"^((_orig_mod\.)?module\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)


class TensorPart(NamedTuple):
    """One of the model's tensors, inside one that a checkpoint has."""

    name: str
    place: tuple[int | slice, ...] = ()
    transposed: bool = False

    def of(self, stored: np.ndarray) -> np.ndarray:
        part: np.ndarray = (stored.swapaxes(1, 2) if self.transposed else stored)[self.place or ...]
        return part


class Stored(NamedTuple):
    spec: TensorSpec
    pieces: list[TensorPart]

    def fault(self, shape: tuple[int, ...], dtype: str) -> str | None:
        if len(self.pieces) > 1 and dtype == FLOAT8:
            return "has FP8 experts in one stack, which is not supported: each needs tensors of its own"
        if dtype not in self.spec.dtypes:
            return f"is {dtype!r:.40}, not {' or '.join(self.spec.dtypes)}"
        if not self.spec.fits(shape):
            return f"has shape {shape!r:.100}, but the model's has {self.spec.shape}"
        return None


class Inventory:
    def __init__(self, model: Architecture) -> None:
        self._model = model
        self.tensors = {
            vector.name: TensorSpec.near_one(vector.size, *vector.inner_shape) for vector in parts_of(model, Vector)
        }
        for scale in parts_of(model, KvScale):
            self.tensors[scale.name] = self.tensors[scale.name]._replace(is_kv_scale=True)
        for table in parts_of(model, ExpertTable):
            shape = self.tensors[table.name].shape
            self.tensors[table.name] = TensorSpec(shape, ("int64", "int32"), num_ids=table.num_experts)
        for linear in linears_of(model):
            self.tensors |= tensors_of(linear)
        self._stacks = {
            stack.name_of(end): (stack, end, experts.count)
            for experts in parts_of(model, Experts)
            for stack in experts.stacks
            for end in (*experts.template.up.encoding.stackable, "bias")
            if f"{stack.modules[0].replace(EXPERT, '0')}.{end}" in self.tensors
        }

    @classmethod
    @lru_cache(4)
    def of(cls, model: Architecture) -> "Inventory":
        return cls(model)

    @property
    def required(self) -> set[str]:
        return {name for name, spec in self.tensors.items() if not spec.optional}

    @property
    def required_by_tower(self) -> set[str]:
        return self.required & names_in(self._model.tower)

    @cached_property
    def most_values(self) -> int:
        """Return a bound on the size of any tensor that the checkpoint may have, whether or not it is loaded."""
        largest = max(math.prod(spec.shape) for spec in self.tensors.values())
        return max(largest, _MOST_UNUSED_VALUES) if self._model.unused else largest

    def find(self, given: str, shape: tuple[int, ...] | None = None) -> Stored | None:
        """What a checkpoint's tensor of this name is to the model. Its shape tells the layout of some stacks."""
        name = own_name(self._model, given)
        if name == HEAD and self._model.tied_embeddings:
            name = EMBEDDING
        if name not in self.tensors:
            name = with_usual_scale_name(name)
        if name in self.tensors:
            return Stored(self.tensors[name], [TensorPart(name)])
        if name not in self._stacks:
            return None
        stack, end, num_experts = self._stacks[name]
        stored = self._stacked(stack, end, num_experts)
        if stack.may_be_transposed and shape not in (None, stored.spec.shape):
            return self._stacked(replace(stack, transposed=True), end, num_experts)
        return stored

    def is_unused(self, given: str) -> bool:
        """Tell whether a tensor belongs to a part that is not loaded, such as a tower for audio."""
        return own_name(self._model, given).startswith((*self._model.unused, *_VALUE_HEADS))

    def is_of_tower(self, given: str) -> bool:
        """Tell whether a tensor lies in the modules of a vision tower that is loaded."""
        tower = self._model.tower
        return tower is not None and own_name(self._model, given).startswith(tower.name_starts)

    def is_harmless(self, given: str, dtype: str = "", is_zero: Callable[[], bool] = lambda: True) -> bool:
        """Tell whether the answers stay right without a tensor that the model does not have."""
        if self.is_unused(given) or given.endswith(_ACTIVATION_ENDS) or _ROTARY_BUFFER.search(given):
            return True
        if self._model.ignores_kv_scales and is_kv_calibration(given):
            return True
        # GPTQ's writers add biases of zero, and compressed-tensors adds zero points to symmetric formats.
        is_offset = given.endswith("_zero_point") or (given.endswith(".bias") and dtype in FLOATS)
        return is_offset and is_zero()

    def _stacked(self, stack: Stack, end: str, num_experts: int) -> Stored:
        transposed = stack.transposed and end == "weight"
        count = len(stack.modules)
        pieces = []
        for place, module in enumerate(stack.modules):
            names = [f"{module.replace(EXPERT, str(expert))}.{end}" for expert in range(num_experts)]
            spec = self.tensors[names[0]]
            features, *rest = spec.shape
            rows = slice(place, None, count) if stack.interleaved else slice(place * features, (place + 1) * features)
            pieces += [TensorPart(name, (expert, rows), transposed) for expert, name in enumerate(names)]
        shape = (*rest, count * features) if transposed else (count * features, *rest)
        return Stored(spec._replace(shape=(num_experts, *shape)), pieces)


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name).removeprefix("base_model.model.")


def own_name(model: Architecture, given: str) -> str:
    """Return a tensor's name in the description. In the model's renames, ^ stands for the start of a name."""
    name = f"^{without_wrappers(given)}"
    for old, new in model.renames:
        name = name.replace(old, new)
    return name.removeprefix("^")


def with_usual_scale_name(name: str) -> str:
    """DeepSeek V4 calls a quantized module's scales `scale`, where every other FP8 checkpoint has a longer name."""
    return name.removesuffix(".scale") + ".weight_scale_inv" if name.endswith(".scale") else name


def linears_of(model: object) -> Iterator[Linear]:
    """With every expert's own."""
    yield from (linear for linear in parts_of(model, Linear) if EXPERT not in linear.module)
    for experts in parts_of(model, Experts):
        for linear in parts_of(experts.template, Linear):
            for index in range(experts.count):
                yield replace(linear, module=linear.module.replace(EXPERT, str(index)))


def tensors_of(linear: Linear) -> dict[str, TensorSpec]:
    tensors = linear.encoding.tensors(linear.stored_shape)
    if linear.bias:
        tensors["bias"] = TensorSpec.near_one(linear.stored_shape[0])
    return {f"{linear.module}.{end}": spec for end, spec in tensors.items()}


def names_in(part: object) -> set[str]:
    """Of all the tensors that a part of a description may have."""
    return {vector.name for vector in parts_of(part, Vector)}.union(*map(tensors_of, linears_of(part)))
