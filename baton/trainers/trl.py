"""Rollouts for TRL's `GRPOTrainer`: `GRPOTrainer(..., rollout_func=Rollouts(llm.grpc_address))`."""

from typing import Any

from baton.admin import Admin
from baton.client import DEFAULT_ADDRESS, Client
from baton.errors import InvalidRequestError
from baton.params import SamplingParams
from baton.trainers.rollouts import roll_out, seed_of

ADAPTER_NAME = "policy"


class Rollouts:
    """Before a step's first rollouts, it pushes the policy: its weights, or its adapter if PEFT trains one."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, api_key: str | None = None, admin_key: str | None = None
    ) -> None:
        self._client = Client(address, api_key)
        self._admin = Admin(address, admin_key)
        self._step: int | None = None  # whose policy the cluster has
        self._num_calls = 0  # in that step

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL repeats each prompt as often as it wants a rollout of it."""
        _check_supported(prompts, trainer)
        policy = trainer.accelerator.unwrap_model(trainer.model)
        has_adapter = hasattr(policy, "peft_config")
        if self._step != trainer.state.global_step:
            self._push(trainer, policy, has_adapter)
            self._step = trainer.state.global_step
            self._num_calls = 0
        self._num_calls += 1
        place = trainer.args.seed, self._step, self._num_calls, trainer.accelerator.process_index
        params = _params_of(trainer)
        prompt_ids = [_tokenize(prompt, trainer) for prompt in prompts]
        seeded = [params.unchecked(seed=seed_of(*place, index)) for index in range(len(prompts))]
        replies = roll_out(self._client, prompt_ids, seeded, ADAPTER_NAME if has_adapter else None)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [reply.outputs[0].token_ids for reply in replies],
            "logprobs": [reply.outputs[0].logprobs for reply in replies],
        }

    def close(self) -> None:
        self._client.close()
        self._admin.close()

    def _push(self, trainer: Any, policy: Any, has_adapter: bool) -> None:
        accelerator = trainer.accelerator
        tensors = accelerator.get_state_dict(trainer.model_wrapped)  # every process helps to gather a sharded model
        if accelerator.is_main_process and has_adapter:
            name = policy.active_adapter
            own = {key: tensor for key, tensor in tensors.items() if f".{name}." in key}
            self._admin.load_lora_adapter(ADAPTER_NAME, own, policy.peft_config[name], replace=True)
        elif accelerator.is_main_process:
            self._admin.update_weights(tensors, f"step-{trainer.state.global_step}")
        accelerator.wait_for_everyone()


def _check_supported(prompts: list[Any], trainer: Any) -> None:
    """Refuse all that would change the rollouts if TRL made them itself, and that these rollouts would ignore."""
    if not hasattr(trainer, "eos_token_ids"):
        raise InvalidRequestError("this TRL's trainer has no eos_token_ids, on which rollouts end: use TRL 1.20")
    messages = [message for prompt in prompts if not isinstance(prompt, str) for message in prompt]
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    unsupported = {
        "tools, also those of an environment_factory": trainer.tools,
        "generation_kwargs (use GRPOConfig's own fields)": trainer.args.generation_kwargs,
        "vllm_structured_outputs_regex": trainer.args.vllm_structured_outputs_regex,
        "a processor as processing_class (pass its tokenizer)": hasattr(trainer.processing_class, "tokenizer"),
        "prompts with images, audio or video": any(part.get("type") != "text" for part in parts),
    }
    if given := [name for name, value in unsupported.items() if value]:
        raise InvalidRequestError(f"Baton's rollouts do not support {'; '.join(given)}")


def _params_of(trainer: Any) -> SamplingParams:
    """Every sampling field is set, because the server would fill one in from the model's generation_config.json."""
    args = trainer.args
    return SamplingParams(
        # A rollout ends on the trainer's ids and on no others. With chat data they include the template's end of turn.
        stop_token_ids=trainer.eos_token_ids,
        ignore_eos=True,
        max_tokens=args.max_completion_length,
        temperature=args.temperature,
        top_p=1.0 if args.top_p is None else args.top_p,
        top_k=args.top_k or 0,
        min_p=args.min_p or 0.0,
        repetition_penalty=args.repetition_penalty,
        logprobs=0,
        logprobs_mode="processed",  # TRL divides by the temperature too
    )


def _tokenize(prompt: Any, trainer: Any) -> list[int]:
    """With the trainer's own tokenizer and template, so that both sides see the same ids."""
    tokenizer = trainer.processing_class
    if isinstance(prompt, str):
        return list(tokenizer(text=prompt)["input_ids"])
    options = {"chat_template": trainer.chat_template, **trainer.chat_template_kwargs}
    return list(
        tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True, **options)["input_ids"]
    )
