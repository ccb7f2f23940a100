"""The outputs that a request can ask for besides its tokens. Each kind has a collector, which owns its state.

`Engine` gives a job one collector for each kind that its request asks for, so a plain request has none. The step calls
the hooks of `Collector`, and sends the pieces that they return. A new kind of output is a new subclass.
"""

from collections import Counter
from weakref import WeakSet

import numpy as np

from baton.engine.core.tables import Sequence
from baton.engine.runner import Rows, Runner
from baton.engine.sampling.sampler import Sampler
from baton.errors import BatonError
from baton.outputs import ChoiceDelta, LogitRows, Piece, PromptScores, RoutedExperts
from baton.requests.builder import Request

MAX_DEVICE_ROWS = 1024  # in all of an engine's buffers; a GPU's pool leaves room for them
_ROWS_PER_COPY = 64  # of a prompt's logits, which leave a GPU through scarce pinned memory


class Collector:
    """Gathers one kind of output for one job. Each hook does nothing unless a subclass overrides it."""

    # If this is true, the hooks that follow a draw read the step's logits, so the next step is not launched early.
    reads_logits = False

    def num_prompt_rows(self, start: int, stop: int) -> int:
        """Return how many of the last tokens in a chunk of the prompt need logits."""
        return 0

    def after_prompt_rows(self, logits: Rows, rows: range) -> list[Piece]:
        """Take the logits of a chunk of the prompt."""
        return []

    def after_prompt(self, prompt: Sequence, logits: Rows, row: int) -> list[Piece]:
        """Take the computed prompt, and the row that the first tokens were drawn from."""
        return []

    def after_token(self, sequence: Sequence, logits: Rows, row: int, delta: ChoiceDelta) -> list[Piece]:
        """Take a later token of an independent choice, which is not yet in the sequence, and its row."""
        return []


class PromptScoreCollector(Collector):
    """Collects `prompt_logprobs` and the context logits."""

    def __init__(self, request: Request, runner: Runner, sampler: Sampler) -> None:
        self._request = request
        self._runner = runner
        self._sampler = sampler
        self._num_sent = 0  # rows, which must not be sent again after a preemption

    def num_prompt_rows(self, start: int, stop: int) -> int:
        return max(stop - max(start, self._num_sent), 0)

    def after_prompt_rows(self, logits: Rows, rows: range) -> list[Piece]:
        params = self._request.params
        position = self._num_sent
        self._num_sent += len(rows)
        pieces: list[Piece] = []
        if params.return_context_logits:
            for at in range(0, len(rows), _ROWS_PER_COPY):
                some = rows[at : at + _ROWS_PER_COPY]
                pieces.append(LogitRows(None, position + at, self._runner.to_host(logits[some.start : some.stop])))
        following = self._request.prompt_ids[position + 1 : self._num_sent + 1]  # each row scores the token after it
        if params.prompt_logprobs is not None and following:
            samples = self._sampler.score(logits, rows.start, following, params.prompt_logprobs)
            logprobs = [sample.logprob for sample in samples if sample.logprob is not None]
            tops = [sample.top_logprobs for sample in samples if sample.top_logprobs is not None]
            pieces.append(PromptScores(position + 1, logprobs, tops))
        return pieces


class LogitsCollector(Collector):
    """Collects the generation logits. They stay on the device, and move to the host a chunk at a time."""

    reads_logits = True

    def __init__(self, request: Request, max_tokens: int, runner: Runner, buffers: "LogitsBuffers") -> None:
        params = request.params
        self._num_choices = params.n if params.use_beam_search else params.width
        self._chunk_size = min(params.logits_chunk_size or 1, max_tokens)
        self._runner = runner
        self._buffers = buffers
        self._open: dict[int, LogitsBuffer] = {}  # by choice

    def after_prompt(self, prompt: Sequence, logits: Rows, row: int) -> list[Piece]:
        on_host = self._runner.to_host(logits[row : row + 1])
        return [LogitRows(choice, 0, on_host) for choice in range(self._num_choices)]

    def after_token(self, sequence: Sequence, logits: Rows, row: int, delta: ChoiceDelta) -> list[Piece]:
        if sequence.choice not in self._open:
            self._open[sequence.choice] = self._buffers.new(self._chunk_size, width=1)
        buffer = self._open[sequence.choice]
        buffer.add(logits[row : row + 1])
        if delta.finish:
            del self._open[sequence.choice]
        elif not buffer.is_full:
            return []
        rows = buffer.flush()[:, 0]
        return [LogitRows(sequence.choice, delta.position + 1 - len(rows), rows)]


