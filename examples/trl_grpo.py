"""GRPO with TRL on Baton's rollouts: teach a model to answer in one short sentence, and then stop.

    pip install trl peft
    python examples/trl_grpo.py [--steps 8] [--lora] [--no-patch] [--address HOST:PORT]

The policy has Baton's arithmetic, so the gap between its logprobs and the sampler's is exactly 0. Each rollout has a
seed, so two runs end with the same weights, whatever the cluster's layout and whatever becomes of its workers.
"""

import argparse
import hashlib
import os
import tempfile
from contextlib import ExitStack
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import baton
from baton.trainers import exact
from baton.trainers.trl import GAP_METRIC, Rollouts

TOPICS = ["rivers", "bread", "the moon", "chess", "bees", "trains", "volcanoes", "jazz", "owls", "tides"]
MAX_TOKENS = 32


def brevity(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Half for ending a sentence and stopping there, and the rest for being brief."""
    return [
        1 - len(ids) / MAX_TOKENS / 2 if len(ids) < MAX_TOKENS and messages[0]["content"].endswith(".") else 0.0
        for messages, ids in zip(completions, completion_ids, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lora", action="store_true", help="train an adapter; a cluster then needs --enable-lora")
    parser.add_argument("--no-patch", action="store_true", help="keep transformers' arithmetic, which leaves a gap")
    parser.add_argument("--address", help="of a cluster with the model and default dtypes; by default it starts one")
    arguments = parser.parse_args()

    questions = [[{"role": "user", "content": f"Describe {topic} in one short sentence."}] for topic in TOPICS]
    with ExitStack() as stack:
        address = arguments.address
        if address is None:
            llm = baton.LLM(arguments.model, kv_blocks=512, enable_lora=arguments.lora)
            address = stack.enter_context(llm).grpc_address
        config = GRPOConfig(
            output_dir=stack.enter_context(tempfile.TemporaryDirectory()),
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            pad_to_multiple_of=None,
            gradient_checkpointing=False,
            max_steps=arguments.steps,
            # A cluster that multiplies in bfloat16 rounds the weights, which would undo steps as small as 2e-5.
            learning_rate=5e-4 if arguments.lora else 1e-4,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=MAX_TOKENS,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model=arguments.model,
            reward_funcs=brevity,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": questions}),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if arguments.lora else None,
            rollout_func=Rollouts(address),
        )
        if not arguments.no_patch:
            exact.patch(trainer.model)
        trainer.train()
    digest = hashlib.sha256()
    for tensor in trainer.model.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    steps = [line for line in trainer.state.log_history if "reward" in line]
    print("rewards:", *(f"{step['reward']:.2f}" for step in steps))
    print("gaps:", *(f"{step[GAP_METRIC]:.3g}" for step in steps))
    print("weights:", digest.hexdigest())


if __name__ == "__main__":
    main()
