import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import baton.engine.torch.kernels

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "shared_bytes"),
    [(80, 166_912), (90, 232_448), pytest.param(89, 101_376, marks=pytest.mark.acceptance)],
    ids=["sm_80", "sm_90", "sm_89"],
)
def test_every_kernel_compiles_and_fits_the_shared_memory(capability, shared_bytes):
    command = [sys.executable, "-m", "tests.support.ahead_of_time", str(capability), str(shared_bytes)]
    compiled = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    source = "".join(path.read_text() for path in Path(baton.engine.torch.kernels.__file__).parent.glob("cuda/*.py"))
    assert {name for name, _, _ in compiled} == set(re.findall(r"(\w+)\[\(", source))
    assert all(shared <= shared_bytes and code_bytes > 0 for _, shared, code_bytes in compiled)
