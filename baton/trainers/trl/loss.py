"""The logprobs in TRL's loss: where they come from, and how far they lie from the sampler's."""

import math
import warnings
from functools import partial
from typing import Any, NamedTuple

import torch

from baton.errors import InvalidRequestError
from baton.trainers import exact

GAP_METRIC = "sampling/gap"
_LARGE_GAP = 1.0  # rounding a forward pass stays well below this, and rounding float32 weights does not


class Scores(NamedTuple):
    """What TRL expects of a forward pass over some rollouts."""

    logprobs: torch.Tensor  # [batch, completion length], with 0 for padding
    entropies: torch.Tensor | None  # like `logprobs`
    aux_loss: torch.Tensor | None  # the loss that balances a mixture's experts


class Loss:
    """Stands in for two methods of one trainer, and calls those of the trainer's class for all that stays TRL's."""

    def __init__(self, trainer: Any, corrects: bool) -> None:
        self._trainer = trainer
        self._corrects = corrects
        self._latest_logprobs = torch.empty(0)  # `score` leaves them for `compute`, since TRL's loss returns none

    def compute(self, model: Any, inputs: dict[str, Any]) -> Any:
        """Compute TRL's loss of one batch, with its correction for the sampler's logprobs, and log the gap."""
        trainer = self._trainer
        # Inside the loss, this flag only turns the correction on. Anywhere else it would make TRL call vLLM.
        uses_vllm = trainer.use_vllm
        trainer.use_vllm = self._corrects
        try:
            loss = type(trainer)._compute_loss(trainer, model, inputs)
        finally:
            trainer.use_vllm = uses_vllm
        self._log_gap(inputs)
        return loss

    def score(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        *,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **others: Any,
    ) -> Scores:
        """Score the last `logits_to_keep` tokens of each row. The `others` are for images and vLLM, and are unset."""
        wanted = {"compute_entropy": compute_entropy, "compute_aux_loss": compute_aux_loss}
        if exact.is_patched(model):
            size = batch_size or len(input_ids)
            batches = zip(input_ids.split(size), attention_mask.split(size), strict=True)
            scores = _joined([self._score_exactly(model, ids, mask, logits_to_keep, **wanted) for ids, mask in batches])
        else:
            trls_own = partial(type(self._trainer)._get_per_token_logps_and_entropies, self._trainer)
            options = {"batch_size": batch_size, **wanted, **others}
            scores = Scores(*trls_own(model, input_ids, attention_mask, logits_to_keep, **options))
        self._latest_logprobs = scores.logprobs.detach()
        return scores

    def _score_exactly(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        width: int,
        *,
        compute_entropy: bool,
        compute_aux_loss: bool,
    ) -> Scores:
        """Use the model's own logits and Baton's log-softmax. TRL would apply a head of its own to the backbone."""
        args = self._trainer.args
        # TRL may pad to a multiple of 128. With a width of 128 and at most 30 tokens in a row, the last 98
        # columns are dropped, and the logits are those of the prompt's last token and of the next 29 columns.
        is_token = attention_mask[:, -width:].bool()
        length = max(int(is_token.sum(dim=1).max()), 1)
        start = input_ids.shape[1] - width
        end = start + length
        output = model(
            input_ids=input_ids[:, :end],
            attention_mask=attention_mask[:, :end],
            logits_to_keep=torch.arange(start - 1, end - 1, device=input_ids.device),
            output_router_logits=compute_aux_loss,
        )
        if compute_aux_loss and output.aux_loss is None:
            raise InvalidRequestError("the patch has no balancing loss for this router: set router_aux_loss_coef=0")
        logits = output.logits  # [batch, length, vocabulary]

        def widened(values: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.pad(values, (0, width - length)).masked_fill(~is_token, 0)

        logprobs = widened(exact.logprobs_from_logits(logits, input_ids[:, start:end], args.temperature))
        entropies = None
        if compute_entropy:
            is_in_loss = args.entropy_coef != 0 or args.use_adaptive_entropy  # or else the entropy is only logged
            entropies = widened(_entropies(logits if is_in_loss else logits.detach(), args.temperature))
        return Scores(logprobs, entropies, output.aux_loss)

    def _log_gap(self, inputs: dict[str, Any]) -> None:
        trainer = self._trainer
        # Where the weights can change between a rollout and its loss, TRL has scored the rollout beforehand.
        own = inputs.get("old_per_token_logps", self._latest_logprobs)
        was_sampled = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        gaps = (own - inputs["sampling_per_token_logps"]).abs().masked_fill(was_sampled == 0, 0)
        gaps = gaps.masked_fill(gaps.isnan(), math.inf)  # TRL leaves a NaN out of its log
        gap = trainer.accelerator.gather(gaps.max()).max().item()
        if self._corrects and gap > _LARGE_GAP:
            warnings.warn(
                f"a token's logprob differs by over {_LARGE_GAP:g} between trainer and sampler, so TRL's correction "
                "may drop whole rollouts: patch the model, or train in the cluster's compute dtype",
                stacklevel=2,
            )
        # TRL logs the mean of each list, and then empties it. So this list holds only the largest gap so far.
        logged = trainer._metrics["train" if trainer.model.training else "eval"][GAP_METRIC]
        logged[:] = [max([gap, *logged])]


def _entropies(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    """Work on one row at a time, so that no temporary tensor is as large as the logits."""
    return torch.stack([torch.distributions.Categorical(logits=row / temperature).entropy() for row in logits])


def _joined(batches: list[Scores]) -> Scores:
    entropies = [each.entropies for each in batches if each.entropies is not None]
    aux_losses = [each.aux_loss for each in batches if each.aux_loss is not None]
    return Scores(
        logprobs=torch.cat([each.logprobs for each in batches]),
        entropies=torch.cat(entropies) if entropies else None,
        aux_loss=torch.stack(aux_losses).mean() if aux_losses else None,
    )
