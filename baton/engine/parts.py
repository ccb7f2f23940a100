"""All of a backend that depends on its device."""

from collections.abc import Callable
from typing import NamedTuple

from baton.engine.kv.transfer import KvMover
from baton.engine.runner import ImageEncoder, Runner, StageRunner
from baton.engine.sampling.routines import Routines
from baton.worker.cores import BurstHold


class DeviceParts(NamedTuple):
    runner: StageRunner
    draft_runner: Runner | None
    routines: Routines
    movers: list[KvMover]  # by cache
    on_loss: Callable[[Callable[[BaseException], object]], None] | None = None  # takes what to call if a rank dies
    draft_routines: Routines | None = None  # a head may have a vocabulary of its own
    burst_hold: BurstHold | None = None  # only where workers share cores
    image_encoder: ImageEncoder | None = None  # only the last stage has one, and only if the model has a tower
