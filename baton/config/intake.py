"""How the router turns what clients send into requests."""

from dataclasses import dataclass

from baton.config.options import check_options, option


@dataclass(frozen=True)
class IntakeConfig:
    served_model_name: str | None = option(None, "API", "The model's name for clients.")

    def __post_init__(self) -> None:
        check_options(self)
