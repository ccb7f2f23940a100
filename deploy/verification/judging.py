"""How the replies of each trial are compared with the reference, and how the result is shown."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import zip_longest
from typing import NamedTuple

from baton.deploy.verification.trials import Trial
from baton.outputs import RequestOutput, TopLogprobs

REFERENCE = "alone"


class Outcome(Enum):
    """Each value is the word in the table. The words of those that fail the command are in capitals."""

    REFERENCE = "reference"
    SAME = "same"
    SKIPPED = "skipped"
    DIFFERENT = "DIFFERENT"
    NOT_RUN = "NOT RUN"  # the counters do not show the path that the trial is about
    ERROR = "ERROR"


_FAILURES = Outcome.DIFFERENT, Outcome.NOT_RUN, Outcome.ERROR


@dataclass(frozen=True)
class Row:
    """One line of the table."""

    path: str
    outcome: Outcome
    detail: str  # the evidence, the reason for a skip, or the error
    num_tokens: int = 0  # that were compared
    difference: str | None = None  # where the first one is

    @property
    def has_failed(self) -> bool:
        return self.outcome in _FAILURES


class _Fact(NamedTuple):
    """One thing in a reply that must not depend on how it was served."""

    name: str
    bits: object  # what is compared
    shown: object


def judge(results: Mapping[str, Trial | Row]) -> list[Row]:
    """Compare each trial with the one named `REFERENCE`. A path that has no trial has its row already."""
    reference = results[REFERENCE]
    assert isinstance(reference, Trial)
    expected = {probe.name: output for probe, output in reference.replies}
    return [each if isinstance(each, Row) else _judge(path, each, expected) for path, each in results.items()]


def _judge(path: str, trial: Trial, expected: Mapping[str, RequestOutput]) -> Row:
    choices = [choice for _, output in trial.replies for choice in output.outputs]
    num_tokens = sum(len(choice.token_ids) for choice in choices)
    differences = [
        f"In the reply to the request {probe.name!r}, {difference}."
        for probe, output in trial.replies
        if (difference := first_difference(output, expected[probe.name]))
    ]
    if differences:
        summary = f"{len(differences)} of {len(trial.replies)} replies differ. {differences[0]}"
        return Row(path, Outcome.DIFFERENT, trial.evidence, num_tokens, summary)
    if not num_tokens or any(len(choice.logprobs) != len(choice.token_ids) for choice in choices):
        return Row(path, Outcome.NOT_RUN, "the replies lack tokens or logprobs to compare", num_tokens)
    if not trial.has_run:
        return Row(path, Outcome.NOT_RUN, trial.evidence, num_tokens)
    return Row(path, Outcome.REFERENCE if path == REFERENCE else Outcome.SAME, trial.evidence, num_tokens)


def first_difference(output: RequestOutput, expected: RequestOutput) -> str | None:
    """Say where a reply first differs from the expected one, or return None if all their bits are equal."""
    for found, wanted in zip_longest(_facts_of(output), _facts_of(expected)):
        if found is None or wanted is None or found.name != wanted.name:
            return f"there is {found.name if found else 'nothing'} in place of {wanted.name if wanted else 'the end'}"
        if found.bits != wanted.bits:
            return f"{found.name} is {found.shown!r:.200}, and alone it is {wanted.shown!r:.200}"
    return None


def _facts_of(output: RequestOutput) -> Iterator[_Fact]:
    """List a reply's facts in the order in which they were computed, so that the first difference is the cause."""
    for position, (logprob, top) in enumerate(zip_longest(output.prompt_logprobs, output.prompt_top_logprobs), 1):
        yield from _scores(f"prompt token {position}", logprob, top)
    for choice in output.outputs:
        of_choice = f" of choice {choice.index}" if len(output.outputs) > 1 else ""
        tokens = zip_longest(choice.token_ids, choice.logprobs, choice.top_logprobs)
        for position, (token_id, logprob, top) in enumerate(tokens):
            name = f"token {position}{of_choice}"
            yield _Fact(name, token_id, token_id)
            yield from _scores(name, logprob, top)
        yield _Fact(f"the text{of_choice}", choice.text, choice.text)
        yield _Fact(f"the finish reason{of_choice}", choice.finish_reason, choice.finish_reason)


def _scores(token: str, logprob: float | None, top: TopLogprobs | None) -> Iterator[_Fact]:
    if logprob is not None:
        yield _Fact(f"the logprob of {token}", _bits_of(logprob), logprob)
    if top is not None:
        bits = [(token_id, _bits_of(each)) for token_id, each in top.items()]
        yield _Fact(f"the list of top logprobs at {token}", bits, top)


def _bits_of(value: float) -> bytes:
    """Return a float's bytes. With `==`, 0.0 would equal -0.0, and a NaN would differ from itself."""
    return struct.pack("d", value)


def table(rows: Sequence[Row]) -> list[str]:
    """Return the lines of the table, and below it each path's first difference."""
    cells = [("path", "bits", "tokens", "evidence")]
    for row in rows:
        cells.append((row.path, row.outcome.value, f"{row.num_tokens:,}" if row.num_tokens else "-", row.detail))
    path_width, outcome_width, count_width = (max(len(line[column]) for line in cells) for column in range(3))
    lines = [
        f"{path:<{path_width}}  {outcome:<{outcome_width}}  {count:>{count_width}}  {detail}"
        for path, outcome, count, detail in cells
    ]
    differences = [f"{row.path}: {row.difference}" for row in rows if row.difference]
    return [*lines, "", *differences] if differences else lines


def conclusion(rows: Sequence[Row]) -> str:
    if failed := [row.path for row in rows if row.has_failed]:
        return f"FAILED: {'; '.join(failed)}."
    num_same = sum(row.outcome is Outcome.SAME for row in rows)
    skipped = [row.path for row in rows if row.outcome is Outcome.SKIPPED]
    passed = f"Passed: {num_same} paths ran, and each gave the same bits as a request alone."
    return f"{passed} Not checked: {'; '.join(skipped)}." if skipped else passed
