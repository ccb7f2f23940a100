"""The first token with an image, a follow-up turn on it, and the gaps in other streams while images arrive.

It serves SmolVLM-256M, or measures any server with OpenAI's API that already does: `--url http://127.0.0.1:8080`.
"""

import argparse
import itertools
import json
import secrets
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import httpx

from benchmarks.common import without_drafts
from tests.support.image_chats import said
from tests.support.vision import REAL_VISION_MODEL, draw_picture

SIZE = 1280, 960
NUM_STREAMS = 4
NUM_ARRIVING = 2


@dataclass
class Reply:
    sent_at: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent_at


def chat(url: str, messages: list[Any], max_tokens: int, stop: threading.Event | None = None) -> Reply:
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = Reply()
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if stop and stop.is_set():
                break
            chunk = json.loads(line[6:]) if line.startswith("data: {") else {}
            if chunk.get("choices") and (text := chunk["choices"][0]["delta"].get("content")):
                reply.arrivals.append(time.perf_counter())
                reply.text += text
            if chunk.get("usage"):
                reply.prompt_tokens = chunk["usage"]["prompt_tokens"]
    return reply


def about_a_new_picture() -> list[Any]:
    picture = draw_picture(secrets.randbits(32), *SIZE)
    return [said("user", picture, "What is in this picture?")]


def two_turns(url: str) -> dict[str, float]:
    messages = about_a_new_picture()
    first = chat(url, messages, 16)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Which colours has it?"}]
    second = chat(url, messages, 16)
    return {"prompt_tokens": first.prompt_tokens, "first_s": first.first_token_s, "follow_up_s": second.first_token_s}


def gaps(url: str) -> dict[str, float]:
    """Keep streams of text going while images arrive one after another, and take the gaps of that time."""
    chats = [about_a_new_picture() for _ in range(NUM_ARRIVING)]
    stop = threading.Event()
    with ThreadPoolExecutor(NUM_STREAMS) as threads:
        stories = [
            [{"role": "user", "content": f"Tell a long story about the number {n}."}] for n in range(NUM_STREAMS)
        ]
        streams = [threads.submit(chat, url, story, 3000, stop) for story in stories]
        time.sleep(1)
        replies = [chat(url, messages, 1) for messages in chats]
        time.sleep(0.5)
        stop.set()
    start = replies[0].sent_at
    end = replies[-1].arrivals[0]
    assert all(each.result().arrivals[-1] > end for each in streams), "a stream ended before the last image"
    pairs = (pair for each in streams for pair in itertools.pairwise(each.result().arrivals))
    found = sorted(later - earlier for earlier, later in pairs if later > start and earlier < end)
    return {
        "gap_median_ms": 1e3 * statistics.median(found),
        "gap_slowest_percent_ms": 1e3 * statistics.mean(found[int(0.99 * len(found)) :]),
        "gap_max_ms": 1e3 * found[-1],
        "first_under_load_s": statistics.mean(each.first_token_s for each in replies),
    }


def measure(url: str, turns: int) -> dict[str, float]:
    """Return each figure's median."""
    two_turns(url)  # a server's first image takes longer
    runs = [two_turns(url) | gaps(url) for _ in range(turns)]
    return {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url")
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    if given.url:
        print(measure(given.url, given.turns))
        return
    with without_drafts(REAL_VISION_MODEL) as cluster:
        print(measure(str(cluster.http.base_url), given.turns))


if __name__ == "__main__":
    main()
