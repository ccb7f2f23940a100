"""Logprobs by the sampler's own routines. Torch's log-softmax adds in another order, so its last bits differ."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.routines import CpuRoutines
from baton.engine.runner import Rows
from baton.engine.sampling.routines import Routines, Strategy
from baton.errors import InvalidRequestError
from baton.params import SamplingParams
from baton.trainers.exact.patching import patch_of
from baton.trainers.exact.sequences import Sequences

_ROWS_AT_ONCE = {"cpu": 16, "cuda": 1024}  # a CPU's stay in its cache, and a GPU waits for the host after each batch


def logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    temperature: float = 1.0,
) -> Tensor:
    """Return each next token's logprob, as [batch, length - 1]. Padding and a sequence's first token get 0."""
    patch_of(model)
    sequences = Sequences.of(input_ids, attention_mask, position_ids)
    is_scored = torch.zeros(input_ids.numel(), dtype=torch.bool, device=input_ids.device)
    is_scored[sequences.places] = sequences.positions > 0
    is_scored = is_scored.view(input_ids.shape)[:, 1:]
    logits = model(
        input_ids=input_ids,
        attention_mask=attention_mask,
        position_ids=position_ids,
        logits_to_keep=torch.arange(input_ids.shape[1] - 1, device=input_ids.device),
    ).logits
    scores = logprobs_from_logits(logits, input_ids[:, 1:].where(is_scored, 0), temperature)
    return torch.where(is_scored, scores, 0)


@torch.compiler.disable
def logprobs_from_logits(logits: Tensor, token_ids: Tensor, temperature: float = 1.0) -> Tensor:
    """Return the logprobs of `token_ids` [...] under a patched model's `logits` [..., vocabulary]."""
    if logits.dtype != torch.float32:
        raise InvalidRequestError(f"the logits are {logits.dtype}, but only a patched model's float32 ones are exact")
    if logits.shape[:-1] != token_ids.shape:
        raise InvalidRequestError(f"logits {list(logits.shape)} need token_ids {list(logits.shape[:-1])}")
    if ((token_ids < 0) | (token_ids >= logits.shape[-1])).any():
        raise InvalidRequestError(f"token_ids must be from 0 to {logits.shape[-1] - 1}")
    if SamplingParams(temperature=temperature).greedy:
        raise InvalidRequestError(f"temperature {temperature} is greedy, and a greedy reply's logprobs are those of 1")
    with torch.accelerator.device_index(logits.device.index):  # Triton launches on the thread's current GPU
        scores: Tensor = _LogSoftmax.apply(logits, token_ids.long(), float(temperature))
    return scores


def routines_for(logits: Tensor) -> Routines:
    if logits.is_cuda:
        from baton.engine.torch.routines import CudaRoutines  # it needs Triton

        return CudaRoutines(logits.shape[-1], logits.device)
    return _TensorRoutines(logits.shape[-1])


class _TensorRoutines(CpuRoutines):
    def load(self, logits: Rows, rows: list[int], slots: list[int]) -> None:
        """The CPU's routines read an array whose rows are padded, as the compiled model's logits are."""
        padded = functional.pad(logits, (0, -logits.shape[1] % GROUP), value=-torch.inf)
        super().load(padded.contiguous().numpy(), rows, slots)


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, token_ids: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits, token_ids)
        ctx.temperature = temperature
        routines = routines_for(logits)
        num_rows = _ROWS_AT_ONCE[logits.device.type]
        routines.reserve(num_rows)
        scores: list[float] = []
        # A slice of a batch's logits is not contiguous, and flattening it whole would copy it.
        for some_logits, some_ids in _by_sequence(logits.detach(), token_ids):
            for rows, ids in zip(some_logits.split(num_rows), some_ids.split(num_rows), strict=True):
                scores += _score(routines, rows, ids.tolist(), temperature)
        return logits.new_tensor(scores).view(token_ids.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """A logprob's gradient is (1 for its own token - each token's probability) / temperature."""
        logits, token_ids = ctx.saved_tensors
        scaled = gradient[..., None] / ctx.temperature
        of_logits = logits / ctx.temperature
        torch.softmax(of_logits, -1, out=of_logits)
        return of_logits.mul_(-scaled).scatter_add_(-1, token_ids[..., None], scaled), None, None


def _by_sequence(logits: Tensor, token_ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    if not token_ids.numel():
        return []
    if logits.ndim == 3 and not logits.is_contiguous():
        return list(zip(logits, token_ids, strict=True))
    return [(logits.reshape(-1, logits.shape[-1]), token_ids.flatten())]


def _score(routines: Routines, logits: Tensor, token_ids: list[int], temperature: float) -> list[float]:
    """Do as the sampler does for a request with `logprobs_mode="processed"` and no filter."""
    slots = list(range(len(logits)))
    routines.load(logits, slots, slots)
    if temperature != 1:  # a draw leaves the divided logits in its slot. Dividing by 1 changes no bit
        routines.draw(Strategy.TEMPERATURE, slots, [(temperature, 0.0, 0.0, 1.0, 0.0)] * len(slots))
    routines.log_softmax(slots)
    return routines.values(slots, token_ids)()
