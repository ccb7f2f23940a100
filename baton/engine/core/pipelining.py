"""The steps that a worker with stages has under way.

The loop sends steps while there is room, and then finishes the oldest. A step's KV is recorded when it is sent, so a
prompt's next chunk can follow it at once. A group that draws a token is in no other step until its own is collected.
"""

import math
import time
from collections import Counter, deque
from typing import NamedTuple

from baton.engine.core.scheduler import Scheduler
from baton.engine.core.step import Step, Stepper
from baton.engine.runner import Pipeline


class _Sent(NamedTuple):
    step: Step
    sent_at: float
    num_prompt_tokens: int


class Finished(NamedTuple):
    step: Step  # with its logits
    num_prompt_tokens: int
    seconds: float  # that it has added to the worker's time, which is less than its own if it followed another step


class StepQueue:
    """Owns the order of the steps in a pipeline. Only the engine's loop changes it."""

    def __init__(self, pipeline: Pipeline, stepper: Stepper, scheduler: Scheduler, counters: Counter[str]) -> None:
        self.pipeline = pipeline
        self.is_waiting = False  # for the stages; a watchdog reads it
        self._stepper = stepper
        self._scheduler = scheduler
        self._counters = counters
        self._sent: deque[_Sent] = deque()  # the oldest first
        self._finished_at = 0.0

    @property
    def is_empty(self) -> bool:
        return not self._sent

    @property
    def has_room(self) -> bool:
        """Each stage takes one step. One more waits before the first stage, which would otherwise idle."""
        return len(self._sent) < self.pipeline.num_stages + 1

    def max_decoding(self) -> int:
        """Return how many groups may decode in the next step, so that each stage has an equal batch of them.

        More batches than stages would only read the weights more often.
        """
        num_stages = self.pipeline.num_stages
        num_batches = sum(_decodes(each.step) for each in self._sent)
        if num_batches >= num_stages:
            return 0
        num_decoding = sum(not group.trunk for group in self._scheduler.running)
        return math.ceil(num_decoding / num_stages)

    def send(self, step: Step) -> None:
        self.pipeline.send(step.chunks)
        num_before = self._counters["prompt_tokens_computed"]
        self._stepper.record_sent(step)
        self._sent.append(_Sent(step, time.perf_counter(), self._counters["prompt_tokens_computed"] - num_before))

    def finish_oldest(self) -> Finished:
        step, sent_at, num_prompt_tokens = self._sent.popleft()
        self.is_waiting = True
        step.logits = self.pipeline.finish()
        self.is_waiting = False
        began_at = max(sent_at, self._finished_at)
        self._finished_at = time.perf_counter()
        if step.launched_at:
            step.launched_at = began_at
        return Finished(step, num_prompt_tokens, self._finished_at - began_at)


def _decodes(step: Step) -> bool:
    return any(work.samples and not work.group.trunk for work in step.works)
