"""Turn a scheduled step into the model's input, and remember which rows of its output are whose."""

from dataclasses import dataclass, field

from baton.config import EngineConfig
from baton.engine.job import Job
from baton.engine.models.runner import Chunk
from baton.engine.sampling.rejection import Draft
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Work
from baton.engine.speculation.drafters import Drafter, Want
from baton.engine.speculation.pace import Pace

# While a step is bound by reading the weights, more rows are nearly free. Past that, drafts do not pay.
_FREE_ROWS, _FREE_GPU_ROWS = 16, 64


@dataclass(slots=True)
class Task:
    job: Job
    work: Work
    drafts: list[Draft] = field(default_factory=list)
    first_row: int = 0
    num_rows: int = 0
    num_accepted: int = 0  # of the drafts


def add_drafts(tasks: list[Task], drafter: Drafter, scheduler: Scheduler, config: EngineConfig) -> None:
    decoding = [task for task in tasks if task.work.samples and not (task.work.group.trunk or task.work.group.lockstep)]
    free_rows = _FREE_GPU_ROWS if config.device == "cuda" else _FREE_ROWS
    share = min(config.max_draft_len, free_rows // max(len(decoding), 1) - 1)
    wanting, wants = [], []
    for task in decoding if share > 0 else ():
        job, (sequence,) = task.job, task.work.group.sequences
        assert job.criteria.max_tokens is not None
        room = len(job.request.prompt_ids) + job.criteria.max_tokens - len(sequence.token_ids) - 1
        if count := scheduler.stretch(
            sequence, min(job.paces.setdefault(sequence.choice, Pace()).wanted(), share, room)
        ):
            wanting.append(task)
            wants.append(Want(job.request, sequence, count))
    for task, drafts in zip(wanting, drafter.propose(wants), strict=True):
        task.drafts = drafts


def make_chunks(tasks: list[Task]) -> list[Chunk]:
    chunks, num_rows = [], 0
    for task in tasks:
        task.first_row, group = num_rows, task.work.group
        for sequence, stop in task.work.pieces:
            start = sequence.num_computed
            token_ids, num_outputs = sequence.token_ids[start:stop], int(task.work.samples)
            if task.drafts:
                token_ids += [draft.token_id for draft in task.drafts]
                num_outputs += len(task.drafts)
            elif not group.sequences and task.job.request.params.scores_prompt:
                num_outputs = max(stop - max(start, task.job.num_scored), 0)
            chunks.append(Chunk(token_ids, start, sequence.block_ids, num_outputs))
            num_rows += num_outputs
        task.num_rows = num_rows - task.first_row
    return chunks
