"""Which of its interchangeable shapes a kernel is launched in: the default, or what `baton tune` found for this GPU.

A site is one kernel on one size of problem. A candidate must give the default's very bits, so it decides only speed.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import triton
from torch import Tensor

from baton.storage.cache import cache_folder, replacing, source_digest

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_LEAST_GAIN = 1.02  # less is noise

Shape = TypeVar("Shape", bound=tuple[int, ...])
Timer = Callable[[Callable[[], object]], float]  # the milliseconds of a launch


class Finding(NamedTuple):
    winner: tuple[int, ...]
    default_ms: float
    winner_ms: float
    num_dropped: int  # that round differently


class Tuner:
    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self.findings: dict[str, Finding] = {}  # by site

    def examine(self, site: str, shapes: Sequence[Shape], launch: Callable[[Shape, Tensor], None], out: Tensor) -> None:
        """The first shape is the default. Results are also compared in float32, where no rounding hides anything."""

        def bits(shape: Shape) -> list[Tensor]:
            results = [torch.zeros_like(out, dtype=dtype) for dtype in (out.dtype, torch.float32)]
            for result in results:
                launch(shape, result)
            return [result.view(torch.uint8) for result in results]

        expected = bits(shapes[0])
        times = {}
        num_dropped = 0
        for shape in dict.fromkeys(shapes):
            with suppress(triton.OutOfResources):
                if all(map(torch.equal, bits(shape), expected)):
                    times[shape] = self._timer(partial(launch, shape, out))
                else:
                    num_dropped += 1
        best = min(times, key=times.__getitem__)
        winner = best if times[best] * _LEAST_GAIN < times[shapes[0]] else shapes[0]
        self.findings[site] = Finding(winner, times[shapes[0]], times[winner], num_dropped)


_tuners: list[Tuner] = []


@contextmanager
def tuning(timer: Timer) -> Iterator[Tuner]:
    """Within the block, each site is examined the first time that it is launched."""
    _tuners.append(Tuner(timer))
    try:
        yield _tuners[-1]
    finally:
        _tuners.pop()


def best_shape(site: str, shapes: Sequence[Shape], launch: Callable[[Shape, Tensor], None], out: Tensor) -> Shape:
    """Return the site's winner, or else the first shape. A tuner calls `launch`, which must write nothing but `out`."""
    if _tuners and site not in _tuners[-1].findings:
        _tuners[-1].examine(site, shapes, launch, out)
    winner = winners(out.device).get(site)
    return next((shape for shape in shapes if shape == winner), shapes[0])


def launch_best(site: str, shapes: Sequence[Shape], launch: Callable[[Shape, Tensor], None], out: Tensor) -> None:
    launch(best_shape(site, shapes, launch, out), out)


def file_of(device: torch.device) -> Path:
    """Other kernels or another compiler may round otherwise, so they are part of the name."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    name = re.sub(r"[^\w.]+", "-", f"{name} triton {triton.__version__} {source_digest('engine/torch/kernels/cuda')}")
    return cache_folder("tuning") / f"{name}.json"


@cache
def winners(device: torch.device) -> dict[str, tuple[int, ...]]:
    path = file_of(device)
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] != FORMAT_VERSION:
            raise ValueError(f"its version is {saved['version']!r}")
        return {site: tuple(shape) for site, shape in saved["winners"].items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        logger.warning("cannot read %s, so the kernels take their default shapes: %r", path, error)
        return {}


def save(device: torch.device, findings: dict[str, Finding]) -> Path:
    """Sites of other models stay."""
    kept = winners(device) | {site: finding.winner for site, finding in findings.items()}
    with replacing(path := file_of(device)) as file:
        file.write(json.dumps({"version": FORMAT_VERSION, "winners": kept}, indent=1).encode())
    winners.cache_clear()
    return path
