"""How the router turns what clients send into requests."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton import checks
from baton.checks import MAX_TEMPLATE_KWARGS_LENGTH
from baton.config.options import OptionError, check_options, option
from baton.errors import InvalidRequestError


@dataclass(frozen=True)
class IntakeConfig:
    served_model_name: tuple[str, ...] = option((), "API", "The model's names for clients. Replies have the first.")
    chat_template: Path | None = option(None, "API", "A Jinja file, in place of the model's chat template.")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "API", "Variables for the chat template, as JSON. A request's own chat_template_kwargs win."
    )
    generation_config: str | None = option(
        None,
        "API",
        "Sampling defaults: by default the model's, without its length. auto takes that too, none takes OpenAI's, "
        "and a path names another generation_config.json.",
    )
    sampling_profiles: dict[str, Any] | None = option(
        None, "API", "By name, the only sampling settings that requests may have.", flag=False
    )

    def __post_init__(self) -> None:
        check_options(self)
        self._normalize_names()
        self._check_template_kwargs()
        if self.generation_config == "":
            raise OptionError("generation_config", "is empty")
        if self.sampling_profiles is not None and self.generation_config not in (None, "none"):
            raise OptionError("generation_config", "cannot go with sampling_profiles, which never default")

    def _normalize_names(self) -> None:
        """Make a tuple of the model's names. Callers in Python may give one name alone, or a list."""
        given: Any = self.served_model_name
        names = [given] if isinstance(given, str) else given or ()
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise OptionError("served_model_name", f"must be a name or a list of names, not {given!r:.100}")
        if "" in names:
            raise OptionError("served_model_name", "is empty")
        object.__setattr__(self, "served_model_name", tuple(dict.fromkeys(names)))

    def _check_template_kwargs(self) -> None:
        if self.default_chat_template_kwargs is None:
            return
        try:
            kwargs = checks.json_object(MAX_TEMPLATE_KWARGS_LENGTH)("", self.default_chat_template_kwargs)
        except InvalidRequestError as error:
            raise OptionError("default_chat_template_kwargs", str(error).strip()) from None
        object.__setattr__(self, "default_chat_template_kwargs", kwargs)
