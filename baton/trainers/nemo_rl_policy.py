"""Baton's arithmetic for NeMo-RL's policy. This runs in each policy worker, and `nemo_rl.py` in the driver.

NeMo-RL divides the logits by the temperature, and then takes torch's log-softmax. It does so in two places: to score
rollouts before training, and in the loss. Neither has a hook, so `patch_policy` replaces both in the worker's process.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from nemo_rl.algorithms.loss.interfaces import LossInputType
from nemo_rl.models.automodel import train
from torch.distributed.fsdp import FSDPModule

from baton.client import Client
from baton.errors import InvalidRequestError
from baton.trainers import exact
from baton.trainers.rollouts import refuse_inexact

_DIVISIONS = "tensor_parallel_size", "context_parallel_size", "expert_parallel_size"


def patch_policy(worker: Any, **options: Any) -> None:
    """Make a `DTensorPolicyWorkerV2` compute the cluster's logprobs. The `options` are those of `exact.patch`.

    A worker that does not sample with Baton, such as a reward model's, stays as it is.
    """
    generation = worker.cfg.get("generation") or {}
    if generation.get("backend") != "baton":
        return
    _check_exact(worker.cfg)
    cluster = generation.get("baton_cfg") or {}
    if not cluster.get("address"):
        raise InvalidRequestError("a patched policy is compared with a running cluster: set baton_cfg.address")
    _match_refits(worker)
    exact.patch(worker.model, **options)
    with Client(cluster["address"], cluster.get("api_key")) as client:
        exact.check(worker.model, client)

    temperature = worker.sampling_params.temperature
    worker.sampling_params = replace(worker.sampling_params, temperature=1.0)  # so that NeMo-RL leaves the logits raw
    train.LogprobsPostProcessor._compute_local_logprobs = staticmethod(partial(_logprobs, temperature=temperature))
    train.prepare_loss_input = partial(_loss_input, temperature=temperature)


def _check_exact(config: dict[str, Any]) -> None:
    """Refuse the settings under which the policy's logprobs would still differ from the sampler's."""
    generation = config["generation"]
    dtensor = config["dtensor_cfg"]
    inexact = {
        "any worker but DTensorPolicyWorkerV2 (set _v2)": not (dtensor["enabled"] and dtensor.get("_v2")),
        **{name: dtensor.get(name, 1) > 1 for name in _DIVISIONS},
        "lora_cfg, since a refit merges the adapter into the weights": (dtensor.get("lora_cfg") or {}).get("enabled"),
        "top_p": generation["top_p"] not in (None, 1),
        "top_k": (generation["top_k"] or 0) > 0,
        "bad_words": generation.get("bad_words"),
    }
    refuse_inexact(inexact)


def _match_refits(worker: Any) -> None:
    """Make a refit send the very values that the policy computes with.

    The policy keeps float32 tensors, and a refit rounds them all to `worker.dtype`. FSDP rounds the parameters in the
    same way before it computes, but not the buffers. A policy on one GPU has no FSDP, so nothing rounds for it.
    """
    model = worker.model
    if not any(isinstance(module, FSDPModule) for module in model.modules()):
        worker.dtype = torch.float32
        return
    sent = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in sent and buffer.is_floating_point() and buffer.dtype.itemsize > worker.dtype.itemsize:
            raise InvalidRequestError(f"a refit would round {name}, and the policy does not: set precision to float32")


def _logprobs(logits: torch.Tensor, input_ids: torch.Tensor, *, temperature: float) -> torch.Tensor:
    """Return each next token's logprob, as [batch, length - 1]."""
    next_ids = input_ids[:, 1:].to(logits.device)
    logprobs: torch.Tensor = exact.logprobs_from_logits(logits[:, : next_ids.shape[1]], next_ids, temperature)
    return logprobs


def _loss_input(
    logits: torch.Tensor, data: Any, loss_fn: Any, *, temperature: float, **_: Any
) -> tuple[dict[str, torch.Tensor], Any]:
    """The other arguments are for filters and for divided models, which `_check_exact` has refused."""
    if loss_fn.input_type != LossInputType.LOGPROB:
        raise InvalidRequestError(
            f"a patched policy gives its loss only logprobs, and {type(loss_fn).__name__} needs more"
        )
    return {"next_token_logprobs": _logprobs(logits, data["input_ids"], temperature=temperature)}, data
