"""A strict stand-in for TensorRT-LLM's LLM API, with transformers on a CPU as its engine.

It has the real signatures, refuses what the real package refuses, and keeps its awkward sides:

- outputs are cumulative, but a stream has only the newest row of logits;
- a `generation_only` output repeats the first token and never judges it, so `max_tokens=1` gives two;
- a context engine holds a handoff's blocks until they are pulled or time out, and `abort` does not free them;
- a stop id is cut from the tokens, `min_tokens` holds back only `end_id`, and cached tokens have no logits;
- a seed's random numbers start afresh with each request;
- its grammars are Lark alone, and it lowers `max_seq_len` to its pool without saying so in `args`;
- it reports usage unless told not to, hangs under a long host name, and shuts down without waiting for its ranks.

KV travels through a file, so with the folder above on PYTHONPATH it also serves under `baton serve`.
"""

from tensorrt_llm.llmapi import LLM, DisaggregatedParams, SamplingParams

__version__ = "1.3.0rc29"
__all__ = ["LLM", "DisaggregatedParams", "SamplingParams"]
