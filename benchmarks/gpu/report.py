"""Run the GPU tests and measurements in parts: `python -m benchmarks.gpu.report [--out FOLDER] [PART ...]`.

Each part is a process with a time limit. It writes its log as it goes, so one that is cut short still leaves results.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

LIMIT_S = 540

TESTS = {  # files of tests/gpu
    "kernel-tests": ["private", "cuda_kernels", "tuning", "model"],
    "handoff-tests": ["exactness", "handoff", "caching"],
    "decoding-tests": ["decoding", "drafts", "memory"],
    "cluster-tests": ["changes", "control", "backends"],
    "tower-tests": ["tower_kernels", "tower", "images", "image_chunks"],
    "layout-tests": ["tensor_parallel"],
    "training-tests": ["exact_training"],
}
_PYTEST = ["-m", "pytest", "-m", "", "-v", "-ra", "--durations=5", "-p", "no:cacheprovider"]
PARTS = {
    **{part: [*_PYTEST, *(f"tests/gpu/test_{name}.py" for name in names)] for part, names in TESTS.items()},
    "verify": ["-m", "baton", "verify", "--device", "cuda"],
    "speed": ["-m", "benchmarks.gpu.speed"],
    "tune": ["-m", "benchmarks.gpu.tune"],
    "tuned-speed": ["-m", "benchmarks.gpu.speed"],
    "peer": ["-m", "benchmarks.gpu.peer"],
    "tower-speed": ["-m", "benchmarks.gpu.tower"],
    "profile": ["-m", "benchmarks.gpu.kernels"],
}
# It fails in seconds where every part would skip, or would fail on an import.
_READY = "import torch, triton, tests.conftest, baton.engine.loading; print(torch.cuda.get_device_name())"


def run_part(arguments: list[str], log: Path, limit_s: float = LIMIT_S) -> str:
    """Returns how it ended."""
    with log.open("wb") as output:
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        return "failed" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # its ranks too, which would keep the GPU's memory
            process.wait()


def reason_to_skip(part: str) -> str | None:
    """Some GPU hosts have no Ray. The other parts do without it, but `baton verify` starts real clusters."""
    if part == "verify" and importlib.util.find_spec("ray") is None:
        return "Ray is not installed"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report"))
    given = parser.parse_args()
    if unknown := [part for part in given.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; there are {', '.join(PARTS)}")
    given.out.mkdir(parents=True, exist_ok=True)

    def say(line: str) -> None:
        print(line, flush=True)
        with (given.out / "summary.txt").open("a") as summary:
            print(line, file=summary)

    def report(name: str, arguments: list[str]) -> bool:
        """Run one part, and return False if it failed."""
        if reason := reason_to_skip(name):
            say(f"{name}: skipped: {reason}")
            return True
        log = given.out / f"{name}.log"
        start = time.monotonic()
        outcome = run_part(arguments, log)
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        say(f"{name}: {outcome} in {time.monotonic() - start:.0f} s: {last}")
        return outcome == "passed"

    if not report("ready", ["-c", _READY]):
        sys.exit(1)
    results = [report(part, PARTS[part]) for part in given.parts or PARTS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
