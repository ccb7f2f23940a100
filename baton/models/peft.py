"""Read a LoRA adapter in PEFT's format, and refuse by name whatever Baton would compute otherwise than PEFT."""

import json
import logging
import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from baton.errors import InvalidRequestError, StartupError
from baton.models.adapters import Factors, adaptable_linears
from baton.models.architecture import Architecture
from baton.models.formats.dtypes import FLOATS
from baton.models.source import Source
from baton.models.tensors.checkpoint import Entry, all_finite, holds_same_values, read_entries
from baton.models.tensors.inventory import Inventory, Stored, TensorPart, own_name

logger = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])(\.[^.]+)?\.weight")  # in memory, it has a name too
_WHOLE_COPY = re.compile(r"\.(modules_to_save(\.[^.]+)?|original_module)(?=\.[^.]+$)")  # in a name in memory
_WIDEST_FACTOR = 2**20  # more than any model's features
_READ = ("lora_alpha", "alpha_pattern")
# The tensors say the same, or these keys matter only in training.
_HINTS = (
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "fan_in_fan_out", "megatron_config", "megatron_core"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("lora_dropout", "qalora_group_size", "runtime_config", "use_cache", "use_gradient_checkpointing"),
)
# Each of these changes what PEFT computes. So does any `use_...`, which is how PEFT and its forks name a variant.
_VARIANTS = (
    *("lora_bias", "layer_replication", "target_parameters", "trainable_token_indices", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# The first of each is the default. The other ways to start an adapter also change the base model.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "use_rslora": (False, True, None),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class Changes(NamedTuple):
    """What an adapter does to a model."""

    factors: dict[str, Factors]  # by the model's own names of its modules
    # The name of a tensor that changes the vision tower, if any does. Such an adapter can serve only text.
    tower_tensor: str | None = None


def find_adapter(name: str) -> tuple[dict[str, Any], str]:
    """Of a folder or a name on the hub: its config, and the file of its tensors."""
    try:
        source = Source.pin(name, first_file=CONFIG_FILE)
        config, weights = source.find(CONFIG_FILE), source.find(WEIGHTS_FILE)
        text = config.read_bytes() if config else None
    except Exception as error:  # the hub raises many kinds for a bad name
        raise InvalidRequestError(f"cannot load adapter {name!r:.200}: {' '.join(str(error).split())}") from None
    if text is None or weights is None:
        raise InvalidRequestError(f"adapter {name!r:.200} has no {CONFIG_FILE if text is None else WEIGHTS_FILE}")
    return parse_config(text), str(weights)


def parse_config(text: str | bytes) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except ValueError as error:
        raise InvalidRequestError(f"the adapter's config is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise InvalidRequestError("the adapter's config must be a JSON object")
    for key, value in config.items():
        if key in _READ or key in _HINTS:
            continue
        if key in _ALLOWED:
            changes_answer = value not in _ALLOWED[key]
        else:
            changes_answer = bool(value) and (key in _VARIANTS or key.startswith("use_"))
        if changes_answer:
            raise InvalidRequestError(f"the adapter has {key:.100} {value!r:.100}, which Baton does not implement")
        if value and key not in _ALLOWED:
            logger.warning("the adapter's config has %.100r, which is no option of PEFT's LoRA, and is ignored", key)
    return config


def check_header(model: Architecture, max_rank: int, name: str, shape: tuple[int, ...], dtype: str) -> None:
    """Refuse a tensor that no adapter of this model could have, before the tensor takes any memory."""
    inventory = Inventory.of(model)
    if inventory.is_unused(name) or inventory.is_of_tower(name):
        fits = math.prod(shape) <= inventory.most_values
    elif stored := inventory.find(_WHOLE_COPY.sub("", name)):
        fits = stored.spec.fits(shape)
    else:
        fits = len(shape) == 2 and min(shape) <= max_rank and max(shape) <= _WIDEST_FACTOR
    if not fits or dtype not in FLOATS:
        raise InvalidRequestError(
            f"tensor {name!r:.200} is no factor of floats within --max-lora-rank {max_rank}, "
            "and no copy of one of the model's tensors"
        )


def read_changes(
    config: Mapping[str, Any],
    tensors: Iterable[tuple[str, np.ndarray]],
    model: Architecture,
    max_rank: int,
    weight_files: tuple[str, ...] = (),
) -> Changes:
    """Check an adapter's tensors, and return its factors.

    Two kinds of tensor change nothing, and are left out: those for a part that is not loaded, such as a tower for
    audio, and copies of what the model's `weight_files` have, such as the embeddings that PEFT often saves.
    """
    shapes = _shapes(model)
    inventory = Inventory.of(model)
    base = _BaseTensors(inventory, weight_files)
    found: dict[str, dict[str, np.ndarray]] = {}
    tower_tensor = None
    for name, tensor in tensors:
        if inventory.is_unused(name):
            continue
        if inventory.is_of_tower(name):
            if tower_tensor is None and _changes_tower(name, tensor, inventory, base):
                tower_tensor = name
            continue
        if stored := inventory.find(_WHOLE_COPY.sub("", name)):
            if not base.equal(stored, tensor):
                raise InvalidRequestError(
                    f"the adapter has tensor {name!r:.200}, which differs from the model's own: "
                    "merge the adapter into the model, and serve that"
                )
            continue
        match = _FACTOR.fullmatch(own_name(model, name))
        if not match or match["module"] not in shapes:
            raise InvalidRequestError(
                f"the adapter has tensor {name!r:.200}, but only this model's attention and dense MLPs take LoRA"
            )
        if tensor.dtype.name not in FLOATS or tensor.ndim != 2 or not all_finite(tensor):
            raise InvalidRequestError(f"tensor {name:.200} must be a matrix of finite floats")
        if found.setdefault(match["module"], {}).setdefault(match["factor"], tensor) is not tensor:
            raise InvalidRequestError(f"tensor {name:.200} is given twice: send one adapter at a time")
    if not found:
        raise InvalidRequestError("the adapter has no tensors that would change this model's text")
    return Changes(_scaled_factors(config, found, shapes, max_rank), tower_tensor)


def _changes_tower(name: str, tensor: np.ndarray, inventory: Inventory, base: "_BaseTensors") -> bool:
    """PEFT starts every B at zero. Training on text leaves those of a tower so, and their A then has no effect."""
    if match := _FACTOR.fullmatch(name):
        return match["factor"] == "B" and bool(tensor.any())
    stored = inventory.find(_WHOLE_COPY.sub("", name))
    return not (stored and base.equal(stored, tensor))


def _scaled_factors(
    config: Mapping[str, Any],
    found: dict[str, dict[str, np.ndarray]],
    shapes: dict[str, tuple[int, int]],
    max_rank: int,
) -> dict[str, Factors]:
    """`found` has the A and the B of each module."""
    factors = {}
    for module, pair in sorted(found.items()):
        if len(pair) < 2:
            raise InvalidRequestError(f"the adapter has only lora_{''.join(pair)} of {module}")
        features, depth = shapes[module]
        rank = len(pair["A"])
        if not rank or (pair["A"].shape, pair["B"].shape) != ((rank, depth), (features, rank)):
            given = f"{pair['B'].shape} by {pair['A'].shape}"
            raise InvalidRequestError(f"the adapter's {module} is {given}, but the model's is {shapes[module]}")
        if rank > max_rank:
            raise InvalidRequestError(f"the adapter's {module} has rank {rank}, and --max-lora-rank is {max_rank}")
        up = np.multiply(pair["B"], np.float32(_scale(config, module, rank)), dtype=np.float32)
        factors[module] = Factors(pair["A"].astype(np.float32, copy=False), up)
    return factors


class _BaseTensors:
    """The model's current tensors. Its files are opened once, and only for an adapter that has a copy of one."""

    def __init__(self, inventory: Inventory, files: tuple[str, ...]) -> None:
        self._inventory = inventory
        self._files = files

    def equal(self, stored: Stored, copy: np.ndarray) -> bool:
        """Compare in the copy's type, which is the one that its trainer computed in. Either side may stack experts."""
        if copy.dtype.name not in FLOATS or not stored.spec.fits(copy.shape):
            return False
        for piece in stored.pieces:
            if piece.name not in self._places:
                return False
            entry, own = self._places[piece.name]
            if not holds_same_values(piece.of(copy), own.of(entry.view()), copy.dtype):
                return False
        return True

    @cached_property
    def _places(self) -> dict[str, tuple[Entry, TensorPart]]:
        try:
            entries = read_entries(self._files)  # an update's tensors come last, and so replace the others
        except StartupError as error:
            raise InvalidRequestError(f"cannot compare the adapter's tensors with the model's: {error}") from None
        found = ((entry, self._inventory.find(name, entry.shape)) for name, entry in entries.items())
        return {piece.name: (entry, piece) for entry, stored in found if stored for piece in stored.pieces}


@lru_cache(1)
def _shapes(model: Architecture) -> dict[str, tuple[int, int]]:
    return {linear.module: linear.stored_shape for linear in adaptable_linears(model)}


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    """A key of `alpha_pattern` is a regular expression for the end of a module's name. The first that fits counts."""
    beside_tower = (module.replace("model.", f"model.{inner}.", 1) for inner in ("language_model", "text_model"))
    names = module, *beside_tower
    try:
        patterns = dict(config.get("alpha_pattern") or {})
        fitting = (patterns[key] for key in patterns if any(re.match(rf"(.*\.)?({key})$", name) for name in names))
        alpha = next(fitting, config.get("lora_alpha"))
    except (re.error, TypeError, ValueError) as error:
        raise InvalidRequestError(f"the adapter's alpha_pattern is malformed: {error}") from None
    if not (isinstance(alpha, int | float) and abs(alpha) < 2**31):
        raise InvalidRequestError(f"the adapter's lora_alpha must be a number, not {alpha!r:.100}")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
