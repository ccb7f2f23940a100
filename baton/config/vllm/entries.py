"""Read a key of a config file as vLLM would."""

import json
from pathlib import Path

import yaml

from baton.config import keys
from baton.config.files.document import Entry
from baton.config.objects import nest
from baton.config.options import without_none
from baton.config.vllm.flags import NOTED_SWITCHES, SPECULATION_SHORTHANDS
from baton.config.vllm.reading import NAMES, Reading, read_flag


def read_key(key: str, entry: Entry) -> Reading | None:
    """vLLM's files have its flags as keys, so a key may start with `no-`, or go on after a dot."""
    name, _, path = key.partition(".")
    positive = name.removeprefix("no_")
    if positive != name and (positive in NOTED_SWITCHES or without_none(keys.OPTIONS.get(positive)) is bool):
        if not entry.read(bool, Path()):
            return Reading()
        return read_flag(positive, False) or Reading({positive: "false"})
    if key in keys.OPTIONS:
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
    return any(child.names[-1] in SPECULATION_SHORTHANDS.values() for child in entry.children())
