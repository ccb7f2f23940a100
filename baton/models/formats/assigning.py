"""Give each matrix of a model its encoding, from the config alone or with the names of the checkpoint's tensors."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import translate

from baton.errors import StartupError, UnsupportedError
from baton.models.architecture import (
    EXPERT,
    Architecture,
    EntryIndexer,
    Experts,
    Indexer,
    Linear,
    Unpooled,
    changed,
    parts_of,
)
from baton.models.formats.encodings import Encoding
from baton.models.formats.quantization import Quantization
from baton.models.tensors.inventory import own_name, with_usual_scale_name

_PLAIN = Encoding()
_EXPERT_ID = re.compile(r"experts\.(\d+)")


def with_encodings(model: Architecture, quantization: Quantization, stored: Collection[str] = ()) -> Architecture:
    """The `stored` names tell for certain which modules are quantized. Without them, the config does."""
    by_config = _ByConfig(model, quantization)
    by_tensors = _ByTensors(model, quantization, stored)

    def encoded(linear: Linear) -> Linear:
        if linear == model.embedding:
            return linear
        encoding = by_tensors.encoding_of(linear, by_config) if stored else by_config.encoding_of(linear)
        try:
            encoding.check_shape(linear.stored_shape)
        except StartupError as error:
            raise StartupError(f"{linear.module.replace(EXPERT, '0')} {error}") from None
        return replace(linear, encoding=encoding)

    return changed(model, Linear, encoded)


def _usually_plain(model: Architecture) -> set[Linear | None]:
    """Return the small matrices that published checkpoints keep in floats, although their configs may not say so."""
    plain = {each for experts in parts_of(model, Experts) for each in (experts.router, experts.shared_gate)}
    plain |= {indexer.head_weights for indexer in parts_of(model, Indexer)}
    plain |= {indexer.head_weights for indexer in parts_of(model, EntryIndexer)}
    return plain | {each for unpooled in parts_of(model, Unpooled) for each in (unpooled.value, unpooled.gate)}


class _Patterns:
    """Finds a module's encoding by its name. The longest plain pattern wins, and else the first other that matches."""

    def __init__(self, model: Architecture, encodings: Mapping[str, Encoding]) -> None:
        self._plain: dict[str, Encoding] = {}
        self._expressions: dict[re.Pattern[str], Encoding] = {}
        for pattern, encoding in encodings.items():
            # A config spells a module as its checkpoint does, which is not always as the model does.
            if pattern.startswith("re:"):
                expression = pattern.removeprefix("re:")
                self._expressions[re.compile(expression)] = encoding
                if (renamed := own_name(model, dotted := expression.replace("\\.", "."))) != dotted:
                    self._expressions[re.compile(renamed)] = encoding
                continue
            stem = pattern.removesuffix("*")
            for name in (pattern, own_name(model, f"{stem}.").removesuffix(".") + pattern.removeprefix(stem)):
                if "*" in name:
                    self._expressions[re.compile(_with_wildcards(name))] = encoding
                else:
                    self._plain[name] = encoding

    def find(self, module: str) -> Encoding | None:
        matching = (encoding for each, encoding in self._expressions.items() if each.match(module))
        return self.find_plain(module) or next(matching, None)

    def find_plain(self, module: str) -> Encoding | None:
        parts = module.split(".")
        for length in range(len(parts), 0, -1):
            for first in range(len(parts) - length + 1):
                if found := self._plain.get(".".join(parts[first : first + length])):
                    return found
        return None


def _with_wildcards(name: str) -> str:
    """Return an expression for the modules that have these whole parts. "*.attn.*" matches "layers.0.attn.wkv"."""
    return "|".join(translate(start + name + end) for start in ("", "*.") for end in ("", ".*"))


class _ByConfig:
    """What the config says. Where it is silent, routers and the output layer are taken to be floats, as is usual."""

    def __init__(self, model: Architecture, quantization: Quantization) -> None:
        self._default = quantization.encoding
        self._named = _Patterns(model, quantization.named)
        self._spared = _Patterns(model, dict.fromkeys(quantization.spared, _PLAIN))
        self._usually_plain = _usually_plain(model)
        self._plain_head = None if quantization.covers_head else model.head
        patterns = " ".join([*quantization.named, *quantization.spared])
        named_ids = {int(each) for each in _EXPERT_ID.findall(patterns)}
        self._expert_ids = {  # the experts that the config tells apart, and one that stands for the others
            linear: {index for index in named_ids if index < each.count}
            | {min(set(range(each.count)) - named_ids, default=0)}
            for each in parts_of(model, Experts)
            for linear in parts_of(each.template, Linear)
        }
        for pattern in quantization.named:
            if own_name(model, f"{pattern}.") == f"{model.embedding.module}.":
                raise UnsupportedError("a quantized module", pattern)

    def if_quantized(self, module: str) -> Encoding:
        """Return the encoding that a module has, unless it is spared."""
        return self._named.find(module) or self._default

    def encoding_of(self, linear: Linear) -> Encoding:
        if linear in self._usually_plain:
            return self._spared.find(linear.module) or self._named.find_plain(linear.module) or _PLAIN
        default = _PLAIN if linear == self._plain_head else self._default
        modules = [linear.module.replace(EXPERT, str(index)) for index in self._expert_ids.get(linear, [0])]
        encodings = {self._spared.find(module) or self._named.find(module) or default for module in modules}
        if len(encodings) > 1:
            raise UnsupportedError(f"the format of {linear.module.replace(EXPERT, '*')}", "one for each expert")
        return encodings.pop()


class _ByTensors:
    """A module is quantized if it has scales. The names of its tensors also settle which encoding of several it has."""

    def __init__(self, model: Architecture, quantization: Quantization, stored: Collection[str]) -> None:
        self._names = {with_usual_scale_name(own_name(model, name)) for name in stored}
        self._preferred = quantization.told_by_tensors
        self._encodings = list(dict.fromkeys([quantization.encoding, *quantization.named.values()]))
        stacks = [stack for experts in parts_of(model, Experts) for stack in experts.stacks]
        self._stacks = {module: stack for stack in stacks for module in stack.modules}

    def encoding_of(self, linear: Linear, by_config: _ByConfig) -> Encoding:
        configured = by_config.if_quantized(linear.module.replace(EXPERT, "0"))
        for encoding in (*self._preferred, configured, *self._encodings):
            if encoding != _PLAIN and all(self._found(linear, encoding)):
                return encoding
        _, *has_others = self._found(linear, configured)
        return configured if any(has_others) else _PLAIN  # the loader then names the tensor that is missing

    def _found(self, linear: Linear, encoding: Encoding) -> list[bool]:
        """Tell whether the checkpoint has each tensor that the encoding needs, beginning with the weights."""
        module = linear.module.replace(EXPERT, "0")
        stack = self._stacks.get(linear.module)
        ends = [end for end, spec in encoding.tensors(linear.stored_shape).items() if not spec.optional]
        return [f"{module}.{end}" in self._names or bool(stack and stack.name_of(end) in self._names) for end in ends]
