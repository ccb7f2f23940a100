"""One request's tokens. Every step computes the whole sequence again, which a tiny model can afford."""

from collections import Counter
from dataclasses import dataclass, field

import llguidance
import numpy as np
import torch

from tensorrt_llm.executor.result import Logprob, RequestError


@dataclass
class Sequence:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    score: float = 0.0
    finish_reason: str | None = None


def logprob_entry(logprobs, token_id, count):
    """The likeliest tokens, and then the chosen one if it is not among them."""
    token_ids = [*logprobs.topk(count).indices.tolist(), token_id]
    return {i: Logprob(logprobs[i].item(), int((logprobs > logprobs[i]).sum()) + 1) for i in token_ids}


class Sampler:
    def __init__(self, llm, prompt, params, first_tokens):
        self._llm = llm
        self._prompt = prompt
        self._params = params
        self._random = torch.Generator().manual_seed(params.seed or 0)
        self._end_id = None if params.ignore_eos or params.end_id == -1 else params.end_id
        self._bad = [[i] for i in params.bad_token_ids or []]
        self._bad += [llm.tokenizer.encode(word, add_special_tokens=False) for word in params.bad or []]
        self._max_tokens = min(params.max_tokens, llm.max_seq_len - len(prompt))
        guide = params.guided_decoding if llm.args.guided_decoding_backend else None
        self._grammar = guide and self._compile(guide)
        self.sequences = first_tokens or [Sequence()]

    @property
    def done(self):
        return all(each.finish_reason for each in self.sequences)

    def step(self):
        """Finished beams keep their places, and compete with the live ones by their plain scores."""
        candidates = []
        for parent in self.sequences:
            candidates += [parent] if parent.finish_reason else self._children(parent)
        self.sequences = sorted(candidates, key=lambda each: -each.score)[: self._params.best_of]

    def _children(self, parent):
        params = self._params
        row = self._llm.logits(self._prompt + parent.token_ids)[-1]
        edited = self._edit(row.clone(), parent.token_ids)
        if params.use_beam_search or params.greedy:
            token_ids = edited.topk(params.best_of).indices.tolist()
        else:
            edited = self._filter(edited / (params.temperature or 1))
            token_ids = torch.multinomial(edited.softmax(-1), 1, generator=self._random).tolist()
        logprobs = (edited if params.logprobs_mode == "processed" else row).log_softmax(-1)
        for token_id in token_ids:
            entry = logprob_entry(logprobs, token_id, params.logprobs or 0)
            flat = params.logprobs_simple_format
            child = Sequence([*parent.token_ids, token_id], rows=[*parent.rows, row])
            child.logprobs = [*parent.logprobs, entry[token_id].logprob if flat else entry]
            child.score = parent.score + entry[token_id].logprob
            if token_id == self._end_id:
                child.finish_reason = "stop"
            elif len(child.token_ids) >= self._max_tokens:
                child.finish_reason = "length"
            elif token_id in (params.stop_token_ids or []):
                child.finish_reason = "stop"
                child.token_ids = child.token_ids if params.include_stop_str_in_output else parent.token_ids
            yield child

    def _edit(self, row, generated):
        params = self._params
        whole = self._prompt + generated
        if params.embedding_bias is not None:
            row += params.embedding_bias
        seen = list(set(whole))
        penalty = params.repetition_penalty or 1
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        if params.presence_penalty or params.frequency_penalty:
            for token_id, count in Counter(whole[min(params.prompt_ignore_length or 0, len(self._prompt)) :]).items():
                row[token_id] -= (params.presence_penalty or 0) + (params.frequency_penalty or 0) * count
        for *start, last in self._bad:
            if whole[len(whole) - len(start) :] == start:
                row[last] = -torch.inf
        if self._end_id is not None and len(generated) < (params.min_tokens or 0):
            row[self._end_id] = -torch.inf
        if self._grammar:
            matcher = self._grammar.deep_copy()
            matcher.consume_tokens(generated)
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            row[torch.from_numpy(allowed[: len(row)] == 0)] = -torch.inf
        return row

    def _filter(self, row):
        params = self._params
        row[row.softmax(-1) < (params.min_p or 0) * row.softmax(-1).max()] = -torch.inf
        if params.top_k:
            row[row < row.topk(min(params.top_k, len(row))).values[-1]] = -torch.inf
        if (params.top_p or 1) < 1:
            ordered, order = row.softmax(-1).sort(descending=True)
            row[order[ordered.cumsum(0) - ordered >= params.top_p]] = -torch.inf
        return row

    def _compile(self, guide):
        llm = self._llm
        kind = llguidance.LLMatcher
        tokenizer = llguidance.LLTokenizer(llm.tokenizer.backend_tokenizer.to_str(), llm.vocab_size, self._end_id)
        if guide.regex or guide.grammar:
            source = kind.grammar_from_regex(guide.regex) if guide.regex else kind.grammar_from_lark(guide.grammar)
        else:
            source = kind.grammar_from_json_schema(guide.json or {"type": "object"})
        matcher = kind(tokenizer, source, log_level=0)
        if matcher.is_error():
            raise RequestError(f"Guided decoding error: {matcher.get_error()}")
        return matcher
