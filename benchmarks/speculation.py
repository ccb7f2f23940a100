"""N-gram drafting where it should pay, and where it should not."""

import inspect
import secrets
import textwrap
import time
from functools import partial
from typing import Any

from benchmarks.common import in_turns
from tests.support.clusters import served

CODE = inspect.getsource(textwrap.indent)
CASES = {
    "copy and edit": (
        f"Rename `prefix` to `margin` in this function. Keep everything else.\n```python\n{CODE}```",
        "```python\ndef indent(text, margin",
        {"temperature": 0},
    ),
    "open chat, greedy": ("Tell me a story about a lighthouse keeper.", "", {"temperature": 0}),
    "open chat, sampled": ("What should I think about before I move abroad?", "", {"temperature": 0.8, "seed": 0}),
}


def rate(cluster: Any, question: str, opening: str, fields: dict[str, Any]) -> float:
    """Tokens a second after the first."""
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"
    news = cluster.client.stream(prompt, max_tokens=160, cache_salt=secrets.token_hex(), **fields)
    next(news)
    start = time.perf_counter()
    return (list(news)[-1].usage.completion_tokens - 1) / (time.perf_counter() - start)


def main() -> None:
    with served() as plain, served("--speculation", "ngram") as drafting:
        for name, case in CASES.items():
            with drafting.counting() as grew:
                without, with_drafts = in_turns(11, partial(rate, plain, *case), partial(rate, drafting, *case))
            kept = grew["drafts_accepted"] / max(grew["drafts_proposed"], 1)
            print(
                f"{name}: {without:.0f} to {with_drafts:.0f} tok/s, {with_drafts / without:.2f}x, {kept:.0%} accepted"
            )


if __name__ == "__main__":
    main()
