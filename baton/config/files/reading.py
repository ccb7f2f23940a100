"""A cluster's settings, from a YAML file and the flags that override it.

A key at the top is for the whole cluster. One under `context_servers` or `generation_servers` is for that role.
"""

import difflib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from baton.config import keys
from baton.config.cluster import ClusterConfig, Role, RouterConfig
from baton.config.files.document import Entry, Mistake, read_document
from baton.config.files.migration import Migration
from baton.config.findings import Findings
from baton.config.options import OptionError
from baton.config.vllm.reading import Reading, read_key
from baton.errors import StartupError

logger = logging.getLogger(__name__)

_FLAG = re.compile(r"--[a-z-]+")
_ROLES = tuple(keys.GROUPS.values())
_FRACTIONS = "kv_memory_fraction", "free_gpu_memory_fraction"
_REPLACED_BY_FLAG = {  # a flag also overrides the file's other ways to say the same thing
    "routing": ("context_routing", "generation_routing"),
    "kv_blocks": _FRACTIONS,
    "kv_memory_fraction": ("kv_blocks",),
    "free_gpu_memory_fraction": ("kv_blocks", "gpu_memory_utilization"),
    "gpu_memory_utilization": ("free_gpu_memory_fraction",),
}


def load_config(path: Path | None, flags: dict[str, Any]) -> ClusterConfig:
    """`flags` holds the options that were given, by name. Raises a `StartupError` that names each bad key's line."""
    findings = Findings()
    config = read_config(path, flags, findings)
    if findings.problems:
        first, *others = findings.problems
        raise StartupError("; ".join([first, *(each.removeprefix(f"{path}, ") for each in others)]))
    for note in findings.notes:
        logger.warning("%s", note)
    assert config
    return config


