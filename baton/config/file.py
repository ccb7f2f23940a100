"""A cluster's settings, from a YAML file and the flags that override it.

A key at the top is for the whole cluster. One under `context_servers` or `generation_servers` is for that role.
"""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from baton.config import keys, vllm
from baton.config.cluster import ClusterConfig, Role, RouterConfig
from baton.config.document import Entry, Mistake, read_document
from baton.config.options import OptionError
from baton.errors import StartupError

_ROLES = tuple(keys.GROUPS.values())
_FRACTIONS = "kv_memory_fraction", "free_gpu_memory_fraction"
_REPLACED_BY_FLAG = {  # a flag also overrides the file's other ways to say the same thing
    "routing": ("context_routing", "generation_routing"),
    "kv_blocks": _FRACTIONS,
    **dict.fromkeys(_FRACTIONS, ("kv_blocks",)),
}


def load_config(path: Path | None, flags: dict[str, Any]) -> ClusterConfig:
    """`flags` holds the options that were given, by name. Raises a `StartupError` that names each bad key's line."""
    if unknown := flags.keys() - keys.OPTIONS.keys():
        raise TypeError(f"not options: {sorted(unknown)}")
    settings = _Settings(path.parent if path else Path(), flags)
    try:
        mistakes = settings.take(read_document(path.read_bytes())) if path else []
        if not mistakes:
            return settings.build()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except Mistake as mistake:
        mistakes = [mistake]
    raise StartupError(f"{path}, {'; '.join(dict.fromkeys(map(str, mistakes)))}")


def names_a_model(path: Path) -> bool:
    """Whether the file says which model to serve. A file that cannot be read does not, and `load_config` says why."""
    try:
        top = read_document(path.read_bytes())
        grouped = [child for entry in top if entry.names[0] in keys.GROUPS for child in entry.children()]
    except (OSError, Mistake):
        return False
    return any(entry.names[-1] == "model" for entry in top + grouped)


