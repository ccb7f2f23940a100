"""Each private name in `deploy/ray/private.py` is still in the installed Ray. No Ray is started."""

import subprocess
import sys

import pytest

CHECKS = {
    "available_resources_per_node": "from ray._private.state import available_resources_per_node",
    "ConsolePopen": (
        "from ray._private import services; "
        "assert issubclass(services.ConsolePopen, subprocess.Popen); "
        "assert 'ConsolePopen(' in inspect.getsource(services.start_ray_process)"
    ),
    "start_monitor and start_api_server": (
        "from ray._private.node import Node; "
        "source = inspect.getsource(Node.start_head_processes); "
        "assert 'self.start_monitor(' in source and 'self.start_api_server(' in source"
    ),
    "internal_kv": "from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put",
    "_temp_dir": "assert '\"_temp_dir\"' in inspect.getsource(ray.init)",
}


@pytest.mark.parametrize("name", CHECKS)
def test_ray_still_has_it(name):
    """In a child, because a process that has imported Ray can no longer confine it."""
    code = f"import inspect, subprocess, ray; {CHECKS[name]}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"Ray no longer has {name}: change deploy/ray/private.py\n{result.stderr}"
