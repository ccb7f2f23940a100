"""How the router turns what clients send into requests."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.config.options import OptionError, check_options, option


@dataclass(frozen=True)
class IntakeConfig:
    served_model_name: str | None = option(None, "API", "The model's name for clients.")
    chat_template: Path | None = option(None, "API", "A Jinja file, in place of the model's chat template.")
    generation_config: str = option(
        "none", "API", "Sampling defaults: none for OpenAI's, auto for the model's, or a generation_config.json."
    )
    sampling_profiles: dict[str, Any] | None = option(
        None, "API", "By name, the only sampling settings that requests may have.", flag=False
    )

    def __post_init__(self) -> None:
        check_options(self)
        for name in ("served_model_name", "generation_config"):
            if getattr(self, name) == "":
                raise OptionError(name, "is empty")
        if self.sampling_profiles is not None and self.generation_config != "none":
            raise OptionError("generation_config", "cannot go with sampling_profiles, which never default")
