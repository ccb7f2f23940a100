"""What a trainer's settings mean for its rollouts, and which of them Baton refuses."""

import warnings
from typing import Any

import torch

from baton.errors import InvalidRequestError
from baton.params import SamplingParams
from baton.trainers.rollouts import names_of_set, refuse_inexact

# Rollouts end on the first of these. Baton calls the second, and replaces the others.
_NEEDED = (
    *("eos_token_ids", "_tokenize_prompts"),
    *("_compute_loss", "_get_per_token_logps_and_entropies", "_generate_single_turn"),
)


def sampling_params(trainer: Any) -> SamplingParams:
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


def check_supported(prompts: list[Any], trainer: Any) -> None:
    """Refuse all that would change the rollouts if TRL made them itself, and that these rollouts would ignore."""
    if missing := [name for name in _NEEDED if not hasattr(trainer, name)]:
        raise InvalidRequestError(f"this TRL's trainer has no {missing[0]}, which Baton needs: use TRL 1.20 or 1.21")
    messages = [message for prompt in prompts if not isinstance(prompt, str) for message in prompt]
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    unsupported = {
        "generation_kwargs (use GRPOConfig's own fields)": trainer.args.generation_kwargs,
        "vllm_structured_outputs_regex": trainer.args.vllm_structured_outputs_regex,
        "a processor as processing_class (pass its tokenizer)": hasattr(trainer.processing_class, "tokenizer"),
        "prompts with images, audio or video": any(part.get("type") != "text" for part in parts),
    }
    if given := names_of_set(unsupported):
        raise InvalidRequestError(f"Baton's rollouts do not support {given}")


def check_exact(trainer: Any) -> None:
    """Refuse the settings under which a patched model's logprobs would still differ from the sampler's."""
    args = trainer.args
    has_dropout = any(isinstance(each, torch.nn.Dropout) and each.p > 0 for each in trainer.model.modules())
    inexact = _filters(trainer) | {
        "dropout (set disable_dropout=True)": has_dropout,
        "neftune_noise_alpha": args.neftune_noise_alpha,
        "cast_lm_head_to_fp32": args.cast_lm_head_to_fp32,
        "use_liger_kernel": args.use_liger_kernel,
    }
    refuse_inexact(inexact)


def can_correct(trainer: Any) -> bool:
    """Say whether TRL's importance sampling correction is asked for and sound. Warn if it is only asked for.

    A filter raises the probability of each token that it keeps, and the trainer applies no filter. With `top_p=0.9`,
    the correction would therefore weigh a rollout of 100 tokens by as little as 0.9 ** 100, and learning would stop.
    """
    args = trainer.args
    if not args.vllm_importance_sampling_correction:
        return False
    if filters := names_of_set(_filters(trainer)):
        reason = f"the sampler's logprobs follow {filters}, and the trainer's do not. The logged gap includes that"
    elif args.loss_type == "vespo" and not args.vllm_importance_sampling_mode.startswith("token"):
        reason = "the vespo loss needs token_truncate or token_mask as its vllm_importance_sampling_mode"
    else:
        return True
    warnings.warn(f"TRL's importance sampling correction is off, because {reason}", stacklevel=2)
    return False


def _filters(trainer: Any) -> dict[str, bool]:
    """Say which settings change the sampler's distribution, and not the trainer's."""
    params = sampling_params(trainer)
    return {
        "top_p": params.top_p < 1,
        "top_k": params.top_k > 0,
        "min_p": params.min_p > 0,
        "repetition_penalty": params.repetition_penalty != 1,
    }
