"""Give verl's actor Baton's arithmetic: set `actor_rollout_ref.model.external_lib=baton.trainers.verl.actor`.

Importing this module puts `ExactEngine` in front of verl's FSDP2 engine. verl builds that engine before its rollout,
and only the rollout knows the cluster. So the actor is patched when the rollout of its process connects. By then, the
first FSDP would have flattened the parameters that the patch looks for, so only FSDP2 is covered.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch
from verl.utils.device import get_vendor
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

from baton.client import Client
from baton.errors import InvalidRequestError
from baton.trainers import exact
from baton.trainers.rollouts import refuse_inexact
from baton.trainers.verl import backend
from baton.trainers.verl.settings import Settings

_actors: "WeakSet[ExactEngine]" = WeakSet()  # this process's actors, which wait for their rollout to connect


class ExactEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    """verl's FSDP engine, whose logprobs equal the cluster's. A separate reference model keeps verl's arithmetic."""

    def initialize(self) -> None:
        if self._is_actor:
            self._refuse_other_arithmetic()
            _actors.add(self)
        super().initialize()

    @property
    def _is_actor(self) -> bool:
        return not self.engine_config.forward_only

    def _refuse_other_arithmetic(self) -> None:
        refuse_inexact(
            {
                "model.use_fused_kernels": self.model_config.use_fused_kernels,
                "model.use_liger": self.model_config.use_liger,
                "model.lora.merge": self.model_config.lora.get("merge"),
                "ulysses_sequence_parallel_size above 1": self.engine_config.ulysses_sequence_parallel_size > 1,
            }
        )

    def match(self, client: Client) -> None:
        """Take the cluster's arithmetic, and refuse a cluster that still computes differently."""
        info = client.model_info()
        options: dict[str, Any] = {name: info.arithmetic[name] for name in ("compute_dtype", "kv_dtype")}
        exact.patch(self.module, max_model_len=info.max_model_len, **options)
        exact.check(self.module, client)

    def prepare_model_outputs(self, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any) -> Any:
        """Replace verl's logprobs, because torch's log-softmax differs from the sampler's in its last bits."""
        results = super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        if not self._is_actor or "log_probs" not in results:
            return results
        if not exact.is_patched(self.module):
            raise InvalidRequestError(f"{__name__} needs rollout.name=baton, and the rollout in the actor's process")
        temperature, *others = torch.as_tensor(micro_batch["temperature"]).unique().tolist()
        refuse_inexact({"a temperature for each sample": others})
        token_ids = micro_batch["input_ids"]  # [sequences, each one's own length]
        logits = _without_padding(output.logits, token_ids.offsets().diff())
        logprobs = exact.logprobs_from_logits(logits, token_ids.values().roll(-1), temperature)
        return results | {"log_probs": torch.nested.nested_tensor_from_jagged(logprobs, token_ids.offsets())}

    def get_per_tensor_param(self, *args: Any, **kwargs: Any) -> tuple[Iterator[tuple[str, torch.Tensor]], Any]:
        """Give the cluster the values that the actor computes with, which FSDP's mixed precision has rounded."""
        tensors, peft_config = super().get_per_tensor_param(*args, **kwargs)
        buffers = tuple({f".{name.rpartition('.')[2]}" for name, _ in self.module.named_buffers()})  # FSDP rounds none
        dtype = self._autocast_dtype  # verl's name for the `param_dtype` of its mixed precision
        return ((name, each if name.endswith(buffers) else each.to(dtype)) for name, each in tensors), peft_config


def _without_padding(logits: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Return [tokens, vocabulary]. verl packs all sequences into one row, or else pads each on its right."""
    if len(logits) == 1:
        return logits[0, : int(lengths.sum())]
    return logits[torch.arange(logits.shape[1], device=logits.device) < lengths[:, None]]


def _match_actors(config: Any, settings: Settings, client: Client) -> None:
    is_raw = settings.logprobs_mode == "raw"
    has_adapter = any(actor.model_config.lora_rank for actor in _actors)
    refuse_inexact(
        {
            "an actor.strategy other than fsdp2": not _actors,
            # The actor divides by the temperature, and applies no filter.
            "rollout.top_k": not is_raw and config.top_k > 0,
            "rollout.top_p": not is_raw and config.top_p < 1,
            "rollout.logprobs_mode=raw_logprobs and a temperature": is_raw and config.temperature != 1,
            # The cluster would keep its own weights, which the actor may have rounded.
            f"an adapter and rollout.load_format={config.load_format}": has_adapter
            and "dummy" not in config.load_format,
        }
    )
    for actor in _actors:
        actor.match(client)


# verl prefers an engine that is registered for the device's vendor to its own, which names no vendor.
EngineRegistry.register("language_model", "fsdp2", device=["cuda", "cpu"], vendor=get_vendor())(ExactEngine)
backend.ON_CONNECT.append(_match_actors)