class RoutesCollector(Collector):
    """Collects the experts that each token was routed to. A cache has them, so a cached token is not computed again."""

    def __init__(self, request: Request, runner: Runner) -> None:
        self._num_prompt = len(request.prompt_ids)
        self._runner = runner
        self._index = [cache.kind for cache in runner.caches].index("routes")

    def after_prompt(self, prompt: Sequence, logits: Rows, row: int) -> list[Piece]:
        return [RoutedExperts(None, 0, self._read(prompt, range(self._num_prompt)))]

    def after_token(self, sequence: Sequence, logits: Rows, row: int, delta: ChoiceDelta) -> list[Piece]:
        positions = range(self._num_prompt, len(sequence.token_ids))
        if delta.finish and positions:
            return [RoutedExperts(sequence.choice, 0, self._read(sequence, positions))]
        return []

    def _read(self, sequence: Sequence, positions: range) -> np.ndarray:
        """Return [tokens, layers with experts, top k]."""
        cache = self._runner.caches[self._index]
        blocks = [sequence.tables[self._index][at // cache.span] for at in positions]
        slots = [at % cache.span for at in positions]
        rows = self._runner.to_host(self._runner.read_taps(self._index, blocks, slots))
        return rows.astype(np.int16).reshape(len(positions), len(cache.layers), -1)


class LogitsBuffer:
    """Holds up to `chunk_size` steps of `width` rows each. Off the device, each step is copied as it comes."""

    def __init__(self, runner: Runner, counters: Counter[str], *, chunk_size: int, width: int, on_device: bool) -> None:
        self._runner = runner
        self._counters = counters
        self._chunk_size = chunk_size
        self._width = width
        self.num_device_rows = chunk_size * width if on_device else 0
        self._rows = runner.new_rows(self.num_device_rows) if on_device else None
        self._on_host: list[np.ndarray] = []
        self.num_steps = 0

    @property
    def is_full(self) -> bool:
        return self.num_steps == self._chunk_size

    def add(self, rows: Rows) -> None:
        if self.is_full or len(rows) > self._width:
            raise BatonError("generation logits overflowed their buffer")
        if self._rows is None:
            self._on_host.append(np.pad(self._copy(rows), [(0, self._width - len(rows)), (0, 0)]))
        else:
            start = self.num_steps * self._width
            self._rows[start : start + len(rows)] = rows
        self.num_steps += 1

    def flush(self) -> np.ndarray:
        """Empty the buffer, and return its steps as [steps, width, vocabulary]."""
        num_steps = self.num_steps
        self.num_steps = 0
        if self._rows is not None:
            return self._copy(self._rows[: num_steps * self._width]).reshape(num_steps, self._width, -1)
        steps = np.stack(self._on_host)
        self._on_host = []
        return steps

    def _copy(self, rows: Rows) -> np.ndarray:
        self._counters["logits_copies"] += 1
        return self._runner.to_host(rows)


class LogitsBuffers:
    """Hands out an engine's room for logits. A buffer's share comes back once nothing refers to it."""

    def __init__(self, runner: Runner, counters: Counter[str]) -> None:
        self._runner = runner
        self._counters = counters
        self._open: WeakSet[LogitsBuffer] = WeakSet()

    def new(self, chunk_size: int, width: int) -> LogitsBuffer:
        fits = sum(each.num_device_rows for each in self._open) + chunk_size * width <= MAX_DEVICE_ROWS
        buffer = LogitsBuffer(self._runner, self._counters, chunk_size=chunk_size, width=width, on_device=fits)
        if fits:
            self._open.add(buffer)
        return buffer
