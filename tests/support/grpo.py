"""Real TRL trainers of a tiny model that calls a tool. As a program, this is one of several training processes."""

import json
import os
import sys
from contextlib import closing, contextmanager
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import torch
import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from baton.trainers import exact
from baton.trainers.trl import GAP_METRIC, Rollouts
from tests.support.models import save_tiny_model

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<assistant>",
    "fields": {
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "</s>", "content": "text"},
    },
}
QUESTIONS = [[{"role": "user", "content": text}] for text in ("Go", "Tell me", "What now?", "And then the fox?")]
DEFAULTS = {
    "use_cpu": True,
    "max_steps": 3,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "num_generations": 4,
    "max_completion_length": 12,
    "temperature": 0.7,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def double(n: int) -> int:
    """Double a number.

    Args:
        n: The number.
    """
    return 2 * n


def variety(completion_ids, **_):
    """Nearly every rollout gets another reward, so every step changes the weights."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def save_chat_model(folder, **settings):
    save_tiny_model(folder, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.response_template = RESPONSE_TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_tool_model(folder):
    """The model is taught to call `double` none, one or two times, and then to answer."""
    save_chat_model(folder, initializer_range=0.05)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = "<eot>"
    chats = []
    for index in range(12):
        chat = [*QUESTIONS[index % 4]]
        for n in range(index, index + index % 3):
            call = {"type": "function", "function": {"name": "double", "arguments": {"n": n % 5}}}
            chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
            chat.append({"role": "tool", "content": str(double(n % 5))})
        chats.append([*chat, {"role": "assistant", "content": f"so {index % 7}"}])
    batch = tokenizer.apply_chat_template(chats, tools=[double], padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(100):
        model(batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    return str(folder)


@contextmanager
def grpo(folder, address, output_dir, *, is_patched, trainer=None, **config):
    """Yield a trainer with TRL's defaults, such as bfloat16 autocast and gradient checkpointing."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    questions = Dataset.from_dict({"prompt": QUESTIONS})
    with closing(Rollouts(address)) as rollouts:
        yield GRPOTrainer(
            model=exact.patch(model) if is_patched else model,
            args=GRPOConfig(output_dir=str(output_dir), **DEFAULTS | config),
            train_dataset=questions,
            eval_dataset=questions,
            rollout_func=rollouts,
            **{"reward_funcs": variety} | (trainer or {}),
        )


def logged(trainer, name=GAP_METRIC):
    return [line[name] for line in trainer.state.log_history if name in line]


def _train_beside_others(folder, address, output_dir, is_patched):
    """Train with a tool. The processes find each other through a file, so that nothing listens beyond loopback."""
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", f"file://{output_dir}/store", rank=rank, world_size=size)
    drawn = []

    def reward(completion_ids, **_):
        drawn.append(completion_ids)
        return variety(completion_ids)

    options = {"tools": [double], "reward_funcs": reward}
    config = {"per_device_train_batch_size": 2, "max_completion_length": 160, "learning_rate": 1e-4, "max_steps": 4}
    with grpo(folder, address, output_dir, is_patched=is_patched, trainer=options, **config) as trainer:
        trainer.train()
    torch.save(trainer.model.state_dict(), f"{output_dir}/{rank}.pt")
    report = {"drawn": drawn, "log": trainer.state.log_history, "processes": trainer.accelerator.num_processes}
    Path(output_dir, f"{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _train_beside_others(*sys.argv[1:4], is_patched=sys.argv[4] == "True")
