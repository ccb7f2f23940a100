"""Judge one of vLLM's flags with its value. A command line and a config file get the same judgement."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from baton.config import keys
from baton.config.files.document import Entry
from baton.config.intake import media_counts, problem_with_media_limits
from baton.config.objects import nest, parse_object
from baton.config.options import without_none
from baton.config.vllm import flags

MAX_LOGPROBS = 20  # the most that `SamplingParams` takes
EMPTY_VALUES = ("false", "none", "{}", "")  # with one of these, a flag that Baton lacks asks for nothing
_SIZE = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)([kmgKMG])")
_OWN_GRAMMARS = "Baton's grammars come from llguidance"
_SIZED_OPTIONS = ("max_model_len", "max_num_tokens")


@dataclass(frozen=True)
class Reading:
    """What a flag comes to. Each problem goes on from the flag's name, as in "is not supported"."""

    options: dict[str, str | None] = field(default_factory=dict)  # Baton's, as text; None unsets one
    note: str | None = None
    problems: tuple[str, ...] = ()
    stored_format: str | None = None  # a value of --quantization, which only the checkpoint can confirm


def read_flag(name: str, value: Any) -> Reading | None:
    """Return None if vLLM gives this name and value no meaning beyond that of Baton's own option, if any.

    `value` is a boolean for a switch, an object for a flag that takes JSON, and otherwise text.
    """
    ours = flags.RENAMED.get(name, name)
    if isinstance(value, str) and (reading := _read_value(ours, value)):
        return reading
    if name in flags.RENAMED:
        return Reading({ours: value}) if isinstance(value, str) else _refusal("takes one value")
    if name in flags.NOTED_SWITCHES:
        return _read_switch(name, value)
    if name in flags.NOTED:
        return Reading(note=flags.NOTED[name])
    if name in _READERS:
        return _READERS[name](value)
    if name in flags.SPECULATION_SHORTHANDS:
        return _read_speculation({flags.SPECULATION_SHORTHANDS[name]: value})
    if name in flags.HARMLESS_VALUES:
        if value in flags.HARMLESS_VALUES[name]:
            return Reading(note=flags.ALWAYS_SO)
        return _refusal(f"can only be {' or '.join(flags.HARMLESS_VALUES[name])}", flags.ADVICE.get(name))
    if name in flags.ADVICE:
        asks_nothing = value is False or value == {} or (isinstance(value, str) and value.lower() in EMPTY_VALUES)
        return Reading(note=flags.ALWAYS_SO) if asks_nothing else _refusal("is not supported", flags.ADVICE[name])
    return None


def read_key(key: str, entry: Entry) -> Reading | None:
    """Judge a key of a config file. vLLM's flags are its keys, so one may start with `no-`, or go on after a dot."""
    name, _, path = key.partition(".")
    positive = name.removeprefix("no_")
    if positive != name and (positive in flags.NOTED_SWITCHES or without_none(keys.OPTIONS.get(positive)) is bool):
        if not entry.read(bool, Path()):
            return Reading()
        return read_flag(positive, False) or Reading({positive: "false"})
    if key in keys.OPTIONS and key not in _READERS:
        is_one_value = isinstance(entry.node, yaml.ScalarNode) and not entry.is_empty
        return read_flag(key, entry.node.value.strip()) if is_one_value else None
    if name not in NAMES:
        return None
    if entry.is_empty and entry.node.value:  # `null`
        return Reading()
    if name == "speculative_config" and not _is_vllms_speculation(path, entry):
        return None
    value = entry.as_flag_value()
    if path:
        value = nest(path, value if isinstance(value, str) else json.dumps(value, default=str))
    return read_flag(name, value)


def _is_vllms_speculation(path: str, entry: Entry) -> bool:
    """TensorRT-LLM has a `speculative_config` too, with other keys in it."""
    if path:
        return len(entry.keys) == 1 + keys.is_in_group(entry) and f"speculative_config.{path}" not in keys.KNOWN
    if not isinstance(entry.node, yaml.MappingNode):
        return not entry.is_empty
    return any(child.names[-1] in flags.SPECULATION_SHORTHANDS.values() for child in entry.children())


def _refusal(problem: str, advice: str | None = None) -> Reading:
    return Reading(problems=(f"{problem}: {advice}" if advice else problem,))


def _read_value(name: str, text: str) -> Reading | None:
    """Read a value that vLLM takes, and Baton's option of the same meaning does not."""
    word = text.lower()
    if (name, word) in flags.RENAMED_VALUES:
        return Reading({name: flags.RENAMED_VALUES[name, word]})
    if name in _SIZED_OPTIONS and (size := _SIZE.fullmatch(text)):
        # As in vLLM, 32k is 32,000 and 32K is 32,768.
        unit = (1000 if size[2].islower() else 1024) ** ("kmg".index(size[2].lower()) + 1)
        return Reading({name: str(int(Decimal(size[1]) * unit))})
    if name == "max_model_len" and word in ("auto", "-1", "none"):
        return Reading({name: None})
    if name == "block_size" and word in ("1", "8"):
        return Reading({name: "16"}, note="a block has 16 tokens, which is Baton's least and changes no answer")
    if name == "load_format" and word in flags.SAFETENSORS_LOADERS:
        return Reading({name: "safetensors"}, note="Baton reads the safetensors with its own loader")
    if name == "quantization" and word in flags.STORED_FORMATS:
        return Reading({name: "none"}, stored_format=word)
    if name == "quantization" and word not in ("none", "int8"):
        stored = ", ".join(flags.STORED_FORMATS)
        return _refusal(f"must be one of none, int8, or the checkpoint's own format ({stored}), not {text!r:.60}")
    if name in ("log_level", "quantization") and word != text:
        return Reading({name: word})
    return None


