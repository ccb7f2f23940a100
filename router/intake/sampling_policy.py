"""What the server does with the sampling settings that a request left open: defaults, or pinned profiles."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from baton import checks
from baton.errors import InvalidRequestError, StartupError
from baton.params import CHECKS, SERVER_DEFAULTS, SamplingParams
from baton.requests.builder import check_vocabulary

PINNED = ("temperature", "top_p", "top_k", "stop_token_ids")

_OFF = {"top_p": 1.0, "top_k": 0, "stop_token_ids": ()}  # what null means in a profile
# These are the keys of a generation_config.json that Baton takes, each with the name of its setting.
_FROM_FILE = {name: name for name in SERVER_DEFAULTS} | {"max_new_tokens": "max_tokens"}
_NO_SAMPLING = {"do_sample", "transformers_version", "use_cache", "output_attentions", "output_hidden_states"}

Values = dict[str, Any]


def _normal(name: str, value: Any) -> Any:
    """Give values that mean the same one form, so that they compare equal."""
    if name == "top_k":
        return max(value, 0)  # both -1 and 0 turn it off
    if name == "stop_token_ids":
        return tuple(sorted(set(value)))
    return value


def _spell(values: Values) -> str:
    return ", ".join(f"{name} {list(each) if isinstance(each, tuple) else each}" for name, each in values.items())


@dataclass(frozen=True)
class Defaults:
    """The server's own defaults, for `SamplingParams.with_defaults`."""

    values: Values = field(default_factory=dict)
    unused: tuple[str, ...] = ()  # keys of the file that Baton has no default for
    faults: tuple[str, ...] = ()  # what is wrong with the values that were left out

    @classmethod
    def of_model(cls, content: Any) -> "Defaults":
        """Read the model's own generation_config.json, which the operator has not asked for by name.

        A value that no request could have is left out and reported, since the operator may be unable to mend the file.
        The length is left out too: it is often that of an example, and would cut replies short.
        """
        given = dict(content) if isinstance(content, Mapping) else {}
        given.pop("max_new_tokens", None)
        given.pop("max_length", None)
        faults = []
        for key, check in {**{name: CHECKS[name] for name in SERVER_DEFAULTS}, "do_sample": checks.boolean}.items():
            try:
                if given.get(key) is not None:
                    check(key, given[key])
            except InvalidRequestError as error:
                faults.append(str(error))
                del given[key]
        return replace(cls.parse(given, "generation_config.json"), faults=tuple(faults))

    @classmethod
    def parse(cls, content: Any, source: str) -> "Defaults":
        """Read the content of a generation_config.json. `source` names the file in an error."""
        try:
            given = checks.mapping("its content", content)
            values = {name: CHECKS[name](key, given[key]) for key, name in _FROM_FILE.items() if key in given}
            if not checks.boolean("do_sample", given.get("do_sample", True)):
                values["temperature"] = 0.0
        except InvalidRequestError as error:
            raise StartupError(f"{source}: {error}") from None
        others = [key for key in given if key not in _FROM_FILE and key not in _NO_SAMPLING]
        return cls(values, tuple(key for key in others if not key.startswith("_") and not key.endswith("token_id")))

    def settings(self) -> Any:
        """Return all that decides a request's sampling, as JSON."""
        return SERVER_DEFAULTS | self.values

    def describe(self) -> list[str]:
        unused = [f"not taken from the generation config: {', '.join(self.unused)}"] if self.unused else []
        faults = [f"not taken from the generation config: {fault}" for fault in self.faults]
        return [f"sampling defaults  {_spell(SERVER_DEFAULTS | self.values)}", *unused, *faults]


@dataclass(frozen=True)
class Profiles:
    """The only sampling settings that requests may have. A request takes the first profile that agrees with it."""

    by_name: dict[str, Values]

    @classmethod
    def parse(cls, content: Any, vocab_size: int) -> "Profiles":
        try:
            if not isinstance(content, Mapping) or not content:
                raise checks.refuse("sampling_profiles", "one or more named profiles", content)
            return cls(
                {str(key): _profile(f"sampling_profiles.{key}", each, vocab_size) for key, each in content.items()}
            )
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None

    def apply(self, params: SamplingParams) -> SamplingParams:
        if params.use_beam_search:
            raise InvalidRequestError("use_beam_search matches no sampling profile, because beams are not sampled")
        given = {name: _normal(name, getattr(params, name)) for name in PINNED if params.is_set(name)}
        for profile in self.by_name.values():
            if given.items() <= profile.items():
                return params.with_defaults({}).unchecked(**profile)
        known = "; ".join(f"{name} has {_spell(profile)}" for name, profile in self.by_name.items())
        raise InvalidRequestError(f"a request with {_spell(given)} matches no sampling profile: {known}")

    def settings(self) -> Any:
        """Return all that decides a request's sampling, as JSON. The order counts, and the names do not."""
        return list(self.by_name.values())

    def describe(self) -> list[str]:
        return [f"sampling profile {name}  {_spell(profile)}" for name, profile in self.by_name.items()]


def _profile(name: str, content: Any, vocab_size: int) -> Values:
    if not isinstance(content, Mapping):
        raise checks.refuse(name, f"an object with {', '.join(PINNED)}", content)
    if unknown := [key for key in content if key not in PINNED]:
        raise InvalidRequestError(f"{name} has the unknown key {unknown[0]!r}; a profile has {', '.join(PINNED)}")
    if missing := [key for key in PINNED if key not in content]:
        raise InvalidRequestError(f"{name} lacks {', '.join(missing)}; a profile never defaults, so write null for off")
    given = _OFF | checks.mapping(name, content)
    profile = {key: _normal(key, CHECKS[key](f"{name}.{key}", given.get(key))) for key in PINNED}
    check_vocabulary(f"{name}.stop_token_ids", profile["stop_token_ids"], vocab_size)
    return profile
