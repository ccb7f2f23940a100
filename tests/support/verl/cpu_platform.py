"""A platform that lets verl train on a CPU. verl loads it as an external module, with `VERL_PLATFORM=cpu`.

Each training process still takes one of Ray's GPUs, because verl counts those. So Ray has to pretend to have some.
"""

import contextlib
import types

import psutil
import torch
from verl.plugin.platform.platform_base import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry


def _do_nothing(*_):
    pass


def _device_module():
    """Return `torch.cpu`, with the functions of `torch.cuda` that verl calls on any device."""
    module = types.ModuleType("cpu")
    figures = "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"
    vars(module).update(vars(torch.cpu), **dict.fromkeys(figures, lambda: 0))
    module.empty_cache = _do_nothing
    module.get_device_name = lambda: "CPU"
    module.mem_get_info = lambda: (psutil.virtual_memory().available, psutil.virtual_memory().total)
    return module


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformBase):
    device_name = "cpu"
    vendor_name = "any"
    device_module = _device_module()
    set_device = synchronize = empty_cache = set_allocator_settings = _do_nothing
    profiler_start = profiler_stop = cudart = _do_nothing
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    nvtx_range = staticmethod(contextlib.nullcontext)

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"  # verl gives this to `Tensor.to`, for which a number would mean a GPU

    def device_count(self):
        return 1

    def get_device_capability(self, device_index=0):
        return None, None

    def communication_backend_name(self):
        return "gloo"

    def visible_devices_envvar(self):
        return "CUDA_VISIBLE_DEVICES"

    def ray_resource_name(self):
        return "GPU"

    def ray_noset_envvars(self):
        return []

    def is_ipc_supported(self):
        return False


def _name_the_cpu_once():
    """verl asks for gloo on the CPU and then on its device, and torch refuses a device that is named twice."""
    init_process_group = torch.distributed.init_process_group

    def init(backend=None, **options):
        init_process_group("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, **options)

    torch.distributed.init_process_group = init


_name_the_cpu_once()
torch.Tensor.pin_memory = lambda self: self  # verl pins a reference model's weights, which takes a GPU's driver
