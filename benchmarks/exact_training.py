"""What the patch of `baton.trainers.exact` costs a training step, and what becomes of the gradient.

    python -m benchmarks.exact_training [--model NAME] [--batch 8] [--length 256] [--turns 3]

A step is the forward pass to the logprobs, the backward pass, and AdamW. Each side runs in a process of its own,
so that it has its own peak of memory. The sides take turns, and a time is the median of all their steps.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

from baton.trainers import exact

_STEPS = 3  # in each turn, after one that warms up and makes the optimizer's state


class Setup(NamedTuple):
    weights: str
    compute_dtype: Any  # plain transformers gets bfloat16 through autocast
    checkpointing: bool = False
    lora: bool = False


SETUPS = {
    "float32": Setup("float32", "float32"),
    "bfloat16, with float32 weights": Setup("float32", "bfloat16"),
    "bfloat16, with bfloat16 weights": Setup("bfloat16", "bfloat16"),
    "bfloat16, with checkpointing": Setup("float32", "bfloat16", checkpointing=True),
    "bfloat16, with LoRA of rank 16": Setup("bfloat16", "bfloat16", lora=True),
}


def load(name: str, setup: Setup, is_patched: bool) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=setup.weights).train()
    if setup.checkpointing:
        model.gradient_checkpointing_enable()
    if setup.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return exact.patch(model, compute_dtype=setup.compute_dtype) if is_patched else model


def batch_of(arguments: argparse.Namespace) -> torch.Tensor:
    """Cut the project's docs into rows without padding, which the patch would skip."""
    text = "".join(path.read_text() for path in sorted((Path(__file__).parents[1] / "docs").glob("*.md")))
    size = arguments.batch * arguments.length
    ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, truncation=True, max_length=size).input_ids
    return torch.tensor(ids).view(arguments.batch, -1)


def backward(model: Any, setup: Setup, ids: torch.Tensor) -> None:
    if exact.is_patched(model):
        logprobs = exact.logprobs(model, ids)
    else:
        with torch.autocast("cpu", torch.bfloat16, enabled=setup.weights != setup.compute_dtype):
            logits = model(ids, use_cache=False).logits
        logprobs = logits[:, :-1].float().log_softmax(2).gather(2, ids[:, 1:, None])
        del logits
    logprobs.mean().neg().backward()


def train(arguments: argparse.Namespace, setup: Setup, is_patched: bool) -> tuple[list[float], float]:
    """Return the seconds of each step, and the process's peak in GB."""
    model = load(arguments.model, setup, is_patched)
    ids = batch_of(arguments)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-6, fused=True)
    times_s = []
    for _ in range(1 + _STEPS):
        start = time.perf_counter()
        backward(model, setup, ids)
        optimizer.step()
        optimizer.zero_grad()
        times_s.append(time.perf_counter() - start)
    return times_s[1:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def cosine(arguments: argparse.Namespace, setup: Setup) -> float:
    """Compare the whole gradient with that of plain transformers in float32."""
    gradients = []
    for each, is_patched in ((setup, True), (Setup("float32", "float32", lora=setup.lora), False)):
        model = load(arguments.model, each, is_patched)
        backward(model, each, batch_of(arguments))
        gradients.append([part.grad.flatten() for part in model.parameters() if part.requires_grad])
    ours, theirs = gradients

    def dot(left: list[torch.Tensor], right: list[torch.Tensor]) -> float:
        return sum(float(x.double() @ y.double()) for x, y in zip(left, right, strict=True))

    return float(dot(ours, theirs) / (dot(ours, ours) * dot(theirs, theirs)) ** 0.5)


def in_own_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    arguments = parser.parse_args()
    for name in arguments.setups:
        setup = SETUPS[name]
        turns = [
            [in_own_process(train, arguments, setup, each) for each in (False, True)] for _ in range(arguments.turns)
        ]
        sides = list(zip(*turns, strict=True))
        plain_s, patched_s = (statistics.median(each for times_s, _ in side for each in times_s) for side in sides)
        plain_gb, patched_gb = (max(peak for _, peak in side) for side in sides)
        print(
            f"{name}: {plain_s:.2f} s to {patched_s:.2f} s ({patched_s / plain_s:.2f} times), "
            f"{plain_gb:.2f} GB to {patched_gb:.2f} GB ({patched_gb / plain_gb:.2f} times), "
            f"cosine {in_own_process(cosine, arguments, setup):.6f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
