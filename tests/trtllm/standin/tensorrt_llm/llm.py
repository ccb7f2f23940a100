"""The engine. What tests read or set here beyond the real API is gathered in `LLM.probe`."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from tensorrt_llm.executor.result import CompletionOutput, RequestError, RequestOutput
from tensorrt_llm.params import KvCacheConfig, LlmArgs, SamplingParams, require
from tensorrt_llm.sampler import Sampler, Sequence, logprob_entry

BLOCK_BYTES = 1000
ENGINES = []  # every LLM that has not been shut down
# What tests set or read of the machine.
HOST = SimpleNamespace(
    name="a-host-whose-name-is-too-long-for-open-mpi", can_spawn=True, pool_tokens=2**20, num_ranks=0
)
HOST.usage_reports = 0
_RANK = [sys.executable, "-c", "import sys, time; sys.stdin.read(); time.sleep(0.5)", "mpi4py.futures.server"]


@dataclass(eq=False)
class Call:
    prompt: list
    params: SamplingParams
    streaming: bool
    disaggregated: object
    cache_salt: str | None
    aborted: bool = False

    @property
    def kind(self):
        return self.disaggregated.request_type if self.disaggregated else "context_and_generation"


@dataclass
class Probe:
    calls: list = field(default_factory=list)
    active: dict = field(default_factory=dict)  # call -> blocks
    handoffs: dict = field(default_factory=dict)  # file -> blocks; one is held for as long as its file exists
    timeouts: int = 0
    no_steps: threading.Event = field(default_factory=threading.Event)
    no_transfers: threading.Event = field(default_factory=threading.Event)
    healthy: bool = True

    @property
    def held_blocks(self):
        return sum(self.active.copy().values()) + sum(n for file, n in self.handoffs.copy().items() if file.exists())


class LLM:
    def __init__(self, model, tokenizer=None, **kwargs):
        unknown = kwargs.keys() - LlmArgs.__dataclass_fields__.keys()
        require(not unknown, f"LLM got invalid argument: {', '.join(unknown)}")
        self.args = LlmArgs(**kwargs)
        if not os.environ.get("TRTLLM_NO_USAGE_STATS"):
            HOST.usage_reports += 1
        if len(os.environ.get("PMIX_HOSTNAME") or HOST.name) > 30 or not HOST.can_spawn:
            threading.Event().wait()
        self.probe = Probe()
        self.args.kv_cache_config = self.args.kv_cache_config or KvCacheConfig()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        is_loaded = isinstance(tokenizer, transformers.PreTrainedTokenizerBase)
        self.tokenizer = tokenizer if is_loaded else transformers.AutoTokenizer.from_pretrained(tokenizer or model)
        self.vocab_size = self._model.config.vocab_size
        self.args.max_seq_len = self.args.max_seq_len or self._model.config.max_position_embeddings
        config = self.args.kv_cache_config
        self._num_blocks = (config.max_tokens or HOST.pool_tokens) // config.tokens_per_block
        self.max_seq_len = min(self.args.max_seq_len, self._num_blocks * config.tokens_per_block)  # not in `args`
        self._ranks = [subprocess.Popen(_RANK, stdin=subprocess.PIPE) for _ in range(HOST.num_ranks)]
        self._folder = tempfile.TemporaryDirectory(prefix="trtllm-standin-")
        self._ids = itertools.count(1)
        self._cached = set()
        self._tasks = set()
        ENGINES.append(self)

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        lora_request=None,
        prompt_adapter_request=None,
        streaming=False,
        kv_cache_retention_config=None,
        disaggregated_params=None,
        trace_headers=None,
        _postproc_params=None,
        scheduling_params=None,
        conversation_params=None,
        cache_salt=None,
        priority=0.5,
    ):
        if not self._check_health():
            raise RuntimeError("LLM is shutting down")
        if not isinstance(sampling_params, SamplingParams) or {type(each) for each in inputs} != {int}:
            raise TypeError("the inputs must be a list of int, with SamplingParams")
        call = Call(inputs, copy(sampling_params), streaming, disaggregated_params, cache_salt)
        self.probe.calls.append(call)
        in_one_step = not self.args.enable_chunked_prefill and call.kind != "generation_only"
        if in_one_step and len(inputs) > self.args.max_num_tokens:
            limit = f"should not exceed max_num_tokens ({self.args.max_num_tokens})"
            raise RequestError(f"The sum of prompt length ({len(inputs)}), query length (0) {limit}")

        def abort():
            call.aborted = True

        result = RequestOutput(sampling_params.n, abort)
        self._tasks.add(task := asyncio.create_task(self._serve(call, self._prepare(call), result._responses)))
        task.add_done_callback(self._tasks.discard)
        return result

    def _check_health(self):
        return self.probe.healthy and self in ENGINES

    def shutdown(self):
        ENGINES[:] = [each for each in ENGINES if each is not self]
        self._folder.cleanup()
        for rank in self._ranks:
            rank.stdin.close()

    def get_kv_cache_capacity(self):
        size = self.args.kv_cache_config.tokens_per_block
        return {"maxNumBlocks": self._num_blocks, "tokensPerBlock": size, "maxNumTokens": self._num_blocks * size}

    @torch.no_grad()
    def logits(self, token_ids):
        return self._model(torch.tensor([token_ids]), use_cache=False).logits[0]

    def _prepare(self, call):
        params = replace(call.params, max_tokens=1) if call.kind == "context_only" else copy(call.params)
        if params.end_id is None:
            params.end_id = self.tokenizer.eos_token_id
            listed = self._model.generation_config.eos_token_id
            params.stop_token_ids = [
                *(params.stop_token_ids or []),
                *(listed if isinstance(listed, list) else [listed]),
            ]
        elif params.bad or params.stop:
            raise RuntimeError("bad and stop are not processed by the tokenizer")
        return params

    def _validate(self, call):
        args = self.args
        params = call.params
        if (width := params.best_of if params.use_beam_search else 1) != args.max_beam_width:
            raise RequestError(f"Request beam width {width} is not equal to max_beam_width {args.max_beam_width}")
        if params.best_of > 1 and not params.use_beam_search:
            raise NotImplementedError("the stand-in samples one sequence for a request")
        if call.disaggregated and not (args.cache_transceiver_config and args.cache_transceiver_config.backend):
            raise RequestError("kv_cache_transceiver is disabled")
        if len(call.prompt) >= self.max_seq_len:
            limit = f"This model's maximum context length is {self.max_seq_len} tokens"
            raise RequestError(f"{limit}, and the messages have {len(call.prompt)}")
        if params.max_tokens < 1:
            raise RequestError("max_tokens must be positive")

    async def _serve(self, call, params, responses):
        self.probe.active[call] = -(-len(call.prompt) // self.args.kv_cache_config.tokens_per_block)
        try:
            self._validate(call)
            await self._generate(call, params, responses.put_nowait)
        except Exception as error:
            responses.put_nowait(error)
        finally:
            del self.probe.active[call]

    async def _wait(self, call, blocked):
        await asyncio.sleep(0.001)
        while blocked.is_set() and not call.aborted and self._check_health():
            await asyncio.sleep(0.001)
        if not self._check_health():
            raise RuntimeError("the engine is dead")

    async def _generate(self, call, params, respond):
        pulls = call.kind == "generation_only"
        first = await self._pull(call) if pulls else None
        sampler = Sampler(self, call.prompt, params, first)
        response = {} if pulls else self._read_prompt(call)
        if first and call.streaming:
            respond({"outputs": self._outputs(call, first)})
        while not sampler.done:
            await self._wait(call, self.probe.no_steps)
            if call.aborted:
                return respond({"finished": True, "outputs": [CompletionOutput(0, finish_reason="cancelled")]})
            sampler.step()
            outputs = self._outputs(call, sampler.sequences)
            if call.params.prompt_logprobs is not None and not pulls:
                targets = [*call.prompt[1:], outputs[0].token_ids[0]][response["cached_tokens"] :]
                rows = self.logits(call.prompt)[response["cached_tokens"] :].log_softmax(-1)
                count = call.params.prompt_logprobs
                outputs[0].prompt_logprobs = [logprob_entry(*pair, count) for pair in zip(rows, targets, strict=True)]
            if call.kind == "context_only":
                self._hand_off(call, outputs)
            if call.streaming or sampler.done:
                respond(response | {"outputs": outputs, "finished": sampler.done})

    def _read_prompt(self, call):
        config = self.args.kv_cache_config
        ends = range(config.tokens_per_block, len(call.prompt), config.tokens_per_block)
        blocks = {(call.cache_salt, *call.prompt[:end]) for end in ends if config.enable_block_reuse}
        num_cached = len(blocks & self._cached) * config.tokens_per_block
        self._cached |= blocks
        logits = self.logits(call.prompt)[num_cached:] if call.params.return_context_logits else None
        return {"cached_tokens": num_cached, "context_logits": logits}

    def _outputs(self, call, sequences):
        params = call.params
        outputs = []
        for index, each in enumerate(sequences[: params.n]):
            output = CompletionOutput(index, token_ids=each.token_ids, finish_reason=each.finish_reason)
            if params.logprobs is not None:
                output.logprobs = each.logprobs
                output.cumulative_logprob = each.score
            if params.return_generation_logits and each.rows:
                output.generation_logits = torch.stack(each.rows[-1:] if call.streaming else each.rows)
            if params.return_perf_metrics:
                size = self.probe.active[call] * BLOCK_BYTES * (call.kind == "generation_only")
                output.request_perf_metrics = SimpleNamespace(timing_metrics=SimpleNamespace(kv_cache_size=size))
            output.disaggregated_params = call.disaggregated
            outputs.append(output)
        return outputs

    def _hand_off(self, call, outputs):
        if all(output.finish_reason != "length" for output in outputs):
            return
        request_id = next(self._ids)
        tokens = [output.token_ids[0] for output in outputs]
        file = Path(self._folder.name) / str(request_id)
        ticket = replace(call.disaggregated, first_gen_tokens=tokens, ctx_request_id=request_id)
        ticket.opaque_state = os.fsencode(file)
        ticket.first_gen_log_probs = [output.logprobs[0] for output in outputs if output.logprobs] or None
        ticket.first_gen_logits = [each.generation_logits for each in outputs]
        file.write_text(json.dumps(_handoff_key(call.prompt, ticket)))
        self.probe.handoffs[file] = self.probe.active[call]
        for output in outputs:
            output.disaggregated_params = ticket
        if timeout_ms := self.args.cache_transceiver_config.kv_transfer_timeout_ms:
            asyncio.get_running_loop().call_later(timeout_ms / 1000, self._expire, file)

    def _expire(self, file):
        self.probe.timeouts += file.exists()
        file.unlink(missing_ok=True)

    async def _pull(self, call):
        """An abort that comes first leaves the context engine holding its blocks."""
        await self._wait(call, self.probe.no_transfers)
        ticket = call.disaggregated
        file = Path(os.fsdecode(ticket.opaque_state))
        if call.aborted or not file.exists():
            raise RequestError("Error in kv cache transfer for generation requests")
        assert json.loads(file.read_text()) == _handoff_key(call.prompt, ticket), "the KV is another request's"
        file.unlink()
        sequences = [Sequence([token_id]) for token_id in ticket.first_gen_tokens]
        for sequence, entry in zip(sequences, ticket.first_gen_log_probs or [], strict=False):
            sequence.logprobs = [entry]
            sequence.score = entry[sequence.token_ids[0]].logprob if isinstance(entry, dict) else entry
        return sequences


def _handoff_key(prompt, ticket):
    return [prompt, ticket.first_gen_tokens, ticket.ctx_request_id, ticket.disagg_request_id]
