"""The options of a restart: turning a config into the JSON that carries them, and applying that to another."""

from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal, get_origin

from baton.config import keys
from baton.config.arithmetic import KV_OPTIONS
from baton.config.cluster import ClusterConfig
from baton.config.options import OptionError, without_none
from baton.errors import InvalidRequestError

_OF_CONTEXT = "context_servers"
_SIZES = "context", "generation"
# A restart cannot change these, because its old and new processes serve side by side.
_FIXED = (
    *("model", "revision", "name", "routers", "context_urls", "generation_urls", "host", "port", "grpc_port"),
    *("device", "max_model_len", "lora_modules", "state_dir"),
    *KV_OPTIONS,
    *keys.options_of(keys.SECTIONS["access"]),
)


def options_in(config: ClusterConfig) -> dict[str, Any]:
    """Return every option of `config` by its name, but for the numbers of workers."""
    sections = [config, *(getattr(config, name) for name in keys.SECTIONS)]
    options = reduce(dict.__or__, map(_values, sections))
    return {name: options[name] for name in options if name not in _SIZES} | {
        _OF_CONTEXT: _values(config.engine_of("context"))
    }


def options_for_restart(config: ClusterConfig) -> dict[str, Any]:
    """Return the options of a restart from a file's config.

    An option that cannot change is left out unless the file sets it, since the cluster may have got it from a flag.
    """

    def given(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name not in _FIXED or value != defaults[name]}

    options = options_in(config)
    defaults = options_in(ClusterConfig())
    return given(options, defaults) | {_OF_CONTEXT: given(options[_OF_CONTEXT], defaults)}


def with_options(config: ClusterConfig, options: dict[str, Any]) -> ClusterConfig:
    """Return `config` with the options of a restart. Refuse those that a restart cannot change."""
    options = dict(options)
    own = options.pop(_OF_CONTEXT, {})
    if not isinstance(own, dict):
        raise InvalidRequestError(f"{_OF_CONTEXT} must hold options")
    if unknown := (options.keys() - keys.OPTIONS.keys()) | (own.keys() - keys.ENGINE_OPTIONS):
        raise InvalidRequestError(f"there is no option {', '.join(map(repr, sorted(unknown))):.200}")
    if options.keys() & _SIZES:
        raise InvalidRequestError("a restart keeps the numbers of workers: use `baton scale`")
    try:
        sections = {name: _changed(getattr(config, name), options) for name in keys.SECTIONS}
        context = _changed(config.engine_of("context"), options | own)
        cluster: ClusterConfig = _changed(config, options)
        return replace(cluster, context_engine=None if context == sections["engine"] else context, **sections)
    except OptionError as error:
        raise InvalidRequestError(str(error)) from None


def _values(section: Any) -> dict[str, Any]:
    return {name: getattr(section, name) for name in keys.options_of(type(section))}


def _changed(section: Any, options: dict[str, Any]) -> Any:
    kinds = keys.options_of(type(section))
    values = {name: _typed(name, options[name], kinds[name]) for name in kinds if name in options}
    for name, value in values.items():
        if name in _FIXED and value != getattr(section, name):
            raise OptionError(name, "cannot change in a restart: start a new cluster")
    return replace(section, **values)


def _typed(name: str, value: Any, kind: Any) -> Any:
    """Turn a value of JSON into the option's type, or refuse it."""
    plain = without_none(kind)
    container = get_origin(plain)
    if value is None and plain is not kind:
        return None
    if container is tuple:
        items = [value] if isinstance(value, str) else [] if value is None else value
        if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
            if not items and plain is not kind:  # an empty list must not turn access off
                raise OptionError(name, "has no value")
            return tuple(items)
        raise OptionError(name, "must be a string, or a list of strings")
    if plain is Path and isinstance(value, str | Path):
        return Path(value)
    wanted = str if container is Literal else container or plain
    if type(value) is wanted or (wanted is float and type(value) is int):
        return value
    raise OptionError(name, f"cannot be {value!r:.100}")
