"""A trainer's tensors, under the names of the model's description.

They are looked up again at every call, because PEFT and FSDP replace a model's modules and parameters after the patch.
"""

import copy
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
import torch
from torch import Tensor, nn

from baton.errors import StartupError
from baton.models.adapters import Adapter, Factors
from baton.models.architecture import Architecture, ExpertTable, Linear, parts_of
from baton.models.description import ModelDescription
from baton.models.tensors.inventory import Inventory, TensorPart, names_in, without_wrappers
from baton.models.tensors.weights import Weights

_PLAIN_TYPES = (Tensor, nn.Parameter)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_INTEGERS = (torch.int32, torch.int64)


class Place(NamedTuple):
    """Where a module has one tensor of the description. Transformers stacks all experts of a layer in one."""

    path: str
    shape: tuple[int, ...]  # of all that lies at the path
    part: TensorPart


class Lora(NamedTuple):
    """A module's product grows by scale * up(down(inputs))."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class Tensors:
    """All that one operation reads, besides its rows."""

    places: dict[str, Place]  # by the description's names
    values: dict[str, Tensor]  # by their paths. An adapter's factors are MODULE.down and MODULE.up
    lora_scales: dict[str, float]  # by the modules that have an adapter
    _experts: dict[str, tuple[Tensor, ...]] = field(default_factory=dict, init=False)

    def __getitem__(self, name: str) -> Tensor:
        path, _, part = self.places[name]
        if not part.place:
            return self.values[path]
        if path not in self._experts:  # indexing would give each expert a gradient of the whole stack's size
            self._experts[path] = (self.values[path].mT if part.transposed else self.values[path]).unbind()
        expert, rows = part.place
        assert isinstance(expert, int)
        return self._experts[path][expert][rows]

    def lora(self, module: str) -> Lora | None:
        if module not in self.lora_scales:
            return None
        return Lora(self.values[f"{module}.down"], self.values[f"{module}.up"], self.lora_scales[module])

    @property
    def max_lora_rank(self) -> int:
        return max((len(self.values[f"{module}.down"]) for module in self.lora_scales), default=0)

    def with_values(self, values: tuple[Tensor, ...]) -> "Tensors":
        return replace(self, values=dict(zip(self.values, values, strict=False)))


class Finder:
    """Finds the tensors of one part of the description in the module that computes it."""

    def __init__(self, model: Architecture, part: Any, module: nn.Module, prefix: str) -> None:
        """`prefix` is the module's name in the whole model."""
        inventory = Inventory.of(model)
        names = names_in(part)
        self._places: dict[str, Place] = {}
        for path, _ in [*module.named_parameters(), *module.named_buffers()]:
            if stored := inventory.find(f"{prefix}.{path}"):
                own = (piece for piece in stored.pieces if piece.name in names)
                plain_path = without_wrappers(path)
                self._places |= {piece.name: Place(plain_path, stored.spec.shape, piece) for piece in own}
        if missing := sorted(names - self._places.keys()):
            raise StartupError(f"the model has no tensor {missing[0]}")
        self._shapes = {place.path: place.shape for place in self._places.values()}
        weights = {linear.module: self._places.get(f"{linear.module}.weight") for linear in parts_of(part, Linear)}
        self._linears = {name: place.path.rpartition(".")[0] for name, place in weights.items() if place}
        self._tables = {self._places[table.name].path for table in parts_of(part, ExpertTable)}
        self._prefix = prefix

    def find(self, module: nn.Module, device: torch.device) -> Tensors:
        """Return the tensors that the module has now. They must lie on the `device` of its inputs."""
        values = {path: self._whole(attrgetter(path)(module), path, shape) for path, shape in self._shapes.items()}
        scales = {}
        for name, path in self._linears.items():
            layer: Any = attrgetter(path)(module) if path else module
            if adapter := active_adapter(layer):
                rank = layer.r[adapter]
                features, depth = values[f"{path}.weight"].shape
                values[f"{name}.down"] = self._whole(layer.lora_A[adapter].weight, f"{path}.lora_A", (rank, depth))
                values[f"{name}.up"] = self._whole(layer.lora_B[adapter].weight, f"{path}.lora_B", (features, rank))
                scales[name] = layer.scaling[adapter]
        if others := {each.device for each in values.values()} - {device}:
            raise StartupError(f"{self._prefix} has tensors on {others.pop()}, but its inputs are on {device}")
        return Tensors(self._places, values, scales)

    def _whole(self, tensor: Tensor, path: str, shape: tuple[int, ...]) -> Tensor:
        kind, dtypes = ("integers", _INTEGERS) if path in self._tables else ("floats", _FLOATS)
        if type(tensor) not in _PLAIN_TYPES or tensor.shape != shape or tensor.dtype not in dtypes:
            raise StartupError(
                f"{self._prefix}.{path} is a {type(tensor).__name__} {list(tensor.shape)} of {tensor.dtype}, and not "
                f"{list(shape)} of plain {kind}: the patch needs a layer's tensors whole while that layer runs"
            )
        return tensor


def active_adapter(layer: Any) -> str | None:
    """Name the adapter that one of PEFT's layers adds now. A merged adapter is in the weights already."""
    if not hasattr(layer, "lora_A") or layer.disable_adapters or layer.merged:
        return None
    names: list[str] = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) > 1:
        raise StartupError(f"the adapters {' and '.join(names)} are active at once, but a request takes only one")
    return names[0] if names else None


class TrainerWeights(Weights):
    """Gives a worker's parts the `tensors` of one operation, in place of a checkpoint's."""

    tensors: Tensors

    def __init__(self, model: Architecture) -> None:
        super().__init__(ModelDescription("", model, frozenset(), "", weight_files=()))

    def with_tensors(self, tensors: Tensors) -> Self:
        """Return a copy, so that this object never keeps a trainer's tensors alive."""
        weights = copy.copy(self)
        weights.tensors = tensors
        return weights

    def adapter(self) -> Adapter:
        """Return the operation's LoRA factors, as `read_changes` gives them to a worker."""
        factors = {}
        for module in self.tensors.lora_scales:
            lora = self.tensors.lora(module)
            assert lora
            down, up = (as_array(each).astype(np.float32, copy=False) for each in (lora.down, lora.up))
            factors[self._adaptable[module]] = Factors(down, up * np.float32(lora.scale))
        return Adapter(factors)

    def _tensor(self, name: str) -> np.ndarray:
        return as_array(self.tensors[name])


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a view, or a copy on the host of a GPU's tensor.

    `Tensor.numpy` would fix the size of the tensor's storage for good, and FSDP frees a parameter by resizing that.
    """
    tensor = tensor.detach().cpu()
    if tensor.dtype != torch.bfloat16:
        return np.from_dlpack(tensor)
    array: np.ndarray = np.from_dlpack(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
    return array
