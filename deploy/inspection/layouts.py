"""Which ways of dividing a worker fit which GPUs, by the estimate with which a start refuses a model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from baton.config import EngineConfig
from baton.engine.footprint import CONTEXT_BYTES, check_options, gpu_blocks_that_fit, sized_for_pool
from baton.errors import StartupError
from baton.models.architecture import Architecture
from baton.models.tensors.slices import fitting_degrees

_MIB = 2**20
# About what a process can have of each. An A100 of 80 GB has as much as an H100, and an RTX 4090 as an L4.
GPU_BYTES = {"L4": 22_500 * _MIB, "L40S": 45_500 * _MIB, "H100": 81_000 * _MIB, "H200": 143_000 * _MIB}
_GPUS_OF_A_MACHINE = 8
_MOST_STAGES = 4


class Layout(NamedTuple):
    degree: int
    num_stages: int
    num_tokens: dict[str, int]  # that a worker's main pool holds on each kind of GPU; 0 if the worker does not fit


def layouts_that_fit(model: Architecture, config: EngineConfig) -> list[Layout]:
    """Return those that fit any GPU, from the fewest GPUs up to the first layout that fits all kinds."""
    layouts = []
    for degree, num_stages in _divisions(model):
        divided = replace(config, tensor_parallel_size=degree, pipeline_parallel_size=num_stages)
        num_tokens = {gpu: _pool_tokens(model, divided, num_bytes) for gpu, num_bytes in GPU_BYTES.items()}
        if any(num_tokens.values()):
            layouts.append(Layout(degree, num_stages, num_tokens))
        if all(num_tokens.values()):
            break
    return layouts


def _divisions(model: Architecture) -> Iterator[tuple[int, int]]:
    """Yield each degree that one machine allows, and then the highest of them in more and more stages."""
    degrees = [degree for degree in fitting_degrees(model) if degree <= _GPUS_OF_A_MACHINE]
    for degree in degrees:
        yield degree, 1
    for num_stages in range(2, _MOST_STAGES + 1):
        yield degrees[-1], num_stages


def _pool_tokens(model: Architecture, config: EngineConfig, gpu_bytes: int) -> int:
    try:
        check_options(model, config)
        affordable = gpu_blocks_that_fit(config, model, None, gpu_bytes - CONTEXT_BYTES)
        sized = sized_for_pool(config, model, affordable, has_draft=False)
    except StartupError:
        return 0
    assert sized.kv_blocks
    return sized.kv_blocks * sized.block_size
