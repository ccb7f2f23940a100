"""A Ray for verl, confined to loopback. verl starts none of its own in a process that already has one."""

import os

from baton.deploy.ray.local import local_ray


def ray_for_verl():
    """verl reserves a GPU for each training process, and a CPU for each of its many helpers."""
    os.environ.update(RAY_OVERRIDE_RESOURCES='{"CPU": 12, "GPU": 2}')
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    return local_ray()
