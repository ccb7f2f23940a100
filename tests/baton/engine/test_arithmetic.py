"""What counts as another arithmetic, and what does not."""

from dataclasses import field, fields, make_dataclass, replace
from pathlib import Path

import pytest

import baton
from baton.config.arithmetic import Arithmetic
from baton.engine.arithmetic import digest_of_kernels, without_defaults, without_prose
from baton.transport import wire

#                        shares KV, takes over a reply, shares storage
VERDICTS = {
    "backend": (False, False, False),
    "version": (False, False, False),
    "model": (False, True, False),
    "weights": (False, True, False),
    "quantization": (False, False, False),
    "kv_dtype": (False, False, False),
    "block_size": (False, True, False),
    "kv_layout": (False, True, False),
    "compute_dtype": (True, False, False),  # where it changes the bits, it changes `weights` too
    "device": (True, False, False),  # the same
    "num_slices": (True, False, False),
    "processor": (True, True, False),
    "build": (True, True, False),
    "foreign_kv": (True, True, False),
    "layers": (True, True, False),  # where it differs, so does `model`
    "kernels": (True, True, False),
}


@pytest.mark.parametrize("name", [each.name for each in fields(Arithmetic)])
def test_each_field_decides_what_it_should_and_crosses_the_wire(name):
    ours = Arithmetic()
    theirs = replace(ours, **{name: 7 if isinstance(getattr(ours, name), int) else "other"})
    conflict = ours.kv_conflict(theirs)
    assert (not conflict, ours.reply_key == theirs.reply_key, ours.storage_key == theirs.storage_key) == VERDICTS[name]
    assert not conflict or f"differ in {name}:" in conflict
    assert wire.arithmetic_from_wire(wire.arithmetic_to_wire(theirs)) == theirs


def test_a_new_field_of_a_description_counts_only_for_the_models_that_use_it():
    old = make_dataclass("Norm", [("size", int)])
    new = make_dataclass("Norm", [("size", int), ("offset", float, field(default=0.0))])
    assert without_defaults((old(8),)) == without_defaults((new(8),))
    assert len({repr(without_defaults((each,))) for each in (old(8), old(9), new(8, 1.0))}) == 3


def test_comments_and_docstrings_are_no_part_of_a_kernel_and_its_code_is():
    kernel = "def add(a, b):\n    return a + b\n"
    explained = '"""Sums."""\n\n\ndef add(a, b):\n    """Add two numbers."""\n    return a + b  # in this order\n'
    assert without_prose(kernel) == without_prose(explained) != without_prose(kernel.replace("a + b", "b + a"))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("engine/cpu/runner.py", True),
        ("engine/cpu/kernels/step.py", True),
        ("models/architecture/recurrent.py", True),
        ("engine/images/prompt.py", True),
        ("models/images/patches.py", True),
        ("models/rope.py", True),
        ("models/peft.py", True),
        ("models/adapters.py", True),
        ("models/tensors/arranging.py", True),
        ("models/families/llama.py", False),
    ],
)
def test_all_code_that_makes_a_kernels_numbers_names_the_stored_kv(name, counts, tmp_path, monkeypatch):
    assert (Path(baton.__file__).parent / name).exists()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = tmp_path / name
    path.parent.mkdir(parents=True)
    path.write_text("scale = 1")
    before = digest_of_kernels(tmp_path)
    path.write_text("scale = 2")
    assert (digest_of_kernels(tmp_path) != before) == counts
