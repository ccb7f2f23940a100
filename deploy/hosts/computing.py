"""What a worker's process and a stage's both do around the weights that they load."""

import gc
import sys
import time
import weakref
from typing import Any

from baton.deploy.hosts.host import calm_garbage_collector, trim_heap

SWITCH_INTERVAL_S = 0.0005  # how long the engine's thread can wait for the GIL
_COLLECTIONS = 20  # 50 ms apart, so an unloaded backend gets a second to be let go


def prepare_to_step() -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    calm_garbage_collector()
    trim_heap()


def give_memory_back(unloaded: weakref.ref[Any]) -> None:
    """Wait for the last reference to what held the weights to go, and then return its memory to the system."""
    gc.unfreeze()
    for _ in range(_COLLECTIONS):  # calls that have just ended refer to it a little longer
        gc.collect()
        if unloaded() is None:
            break
        time.sleep(0.05)
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    trim_heap()


def processor_name() -> str:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return str(torch.cuda.get_device_name())
    from llvmlite.binding import get_host_cpu_name

    return str(get_host_cpu_name())