class _Settings:
    """An engine's option is kept under its role, and any other under None."""

    def __init__(self, folder: Path, flags: dict[str, Any]) -> None:
        self._folder = folder
        self._flags = flags
        self._values: dict[Role | None, dict[str, Any]] = {role: {} for role in (None, *_ROLES)}
        self._entries: dict[tuple[Role | None, str], Entry] = {}
        self._mistakes: list[Mistake] = []

    def take(self, entries: list[Entry]) -> list[Mistake]:
        groups = {keys.GROUPS[entry.names[0]]: entry for entry in entries if entry.names[0] in keys.GROUPS}
        top = [entry for entry in entries if entry not in groups.values()]
        for role in _ROLES:
            own = top + (groups[role].children() if role in groups else [])
            for entry in sorted(own, key=lambda each: each.names[-1] != "backend"):  # it decides what other keys mean
                self._take(role, entry)
        return sorted(self._mistakes, key=lambda mistake: mistake.line)

    def build(self) -> ClusterConfig:
        """`engine` is the generation workers'."""
        cluster = self._overridden(None)
        self._fit_urls(cluster)
        context = generation = self._engine("generation")
        # Without context workers or settings of their own, any that are added later must still fit.
        sources = [entry.names[0] for (role, _), entry in self._entries.items() if role == "context"]
        if cluster.get("context") != 0 or "context_servers" in sources:
            context = self._engine("context")
        with self._naming_keys(None, *_ROLES):
            sections = {name: _build(kind, cluster) for name, kind in keys.SECTIONS.items() if name != "engine"}
            differing = None if context == generation else context
            has_counts = any(role in cluster for role in _ROLES)
            parts = {"engine": generation, "context_engine": differing, "counts_were_given": has_counts}
            config: ClusterConfig = _build(ClusterConfig, cluster, **parts, **sections)
        return config

    def _engine(self, role: Role) -> Any:
        with self._naming_keys(role):
            return _build(keys.SECTIONS["engine"], self._overridden(role))

    def _take(self, role: Role, entry: Entry) -> None:
        in_group = len(entry.keys) > 1 and entry.names[0] in keys.GROUPS
        key = ".".join(entry.names[in_group:])
        native = (self._values[role] | self._flags).get("backend") != "tensorrt_llm"
        name = (keys.RENAMED | (keys.NATIVE_RENAMED if native else {})).get(key, key)
        try:
            if key in keys.PARENTS:
                for child in entry.children():
                    self._take(role, child)
            elif key in keys.OF_ROLE:
                self._set(None, keys.OF_ROLE[key].format(role=role), entry)
            elif name in keys.ENGINE_OPTIONS:
                self._set(role, name, entry)
            elif name in keys.OPTIONS:
                if in_group and name not in keys.SHARED:
                    raise entry.mistake("is for the whole cluster: move it to the top level")
                self._set(None, name, entry)
            elif native and key in keys.NATIVE_DISABLING:
                if entry.read(bool, self._folder):
                    self._keep(role, keys.NATIVE_DISABLING[key], False, entry)
            elif native and key in keys.NATIVE_FIXED:
                self._check_fixed(entry, keys.NATIVE_FIXED[key])
            elif native and key in vllm.ADVICE:
                raise entry.mistake(f"is vLLM's: {vllm.ADVICE[key]}")
            elif native or key.partition(".")[0] in keys.NOT_FOR_ENGINES or _is_slip(key):
                raise entry.mistake(f"is not a key of Baton's; the nearest is {_nearest(key)}")
            else:
                self._pass_on(role, entry, entry.keys[in_group:], entry.as_written())
        except Mistake as mistake:
            self._mistakes.append(mistake)

    def _set(self, role: Role | None, name: str, entry: Entry) -> None:
        value = entry.read(keys.OPTIONS[name], self._folder)
        if role and name == "backend_args":
            self._pass_on(role, entry, (), value or {})
            return
        if name == "lora_modules" and value:
            pairs = (each.partition("=") for each in value)
            value = tuple(
                label + equals + (path and _locate_model(path, self._folder)) for label, equals, path in pairs
            )
        if isinstance(value, str):
            value = keys.RENAMED_VALUES.get((name, value.lower()), value)
            if name in ("model", "draft_model"):
                value = _locate_model(value, self._folder)
            elif name in keys.FILE_OR_WORD:
                is_word = value.lower() in keys.FILE_OR_WORD[name]
                value = value.lower() if is_word else str(entry.read(Path, self._folder))
        self._keep(role, name, value, entry)

    def _keep(self, role: Role | None, name: str, value: Any, entry: Entry) -> None:
        if (first := self._entries.get((role, name))) and self._values[role][name] != value:
            # TensorRT-LLM's own example has this one at the top, and another in a group's kv_cache_config.
            refines = first.names == (name,) and entry.names[1:] == ("kv_cache_config", "free_gpu_memory_fraction")
            if not refines:
                raise entry.mistake(f"disagrees with {first.key} on line {first.line}")
        self._values[role][name] = value
        self._entries[role, name] = entry

    def _pass_on(self, role: Role, entry: Entry, path: tuple[str, ...], value: Any) -> None:
        """Put an argument for TensorRT-LLM into `backend_args`."""
        for key in reversed(path):
            value = {key: value}
        if value:
            _merge(self._values[role].setdefault("backend_args", {}), value, entry)
            self._entries.setdefault((role, "backend_args"), entry)

    def _check_fixed(self, entry: Entry, fixed: bool | int | str) -> None:
        if str(entry.read(type(fixed), self._folder)).lower() != str(fixed).lower():
            shown = str(fixed).lower() if isinstance(fixed, bool) else fixed
            raise entry.mistake(f"can only be {shown} without --backend tensorrt_llm")

    def _overridden(self, role: Role | None) -> dict[str, Any]:
        replaced = {name for flag in self._flags for name in _REPLACED_BY_FLAG.get(flag, ())}
        return {name: value for name, value in self._values[role].items() if name not in replaced} | self._flags

    def _fit_urls(self, cluster: dict[str, Any]) -> None:
        for role in _ROLES:
            if urls := cluster.get(name := f"{role}_urls"):
                cluster.setdefault(role, len(urls))
                cluster[name] = urls = urls[: self._flags.get(role)]  # fewer workers take the first of them
                # TensorRT-LLM has no gRPC door, so its files are free to give that port to a worker.
                if any(url.endswith(f":{RouterConfig.grpc_port}") for url in urls):
                    cluster.setdefault("grpc_port", 0)

    @contextmanager
    def _naming_keys(self, *roles: Role | None) -> Iterator[None]:
        """An `OptionError` speaks of flags. Where the file set an option, say its key and line instead."""
        try:
            yield
        except OptionError as error:
            written = {
                f"--{name.replace('_', '-')}": entry
                for (role, name), entry in self._entries.items()
                if role in roles and name not in self._flags
            }
            flag = re.compile(r"--[a-z-]+")
            if not (named := [written[each] for each in flag.findall(str(error)) if each in written]):
                raise
            problem = flag.sub(lambda each: written[each[0]].key if each[0] in written else each[0], str(error))
            raise Mistake(named[0].line, problem) from None


def _build(kind: Any, values: dict[str, Any], **parts: Any) -> Any:
    return kind(**{name: values[name] for name in keys.options_of(kind) if name in values}, **parts)


def _merge(arguments: dict[str, Any], more: dict[str, Any], entry: Entry) -> None:
    for key, value in more.items():
        if isinstance(arguments.setdefault(key, value), dict) and isinstance(value, dict):
            _merge(arguments[key], value, entry)
        elif arguments[key] != value:
            raise entry.mistake(f"disagrees with an earlier {key}")


def _locate_model(name: str, folder: Path) -> str:
    """A folder is relative to the file. Anything else is a name on the hub."""
    if name.startswith((".", "~")) or os.path.isdir(folder / name):
        return os.path.abspath(folder / os.path.expanduser(name))
    return name


def _nearest(key: str) -> str:
    """Also for a key that is under the wrong parent, or under none."""
    leaf = key.rpartition(".")[2]

    def likeness(known: str) -> float:
        return difflib.SequenceMatcher(None, key, known).ratio() + (leaf == known.rpartition(".")[2])

    return max((known for known in (*keys.KNOWN, *sorted(keys.PARENTS)) if known != key), key=likeness)


def _is_slip(key: str) -> bool:
    """Whether a key is a letter or two away from one of Baton's, and so was hardly meant for TensorRT-LLM."""
    nearest = _nearest(key)
    return key not in keys.KNOWN and sum(change[0] != " " for change in difflib.ndiff(key, nearest)) <= 2
