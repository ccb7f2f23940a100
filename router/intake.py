"""From what a client sends to a request. Both front doors come through here."""

import asyncio
from dataclasses import dataclass
from typing import Any

from baton.config import IntakeConfig
from baton.errors import NotFoundError
from baton.model import ModelDescription
from baton.params import SamplingParams
from baton.requests import ModelInfo, Request, build_request
from baton.text import Tokenizer

_LONG_PROMPT = 4096  # characters or ids; a longer one is handled off the event loop


@dataclass(frozen=True)
class IntakeSetup:
    """All that the launcher reads from files for the routers, which may run on other machines."""

    name: str

    @classmethod
    def read(cls, config: IntakeConfig, model: ModelDescription) -> "IntakeSetup":
        return cls(config.served_model_name or model.name)

    def describe(self) -> list[str]:
        """Lines for the operator, at start."""
        return []


class Intake:
    def __init__(self, setup: IntakeSetup, model: ModelDescription, max_model_len: int) -> None:
        self.info = ModelInfo(setup.name, model.architecture.vocab_size, max_model_len, model.end_ids)
        self.tokenizer = Tokenizer(model.tokenizer_json)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.info.model):
            raise NotFoundError(f"model {name!r:.200} is not served here; {self.info.model!r} is")

    async def build(self, prompt: Any, params: SamplingParams, streaming: bool) -> Request:
        arguments = prompt, params, self.info, self.tokenizer, streaming
        if isinstance(prompt, str | list) and len(prompt) > _LONG_PROMPT:
            return await asyncio.to_thread(build_request, *arguments)
        await asyncio.sleep(0)  # a call can list many prompts, and streams must go on between them
        return build_request(*arguments)
