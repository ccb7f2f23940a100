"""Reading an adapter as its trainer saved or sent it, checking it, and putting its factors into the store."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from baton.deploy.deployment import Deployment
from baton.deploy.staging import StoredAdapter, WeightSet, files_in, read_tensors, store_adapter
from baton.errors import InvalidRequestError, StartupError
from baton.models import peft
from baton.models.source import Source
from baton.router.chat.template import ChatTemplate
from baton.router.intake.model_files import read_tokenizers_template
from baton.transport.members import AdapterTemplate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdapterReader:
    """Its methods block. An adapter may carry copies of the model's tensors, and those must equal `weights`."""

    deployment: Deployment
    weights: WeightSet

    def from_path(self, path: str) -> StoredAdapter:
        """Read a folder, or a name on the hub."""
        config, file = peft.find_adapter(path)
        return self.from_tensors(config, read_tensors((file,)), self._chat_template_of(path))

    def from_tensors(
        self,
        config: dict[str, Any],
        tensors: Iterable[tuple[str, np.ndarray]],
        chat_template: AdapterTemplate | None = None,
    ) -> StoredAdapter:
        model = self.deployment.model
        store = self.deployment.store
        changes = peft.read_changes(
            config,
            tensors,
            model.architecture,
            max_rank=self.deployment.config.engine.max_lora_rank,
            weight_files=self.weights.files(model.weight_files, lambda key: files_in(store / key)),
        )
        if changes.tower_tensor:
            logger.warning(
                "the adapter's %.200s changes the vision tower, so it serves only text", changes.tower_tensor
            )
        return replace(store_adapter(changes.factors, store, chat_template), tower_tensor=changes.tower_tensor)

    def _chat_template_of(self, path: str) -> AdapterTemplate | None:
        """A trainer saves the tokenizer beside an adapter, with the template that the adapter was trained on.

        A mere copy of the model's template and end token does not count, so `--chat-template` still replaces it.
        """
        model = self.deployment.model
        try:
            own = _template_in(Source.pin(path, first_file=peft.CONFIG_FILE))
            if own is None:
                return None
            of_model = _template_in(Source(model.name, model.commit))
            if of_model and own.source == of_model.source and own.eos_token in (None, of_model.eos_token):
                return None
            ChatTemplate(own.source, {})  # a broken one is refused here, and not at each request
        except StartupError as error:
            raise InvalidRequestError(f"cannot use the chat template of adapter {path!r:.200}: {error}") from None
        return own


def _template_in(files: Source) -> AdapterTemplate | None:
    found = read_tokenizers_template(files)
    return AdapterTemplate(found.default, found.special_tokens.get("eos_token")) if found else None
