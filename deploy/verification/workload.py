"""The requests whose replies are compared. Their lengths suit the model's caches and the cluster's limits."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from baton.config import EngineConfig
from baton.errors import StartupError
from baton.models.architecture import Architecture, EntryIndexer, LatentAttention, parts_of
from baton.models.caches import caches_of, resume_unit
from baton.params import GuidedDecoding, SamplingParams

_LEAST_MODEL_LEN = 16  # a shorter reply repeats too little for a draft to be right
_REPLY_TOKENS = 48
# A worker admits a sequence with one block to spare, so only one that grows by more can make it preempt another.
_REPLY_BLOCKS = 3
# By device, a length that is more than a step takes by default (192 and 4,096 tokens), and that ends inside a block.
_LONG_PROMPT_TOKENS = {"cpu": 300, "cuda": 4500}
# The long prompt also passes the model's windows up to this width, and any length up to it from which an indexer has
# a choice. A longer prompt could take a CPU many minutes.
_WIDEST_WINDOW_TO_PASS = 1024
_MOST_ADAPTERS = 2  # two are enough to mix adapters in one batch
_SENTENCE = "On day {} the ferry left the harbour at dawn, and the pilot wrote the weather in the log."
_FORCED_TEXT = "The ferry left the harbour at dawn with (cars|mail|sheep), and it came back to the harbour at dusk"


@dataclass(frozen=True)
class Probe:
    """One request. The router cuts a text down to `num_prompt_tokens`, so no tokenizer is needed here."""

    name: str
    prompt: str | list[dict[str, Any]]  # a text, or the messages of a chat with images
    params: SamplingParams
    adapter: str | None = None
    num_prompt_tokens: int = 0

    @property
    def has_images(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def num_tokens(self) -> int:
        """The most tokens that its prompt and one choice have together."""
        assert self.params.max_tokens
        return self.num_prompt_tokens + self.params.max_tokens


@dataclass(frozen=True)
class Workload:
    """All probes, and those among them that suit a particular trial."""

    probes: list[Probe]
    greedy: Probe  # it has a short prompt, and all its choices would be equal
    batchable: list[Probe]  # they have one choice each, and they all fit in `num_blocks` at once
    cacheable: list[Probe]  # their prompts are long enough to leave something in the prefix cache
    num_blocks: int  # of a pool that holds any one probe, but not all of them
    can_preempt: bool
    unpassed_window: int | None = None  # the width of a window that no probe is long enough to slide
    unpassed_choice: int | None = None  # the length from which an indexer has a choice, if no probe reaches it


def make_workload(
    model: Architecture, engine: EngineConfig, max_model_len: int, adapters: Iterable[str], prompt: str | None = None
) -> Workload:
    """Make the probes for a cluster whose `engine` has its device settled. `prompt` is a text of the user's own."""
    if max_model_len < _LEAST_MODEL_LEN:
        raise StartupError(
            f"verifying takes sequences of {_LEAST_MODEL_LEN} tokens, and these options allow {max_model_len}: "
            "raise --max-model-len or --kv-blocks"
        )
    cached_tokens = resume_unit(caches_of(model, engine.with_blocks(1)))
    reaches = [keeper.kept.reach for keeper in model.keepers if not keeper.kept.is_state]
    windows = [reach + 1 for reach in reaches if reach + 1 < max_model_len]
    choices = [length for length in _first_choices(model) if length < max_model_len]
    past_limits = [limit + 2 * engine.block_size for limit in windows + choices if limit <= _WIDEST_WINDOW_TO_PASS]
    long_tokens = max([_LONG_PROMPT_TOKENS[engine.device], *past_limits])
    reply_tokens = reply_length(engine)

    def probe(name: str, num_prompt: int, text: str | None = None, adapter: str | None = None, **fields: Any) -> Probe:
        num_prompt = min(num_prompt, max_model_len * 3 // 4)  # the rest is for the reply
        params = SamplingParams(
            truncate_prompt_tokens=num_prompt,
            max_tokens=min(reply_tokens, max_model_len - num_prompt),
            ignore_eos="guided_decoding" not in fields,
            logprobs=5,
            seed=num_prompt,
            return_timeline=True,
            **fields,
        )
        return Probe(name, text or _text_of(num_prompt), params, adapter, num_prompt)

    greedy = probe("greedy", 5, temperature=0)
    batchable = [
        greedy,
        probe("sampled", cached_tokens + 21, temperature=0.8, top_p=0.95),
        probe("penalties", 23, temperature=1.0, top_k=40, repetition_penalty=1.2, prompt_logprobs=1),
        probe("three tokens", 3, **three_tokens(model)),
        # A grammar drafts the text that it forces. Those drafts are right even where a trained drafter never is.
        probe("grammar", 7, temperature=1.0, guided_decoding=GuidedDecoding(regex=_FORCED_TEXT)),
    ]
    for name in itertools.islice(adapters, _MOST_ADAPTERS):
        batchable.append(probe(f"adapter {name}", 11, adapter=name, temperature=0.8))
    others = [probe("long prompt", long_tokens, temperature=0), probe("two choices", 9, n=2)]
    if prompt:
        others.append(probe("--prompt", long_tokens, text=prompt, temperature=0))
    probes = others + batchable
    longest = max(each.num_tokens for each in probes)
    return Workload(
        probes=probes,
        greedy=greedy,
        batchable=batchable,
        cacheable=[each for each in probes if each.num_prompt_tokens > cached_tokens and not each.params.scores_prompt],
        num_blocks=max(
            sum(blocks_of(each, engine) for each in batchable), *(blocks_of(each, engine) for each in others)
        ),
        can_preempt=max_model_len >= _REPLY_BLOCKS * engine.block_size,
        unpassed_window=min((width for width in windows if width >= longest), default=None),
        unpassed_choice=min((length for length in choices if length >= longest), default=None),
    )


def reply_length(engine: EngineConfig) -> int:
    return max(_REPLY_TOKENS, _REPLY_BLOCKS * engine.block_size)


def blocks_of(probe: Probe, engine: EngineConfig) -> int:
    return probe.params.n * (engine.blocks_for(probe.num_tokens) + 1)  # with the block that the worker keeps spare


def three_tokens(model: Architecture) -> dict[str, Any]:
    """Return the settings of a reply that has only three tokens, which are about equally likely.

    Such a reply repeats itself. So on any model, drafts from earlier text are often right and often wrong, and a
    sampler that looks at the drafts soon draws another token. The ids are from the middle of the vocabulary, since
    special tokens lie at its ends.
    """
    return {"temperature": 100, "allowed_token_ids": [model.vocab_size // 2 + offset for offset in range(3)]}


def _first_choices(model: Architecture) -> list[int]:
    """Return the length at which each indexer first has more entries than it takes. Until then, it scores none."""
    of_tokens = [part.top_k + 1 for part in parts_of(model, LatentAttention) if part.top_k]
    of_groups = [(part.top_k + 1) * part.keys.kept.stride for part in parts_of(model, EntryIndexer)]
    return of_tokens + of_groups


def _text_of(num_tokens: int) -> str:
    """Return a text with at least that many words, and so with at least that many tokens."""
    num_sentences = num_tokens // len(_SENTENCE.split()) + 1
    return " ".join(_SENTENCE.format(day) for day in range(1, num_sentences + 1))
