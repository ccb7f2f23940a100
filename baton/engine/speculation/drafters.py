"""Where drafts come from: earlier in the sequence, or a smaller model."""

from array import array
from typing import NamedTuple, Protocol

from baton.engine.core.scheduler import Sequence
from baton.engine.runner import Chunk, Runner
from baton.engine.sampling.rejection import Draft
from baton.engine.sampling.sampler import Draw, Sampler
from baton.outputs import Sample
from baton.requests.builder import Request

_NGRAM_SIZES = (4, 3, 2)
_NGRAM_WINDOW = 8192  # tokens searched, so that the cost of a step does not grow with a long context
_CATCH_UP_TOKENS = 128  # of prompts that the draft model reads in one step, so that streams go on meanwhile


class DraftRequest(NamedTuple):
    request: Request
    sequence: Sequence  # its blocks have room for the drafts
    length: int


class Drafter(Protocol):
    def propose(self, requests: list[DraftRequest]) -> list[list[Draft]]:
        """For each request, at most `length` drafts."""

    def copy_block(self, source: int, target: int) -> None: ...

    def close(self) -> None: ...


class NgramDrafter:
    """Guesses that what followed the sequence's last few tokens before will follow them again."""

    def propose(self, requests: list[DraftRequest]) -> list[list[Draft]]:
        return [
            [Draft(token_id) for token_id in _continuation(each.sequence.token_ids, each.length)] for each in requests
        ]

    def copy_block(self, source: int, target: int) -> None:
        pass  # it keeps no KV

    def close(self) -> None:
        pass


def _continuation(token_ids: list[int], count: int) -> list[int]:
    window = token_ids[-_NGRAM_WINDOW:]
    packed = array("i", window).tobytes()
    for size in _NGRAM_SIZES:
        at = len(packed) - 4
        while (at := packed.rfind(packed[-4 * size :], 0, at)) > 0 and at % 4:
            at += 4 * size - 1  # a match across token boundaries: look further back
        if at >= 0:
            following = window[at // 4 + size :]  # if it is short, the text is in a loop
            return (following[:count] * count)[:count]
    return []


class ModelDrafter:
    """The draft model keeps its KV in a pool of its own, under the same block ids as the target's.

    It draws with the target's random numbers, so the two agree more often than independent draws would.
    """

    def __init__(self, runner: Runner, sampler: Sampler, keep_distributions: bool) -> None:
        self._runner = runner
        self._sampler = sampler
        self._keep_distributions = keep_distributions

    def copy_block(self, source: int, target: int) -> None:
        self._runner.copy_block(source, target)

    def close(self) -> None:
        self._runner.close()

    def propose(self, requests: list[DraftRequest]) -> list[list[Draft]]:
        drafts: list[list[Draft]] = [[] for _ in requests]
        chunks, active = self._catch_up(requests)
        params = [each.request.params.unchecked(logprobs=None, best_of=None) for each in requests]
        while chunks:
            logits = self._runner.forward(chunks)
            draws = []
            for row, index in enumerate(active):
                request, sequence, _ = requests[index]
                position = len(sequence.token_ids) + len(drafts[index]) - len(request.prompt_ids)
                draws.append(Draw(row, params[index], sequence.choice, position))
            samples = self._sampler.sample(logits, draws) if draws else []
            chunks = []
            drawing = active
            active = []
            for slot, (index, sample) in enumerate(zip(drawing, samples, strict=True)):
                if not isinstance(sample, Sample):
                    continue
                keep = self._keep_distributions and not params[index].greedy
                drafts[index].append(Draft(sample.token_id, self._sampler.distribution(slot) if keep else None))
                _, sequence, count = requests[index]
                if len(drafts[index]) < count:
                    chunks.append(Chunk([sample.token_id], sequence.num_drafted, sequence.block_ids, 1))
                    sequence.num_drafted += 1
                    active.append(index)
        return drafts

    @staticmethod
    def _catch_up(requests: list[DraftRequest]) -> tuple[list[Chunk], list[int]]:
        """Chunks for the tokens that the draft model has not seen, and the requests that are then up to date."""
        chunks = []
        active = []
        budget = _CATCH_UP_TOKENS
        for index, (_, sequence, _) in enumerate(requests):
            start = sequence.num_drafted
            sequence.num_drafted = stop = min(len(sequence.token_ids), start + max(budget, 2))
            current = stop == len(sequence.token_ids)
            chunks.append(Chunk(sequence.token_ids[start:stop], start, sequence.block_ids, int(current)))
            active += [index] * current
            budget -= stop - start
        return chunks, active
