"""Baton at the versions that TensorRT-LLM 1.3.0rc29 requires, and at its own oldest gRPC."""

import subprocess
import sys

import pytest

from tests.support.clusters import ROOT
from tests.support.packages import overlay

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]

OF_THE_RELEASE = [
    *("transformers==5.5.4", "tokenizers==0.22.2", "huggingface-hub>=1.5,<2", "llguidance==0.7.29"),
    *("numpy>=2,<2.4", "protobuf>=6.30.2,<7", "grpcio-health-checking==1.81.1", "grpcio-reflection==1.81.2"),
    "kernels>=0.12,<0.13",  # a later transformers has installed a later one, which this transformers fails on
]
OLDEST_GRPC = ["protobuf==4.25.*", *(f"grpcio{each}==1.62.*" for each in ("", "-health-checking", "-reflection"))]
ROUTER = ["tests/router", "tests/integration/api/test_front_doors.py"]
GRAMMARS = ["tests/integration/api/test_chat.py", "tests/integration/api/test_real_use.py"]


@pytest.mark.parametrize(
    ("versions", "tests"),
    [
        (
            OF_THE_RELEASE,
            [*ROUTER, *GRAMMARS, "tests/integration/answers/test_decoding.py", "tests/baton/models", "tests/trtllm"],
        ),
        (OLDEST_GRPC, [*ROUTER, "tests/baton/transport", "tests/trtllm/test_contract.py"]),
    ],
    ids=["TensorRT-LLM's", "oldest gRPC"],
)
def test_the_tests_pass_at_other_versions(tmp_path, versions, tests):
    env = overlay(tmp_path, "--no-deps", *versions)
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a package's installed version may name a plugin that this one lacks
    words = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-q", *tests]
    result = subprocess.run(words, cwd=ROOT, env=env, check=False)
    assert result.returncode == 0