def _read_switch(name: str, value: Any) -> Reading:
    reason = flags.NOTED_SWITCHES[name]
    if not isinstance(value, bool):
        return _refusal("must be true or false")
    if not value and name in flags.NOT_TO_BE_NEGATED:
        return _refusal("is not supported", "Baton cannot turn that off")
    if not value and reason == flags.ALWAYS_SO:
        return Reading(note="Baton has no such switch, and it would change no answer")
    return Reading(note=reason)


def _with_object(read: Callable[[dict[str, Any]], Reading]) -> Callable[[Any], Reading]:
    """Give `read` an object, whether it was written as one or as JSON."""

    def read_object(value: Any) -> Reading:
        settings = parse_object(value) if isinstance(value, str) else value
        return read(settings) if isinstance(settings, dict) else _refusal("must be a JSON object")

    return read_object


def _read_speculation(settings: dict[str, Any]) -> Reading:
    given = {str(key).replace("-", "_"): value for key, value in settings.items() if value is not None}
    model = given.pop("model", None)
    method = given.pop("method", None) or _method_of(model)
    options: dict[str, str | None] = {}
    problems = []
    if method:
        if speculation := flags.SPECULATION_METHODS.get("mtp" if str(method).endswith("_mtp") else str(method)):
            options["speculation"] = speculation
        else:
            problems.append(f"has the method {method!r:.60}, and Baton has only {', '.join(flags.SPECULATION_METHODS)}")
    unused = [key for key in given if key in flags.SPECULATION_HINTS]
    if model and options.get("speculation") in ("draft", "eagle3"):
        options["draft_model"] = str(model)
    elif model:
        unused.append("model")
    if "num_speculative_tokens" in given:
        options["max_draft_len"] = str(given.pop("num_speculative_tokens"))
    if unknown := [key for key in given if key not in unused]:
        problems.append(f"has {', '.join(map(repr, unknown)):.200}, which Baton does not support")
    note = f"Baton makes its drafts without {', '.join(unused)}, and drafts change no answer" if unused else None
    return Reading(options, note, tuple(problems))


def _method_of(model: Any) -> str | None:
    """Without a method, vLLM goes by the drafter's name."""
    if not model:
        return None
    name = str(model).lower()
    if name in ("ngram", "[ngram]"):
        return "ngram"
    return "eagle3" if "eagle3" in name else "eagle" if "eagle-" in name else "draft_model"


def _read_copies(value: Any) -> Reading:
    if not (isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,5}", value)):
        return _refusal(f"must be a whole number from 1 up, not {value!r:.60}")
    return Reading({"context": "0", "generation": value}, note=f"it is read as --context 0 --generation {value}")


def _read_seed(value: Any) -> Reading:
    if value in ("0", "None"):
        return Reading(note="that is vLLM's default, and a request without a seed of its own gets a random one")
    return _refusal("is not supported", flags.ADVICE["seed"])


def _read_grammar_backend(value: Any) -> Reading:
    """An option after a colon changes what a grammar allows, as in `xgrammar:disable-any-whitespace`."""
    if isinstance(value, str) and ":" not in value:
        return Reading(note=_OWN_GRAMMARS)
    return _refusal("can only name a backend, without options")


def _read_max_logprobs(value: Any) -> Reading:
    if value in [str(count) for count in range(MAX_LOGPROBS + 1)]:
        return Reading(note=f"a request may ask for up to {MAX_LOGPROBS}")
    return _refusal(f"can only be from 0 to {MAX_LOGPROBS}")


def _read_media_limits(limits: dict[str, Any]) -> Reading:
    if problem := problem_with_media_limits(limits):
        return _refusal(problem)
    if media_counts(limits).get("image") == 0:  # as in vLLM, the tower is then not loaded
        return Reading({"language_model_only": "true"}, note="it is read as --language-model-only")
    return Reading({"limit_mm_per_prompt": json.dumps(limits)})


def _read_structured_outputs(settings: dict[str, Any]) -> Reading:
    if others := [key for key in settings if str(key).replace("-", "_") not in ("backend", "reasoning_parser")]:
        return _refusal(f"has {', '.join(map(repr, others)):.200}, which Baton does not support")
    return Reading(note=_OWN_GRAMMARS)


_READERS: dict[str, Callable[[Any], Reading]] = {
    "speculative_config": _with_object(_read_speculation),
    "data_parallel_size": _read_copies,
    "seed": _read_seed,
    "guided_decoding_backend": _read_grammar_backend,
    "max_logprobs": _read_max_logprobs,
    "limit_mm_per_prompt": _with_object(_read_media_limits),
    "structured_outputs_config": _with_object(_read_structured_outputs),
}

# The flags that always have a value after them. Of a flag that is refused anyway, Baton need not know.
TAKE_A_VALUE = frozenset(
    (*flags.RENAMED, *flags.NOTED, *flags.HARMLESS_VALUES, *flags.SPECULATION_SHORTHANDS, *_READERS)
)
NAMES = TAKE_A_VALUE | {*flags.NOTED_SWITCHES, *flags.ADVICE}
