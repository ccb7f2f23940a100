"""A small RL loop: teach a model to answer in one short sentence, and then stop.

Baton makes the rollouts, torch takes a policy-gradient step on their very token ids, and the new weights are
streamed back. No reply is ever tokenized again, and the patch gives the trainer the sampler's very logprobs.

    python examples/rl_loop.py [--steps 8] [--model NAME]
"""

import argparse

import torch
import transformers

import baton
from baton.trainers import exact

TRAINING_TOPICS = ["rivers", "bread", "the moon", "chess", "bees", "trains", "volcanoes", "jazz"]
VALIDATION_TOPICS = ["glaciers", "coffee", "owls", "bridges", "deserts", "pianos", "tides", "forests"]
QUESTIONS_PER_STEP = 2
GROUP_SIZE = 8
MAX_TOKENS = 32

# The trainer's logprobs are those of the plain softmax, so a rollout may come from nothing else.
PROFILES = {
    "training": {"temperature": 1.0, "top_p": 1.0, "top_k": None, "stop_token_ids": None},
    "validation": {"temperature": 0.0, "top_p": 1.0, "top_k": None, "stop_token_ids": None},
}


def reward(output: baton.CompletionOutput) -> float:
    """Half for ending a sentence and stopping there, and the rest for being brief."""
    finished = output.finish_reason == "stop" and output.text.endswith(".")
    return 1 - len(output.token_ids) / MAX_TOKENS / 2 if finished else 0.0


def roll_out(llm: baton.LLM, topics: list[str], **settings: float) -> list[baton.RequestOutput]:
    conversations = [[{"role": "user", "content": f"Describe {topic} in one short sentence."}] for topic in topics]
    return llm.chat(conversations, max_tokens=MAX_TOKENS, return_token_ids=True, **settings)


def validate(llm: baton.LLM) -> None:
    replies = roll_out(llm, VALIDATION_TOPICS, temperature=0)
    mean = sum(reward(reply.outputs[0]) for reply in replies) / len(replies)
    print(
        f"validation on version {replies[0].usage.weights_version}: reward {mean:.2f}, {replies[0].outputs[0].text!r}"
    )


def learn_from(model: transformers.PreTrainedModel, group: list[baton.CompletionOutput]) -> float:
    """Add one question's gradient. Returns the largest gap between Baton's logprobs and the trainer's."""

    def padded(key: str) -> torch.Tensor:
        rows = [torch.tensor(each.message[key], device=model.device) for each in group]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    prompts = padded("prompt_token_ids")
    answers = padded("generation_token_ids")
    sampled = padded("generation_log_probs")
    lengths = answers.new_tensor([[len(each.token_ids)] for each in group])
    mask = torch.arange(answers.shape[1], device=model.device) < lengths
    logits = model(torch.cat([prompts, answers[:, :-1]], 1), logits_to_keep=answers.shape[1]).logits
    logprobs = exact.logprobs_from_logits(logits, answers)  # [group, tokens]
    rewards = logprobs.new_tensor([reward(each) for each in group])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    (-(advantages[:, None] * logprobs)[mask].mean()).backward()
    return (logprobs - sampled)[mask].abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")  # as the patch and the cluster choose their device
    exact.patch(model, compute_dtype="float32")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    with baton.LLM(arguments.model, sampling_profiles=PROFILES, kv_blocks=512, compute_dtype="float32") as llm:
        exact.check(model, llm)
        validate(llm)
        for step in range(arguments.steps):
            topics = [
                TRAINING_TOPICS[(step * QUESTIONS_PER_STEP + at) % len(TRAINING_TOPICS)]
                for at in range(QUESTIONS_PER_STEP)
            ]
            groups = [reply.outputs for reply in roll_out(llm, topics, temperature=1, n=GROUP_SIZE, seed=step)]
            gap = max(learn_from(model, group) for group in groups)
            optimizer.step()
            optimizer.zero_grad()
            version = llm.update_weights(model.state_dict())  # in float32: bfloat16 would round such small steps away
            mean = sum(reward(output) for group in groups for output in group) / (len(groups) * GROUP_SIZE)
            print(f"step {step}: reward {mean:.2f}, largest logprob gap {gap:.3g}, now version {version}", flush=True)
        validate(llm)


if __name__ == "__main__":
    main()
