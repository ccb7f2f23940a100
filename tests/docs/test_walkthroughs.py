"""Follows each walk-through as a reader does, with the commands and files that its page shows.

A page's code blocks are taken in order:

- A `python` or `yaml` block is saved under the name in its first line.
- An `sh` block is run. `baton serve` stays running, as in a terminal of its own, on the default ports.
- A `text` block is what the command before it prints. `...` stands for any text, and spacing does not count.

An HTML comment above a block changes that:

- `not run: REASON` skips a command, and `needs a GPU` skips it on a machine without one.
- `after Ctrl-C` stops the server before the command runs.
- `varies` lets the numbers and the quoted strings of an output differ from the page's.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.docs.pages import ROOT, code_blocks, matches
from tests.support.models import save_tiny_model

# A whole walk-through starts several clusters or trains a model, which takes many minutes on a busy machine.
pytestmark = pytest.mark.timeout(1800)

HAS_GPU = torch.cuda.is_available()
GPU_PAGES_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LAST_LINE_OF_THE_START = "curl"


class Reader:
    """A reader's folder and two terminals: one for the server, and one for every other command."""

    def __init__(self, folder, swaps):
        self.folder = folder
        self.swaps = swaps
        self.printed = {}  # by command
        self.server = None
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "no_proxy": "127.0.0.1",
        }
        self.environment.pop("TRITON_INTERPRET", None)

    def follow(self, page):
        output = None
        with ExitStack() as cleanup:
            for block in code_blocks(ROOT / "docs" / page):
                code = block.code
                for old, new in self.swaps.items():
                    code = code.replace(old, new)
                if block.language in ("python", "yaml"):
                    (self.folder / re.match(r"# (\S+)\n", code)[1]).write_text(code)
                elif block.language == "sh":
                    output = self.enter(code.strip(), block.note, cleanup)
                elif output is not None:
                    assert matches(code, output, block.note == "varies"), f"the page shows\n{code}\nbut got\n{output}"

    def enter(self, command, note, cleanup):
        """Run a command, and return its standard output. Return None if the command is skipped."""
        if note.startswith("not run:") or (note == "needs a GPU" and not HAS_GPU):
            return None
        if note == "after Ctrl-C":
            self.stop_server()
        if command.startswith("baton serve"):
            cleanup.callback(self.stop_server)
            output = self.start_server(command)
        else:
            output = self.run(command)
        print(f"$ {command}\n{output}")
        self.printed[command] = output
        return output

    def run(self, command):
        shell = ["bash", "-e", "-o", "pipefail", "-c", command]
        result = subprocess.run(shell, cwd=self.folder, env=self.environment, stdout=subprocess.PIPE, text=True)
        assert result.returncode == 0, f"{command}\n{result.stdout}"
        return result.stdout

    def start_server(self, command):
        shell = ["bash", "-c", f"exec {command}"]
        self.server = subprocess.Popen(shell, cwd=self.folder, env=self.environment, stdout=subprocess.PIPE, text=True)
        output = ""
        while LAST_LINE_OF_THE_START not in output:
            line = self.server.stdout.readline()
            assert line, f"{command} ended after printing {output!r}"
            output += line
        return output

    def stop_server(self):
        self.server.send_signal(signal.SIGINT)
        self.server.wait()
        self.server.stdout.close()


def test_an_output_must_match_apart_from_what_the_page_leaves_open():
    assert matches("a ...\nd", "a b\nc d\n", varies=False)
    assert not matches("a", "a b", varies=False)
    assert not matches("reward 0.5", "reward 0.7", varies=False)
    assert matches("reward 0.5 'Yes.' True", 'reward 0.75 "It\'s no." True', varies=True)
    assert not matches("reward 0.5 'Yes.' True", "reward 0.5 'Yes.' False", varies=True)


@pytest.mark.acceptance
@pytest.mark.skipif(HAS_GPU, reason="the page is for a machine without a GPU")
def test_on_a_laptop(tmp_path):
    reader = Reader(tmp_path, swaps={})
    reader.follow("walkthrough-laptop.md")
    status = reader.printed["baton scale --generation 2 --router 127.0.0.1:8001"]
    assert re.search(r"^generation-0 .* 1 *$", status, re.MULTILINE), "the killed worker has one restart"


@pytest.mark.acceptance
def test_reinforcement_learning(tmp_path):
    reader = Reader(tmp_path, swaps={})
    reader.follow("walkthrough-rl.md")
    log = reader.printed["python train.py"]
    before, after = map(float, re.findall(r"held-out reward ([\d.]+)", log))
    assert after > before + 0.1
    assert re.findall(r"logprob gap (\S+)", log) == ["0"] * 4
    plain_gaps = re.findall(r"logprob gap (\S+)", reader.printed["python train.py --plain"])
    assert [0 < float(gap) < 0.05 for gap in plain_gaps] == [True] * 4
    assert (tmp_path / "gaps.png").stat().st_size


@pytest.mark.acceptance
def test_on_a_gpu_node(tmp_path):
    """Without a GPU, the same steps run on the CPU, with a tiny model whose vocabulary holds `baton bench`'s ids."""
    swaps = {}
    if not HAS_GPU:
        tiny = save_tiny_model(tmp_path / "tiny", vocab_size=20_000, max_position_embeddings=4096)
        swaps = {GPU_PAGES_MODEL: tiny, "device: cuda": "device: cpu"}
    Reader(tmp_path, swaps).follow("walkthrough-gpu.md")