def read_config(path: Path | None, flags: dict[str, Any], findings: Findings) -> ClusterConfig | None:
    """Add every mistake to `findings`, and return the config without the options that are wrong.

    The caller can then go on to look for other problems. Returns None if too much is wrong for that.
    """
    if unknown := flags.keys() - keys.OPTIONS.keys():
        raise TypeError(f"not options: {sorted(unknown)}")
    settings = _Settings(path.parent if path else Path(), flags, findings)
    config = None
    try:
        if path:
            settings.take(read_document(path.read_bytes()))
    except OSError as error:
        findings.refuse(f"cannot read {path}: {error.strerror}")
    except Mistake as mistake:
        settings.mistakes.append(mistake)
    else:
        config = settings.build_what_is_right()
    for each in sorted(settings.mistakes, key=lambda mistake: mistake.line):
        findings.refuse(f"{path}, {each}")
    return config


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

    def __init__(self, folder: Path, flags: dict[str, Any], findings: Findings) -> None:
        self.mistakes: list[Mistake] = []
        self._folder = folder
        self._flags = dict(flags)
        self._findings = findings
        self._values: dict[Role | None, dict[str, Any]] = {role: {} for role in (None, *_ROLES)}
        self._entries: dict[tuple[Role | None, str], Entry] = {}

    def take(self, entries: list[Entry]) -> None:
        migration = Migration(entries)
        entries = migration.current_entries(entries, self._findings)
        groups = {keys.GROUPS[entry.names[0]]: entry for entry in entries if entry.names[0] in keys.GROUPS}
        top = [entry for entry in entries if entry not in groups.values()]
        for role in _ROLES:
            own = top + (groups[role].children() if role in groups else [])
            for entry in sorted(own, key=lambda each: each.names[-1] != "backend"):  # it decides what other keys mean
                self._take(role, entry)
            self._values[role] = migration.current_engine(self._values[role], self._flags)

    def build_what_is_right(self) -> ClusterConfig | None:
        """A config refuses only its first wrong option. So this leaves that option out, and tries again."""
        left_out: set[str] = set()
        while True:
            try:
                return self._build()
            except _Refused as refused:
                named = [name.replace("-", "_")[2:] for name in _FLAG.findall(str(refused.error))]
                if left_out.isdisjoint(named):  # otherwise it only follows from a mistake that is known
                    self._report(refused.error, refused.roles)
                given = (self._flags, *self._values.values())
                name = next((name for name in named if any(name in each for each in given)), None)
                if name is None:
                    return None
                left_out.add(name)
                for each in given:
                    each.pop(name, None)

    def _build(self) -> ClusterConfig:
        """`engine` is the generation workers'."""
        cluster = self._overridden(None)
        self._fit_urls(cluster)
        if cluster.get("port") == RouterConfig.grpc_port and "grpc_port" not in cluster:
            cluster["grpc_port"] = 0
            self._findings.note(f"--port {RouterConfig.grpc_port}", "gRPC takes a free port in its place")
        context = generation = self._engine("generation")
        # Without context workers or settings of their own, any that are added later must still fit.
        sources = [entry.names[0] for (role, _), entry in self._entries.items() if role == "context"]
        if cluster.get("context") != 0 or "context_servers" in sources:
            context = self._engine("context")
        with _refused_for(None, *_ROLES):
            sections = {name: _build(kind, cluster) for name, kind in keys.SECTIONS.items() if name != "engine"}
            differing = None if context == generation else context
            has_counts = any(role in cluster for role in _ROLES)
            parts = {"engine": generation, "context_engine": differing, "counts_were_given": has_counts}
            config: ClusterConfig = _build(ClusterConfig, cluster, **parts, **sections)
        return config

    def _engine(self, role: Role) -> Any:
        with _refused_for(role):
            return _build(keys.SECTIONS["engine"], self._overridden(role))

    def _take(self, role: Role, entry: Entry) -> None:
        in_group = keys.is_in_group(entry)
        key = ".".join(entry.names[in_group:])
        native = (self._values[role] | self._flags).get("backend") != "tensorrt_llm"
        name = (keys.RENAMED | (keys.NATIVE_RENAMED if native else {})).get(key, key)
        try:
            if native and key in keys.NATIVE_FIXED:
                self._check_fixed(entry, keys.NATIVE_FIXED[key])
            elif (native or name in keys.OPTIONS) and (reading := read_key(name, entry)):
                self._take_reading(role, reading, entry)
            elif key in keys.PARENTS:
                for child in entry.children():
                    self._take(role, child)
            elif key in keys.OF_ROLE:
                self._set(None, keys.OF_ROLE[key].format(role=role), entry)
            elif name in keys.OPTIONS:
                self._take_option(role, name, entry)
            elif native and key in keys.NATIVE_DISABLING:
                if entry.read(bool, self._folder):
                    self._keep(role, keys.NATIVE_DISABLING[key], False, entry)
            elif native or key.partition(".")[0] in keys.NOT_FOR_ENGINES or _is_slip(key):
                raise entry.mistake(f"is not a key of Baton's; the nearest is {_nearest(key)}")
            else:
                self._pass_on(role, entry, entry.keys[in_group:], entry.as_written())
        except Mistake as mistake:
            self.mistakes.append(mistake)

    def _take_option(self, role: Role, name: str, entry: Entry) -> None:
        if name in keys.ENGINE_OPTIONS:
            self._set(role, name, entry)
        elif keys.is_in_group(entry) and name not in keys.SHARED:
            raise entry.mistake("is for the whole cluster: move it to the top level")
        else:
            self._set(None, name, entry)

    def _take_reading(self, role: Role, reading: Reading, entry: Entry) -> None:
        self._findings.has_vllm_flags = True
        self.mistakes += map(entry.mistake, reading.problems)
        if reading.note:
            self._findings.note(entry.key, reading.note)
        if reading.stored_format and "quantization" not in self._flags:
            self._findings.stored_format = reading.stored_format
        for name, text in reading.options.items():
            self._take_option(role, name, entry.with_text(text))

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

    def _report(self, error: OptionError, roles: tuple[Role | None, ...]) -> None:
        """An `OptionError` speaks of flags. Where the file set an option, say its key and line instead."""
        written = {
            f"--{name.replace('_', '-')}": entry
            for (role, name), entry in self._entries.items()
            if role in roles and name not in self._flags
        }
        if named := [written[each] for each in _FLAG.findall(str(error)) if each in written]:
            problem = _FLAG.sub(lambda each: written[each[0]].key if each[0] in written else each[0], str(error))
            self.mistakes.append(Mistake(named[0].line, problem))
        else:
            self._findings.refuse(str(error))


class _Refused(Exception):
    """A config refused an option while it was built from the values of `roles`."""

    def __init__(self, error: OptionError, roles: tuple[Role | None, ...]) -> None:
        self.error = error
        self.roles = roles


@contextmanager
def _refused_for(*roles: Role | None) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise _Refused(error, roles) from None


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
