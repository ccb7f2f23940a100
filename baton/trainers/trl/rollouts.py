"""The function that TRL calls for a batch of rollouts. It also keeps the cluster's weights equal to the policy's."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from baton.admin import Admin
from baton.client import DEFAULT_ADDRESS, Client
from baton.errors import InvalidRequestError
from baton.trainers import exact
from baton.trainers.rollouts import ADAPTER_NAME, check_version, roll_out, seed_of
from baton.trainers.trl import settings
from baton.trainers.trl.loss import Loss

Turns = tuple[list[list[int]], list[list[float]]]  # each prompt's new token ids, and their logprobs


class Rollouts:
    """Owns one training process's connections to the cluster. TRL calls it, and passes the trainer.

    At a run's first call it attaches itself to that trainer. It pushes the policy before a step's first rollouts, and
    when training ends. The policy is the model's weights, or its adapter if PEFT trains one.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, api_key: str | None = None, admin_key: str | None = None
    ) -> None:
        self._client = Client(address, api_key)
        self._admin = Admin(address, admin_key)
        self._trainer: Any = None
        self._step: int | None = None  # the cluster has this step's policy
        self._weights_version: str | None = None  # the cluster's name for that policy's weights
        self._num_batches: Counter[bool] = Counter()  # it counts that step's batches for training, and the others

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL repeats each prompt as often as it wants a rollout of it."""
        settings.check_supported(prompts, trainer)
        if trainer is not self._trainer or self._step is None:
            self._attach(trainer)
        if self._step != trainer.state.global_step:
            self._push(trainer.state.global_step)
            self._step = trainer.state.global_step
            self._num_batches.clear()
        prompt_ids = trainer._tokenize_prompts(prompts)[0]  # this renders the tools too, and each environment's own
        completion_ids, logprobs = self._sample(prompt_ids)
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}

    def close(self) -> None:
        self._client.close()
        self._admin.close()

    def _attach(self, trainer: Any) -> None:
        if exact.is_patched(trainer.model):
            settings.check_exact(trainer)
            exact.check(trainer.model, self._client)
        loss = Loss(trainer, corrects=settings.can_correct(trainer))
        trainer._compute_loss = loss.compute
        trainer._get_per_token_logps_and_entropies = loss.score
        trainer._generate_single_turn = self._sample_after_tools
        trainer.remove_callback(_RunCallback)  # an earlier run may have left one
        trainer.add_callback(_RunCallback(on_begin=self._forget_step, on_end=self._push_last))
        self._trainer = trainer
        self._forget_step()

    def _forget_step(self) -> None:
        """Make the next call attach and push again. A new run may have other weights, or a patch that is new."""
        self._step = None

    def _push_last(self) -> None:
        state = self._trainer.state
        has_loaded_best = self._trainer.args.load_best_model_at_end and state.best_model_checkpoint is not None
        self._push(state.best_global_step if has_loaded_best else state.global_step)

    def _push(self, step: int) -> None:
        accelerator = self._trainer.accelerator
        # Every process helps to gather a sharded model.
        tensors = accelerator.get_state_dict(self._trainer.model_wrapped)
        if accelerator.is_main_process and self._has_adapter:
            policy = accelerator.unwrap_model(self._trainer.model)
            name = policy.active_adapter
            if self._step is None and self._client.model_info().weights_version != "0":
                # An earlier job has replaced the weights that the cluster loaded, and so the adapter's base.
                self._admin.update_weights({key: each for key, each in tensors.items() if ".lora_" not in key}, "base")
            own = {key: tensor for key, tensor in tensors.items() if f".{name}." in key}
            self._admin.load_lora_adapter(ADAPTER_NAME, own, policy.peft_config[name], replace=True)
        elif accelerator.is_main_process:
            self._admin.update_weights(tensors, f"step-{step}")
        accelerator.wait_for_everyone()
        self._weights_version = self._client.model_info().weights_version

    @property
    def _has_adapter(self) -> bool:
        return hasattr(self._trainer.accelerator.unwrap_model(self._trainer.model), "peft_config")

    def _sample(self, prompt_ids: list[list[int]]) -> Turns:
        trainer = self._trainer
        # Evaluation has its own seeds, so that neither evaluating nor resuming changes what training draws.
        is_training = trainer.model.training
        self._num_batches[is_training] += 1
        place = trainer.args.seed, self._step, self._num_batches[is_training], trainer.accelerator.process_index
        stream = () if is_training else ("evaluation",)
        params = settings.sampling_params(trainer)
        seeded = [params.unchecked(seed=seed_of(*stream, *place, index)) for index in range(len(prompt_ids))]
        replies = roll_out(self._client, prompt_ids, seeded, ADAPTER_NAME if self._has_adapter else None)
        for reply in replies:
            check_version(reply.usage, self._weights_version)
        outputs = [reply.outputs[0] for reply in replies]
        return [each.token_ids for each in outputs], [each.logprobs for each in outputs]

    def _sample_after_tools(
        self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> tuple[list[list[int]], list[list[float]], None]:
        """Sample the next turn of the rollouts that have called a tool. TRL would use the model's own `generate`.

        TRL runs the tools, masks their results, and cuts the turn to what `max_completion_length` leaves. It does not
        know the cluster's context, so a rollout that fills the context gets an empty turn here, which ends it.
        """
        if images and any(images):
            raise InvalidRequestError("Baton's rollouts do not support tools that return images")
        max_model_len = self._client.model_info().max_model_len
        fitting = [index for index, ids in enumerate(prompt_ids) if len(ids) < max_model_len]
        token_ids: list[list[int]] = [[] for _ in prompt_ids]
        logprobs: list[list[float]] = [[] for _ in prompt_ids]
        new_ids, new_logprobs = self._sample([prompt_ids[index] for index in fitting])
        for position, index in enumerate(fitting):
            token_ids[index] = new_ids[position]
            logprobs[index] = new_logprobs[position]
        return token_ids, logprobs, None


class _RunCallback(TrainerCallback):  # type: ignore[misc]
    """Tells `Rollouts` when a call of `train` begins and ends."""

    def __init__(self, on_begin: Callable[[], None], on_end: Callable[[], None]) -> None:
        self._on_begin = on_begin
        self._on_end = on_end

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._on_begin()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._on_end()
