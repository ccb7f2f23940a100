"""Replies have the bits that were recorded for this `ARITHMETIC_VERSION` and this kind of processor.

These tests are the guard that a change of bits raises `ARITHMETIC_VERSION`. That number decides which workers may pair,
and which may take over a reply. No other test notices that a kernel, the sampler or a model's description now rounds
differently: the other tests of exactness compare the code with itself, so they would still pass.

If a test here fails, undo the change. If the change is meant, raise the version in baton/version.py and run
`make golden`. The cases cover the compiled CPU kernels, and the plain kernels of the torch-level model. They do not
cover the Triton kernels.
"""

import json
from dataclasses import replace

import pytest

from baton.version import ARITHMETIC_VERSION
from tests.golden import record
from tests.golden.cases import CASES, answer


@pytest.mark.parametrize("name", CASES)
def test_replies_have_their_recorded_bits(name, tmp_path):
    by_kind = record.read_records().get(name)
    assert by_kind is not None, f"version {ARITHMETIC_VERSION} of the arithmetic lacks this case: run `make golden`"
    kind = CASES[name].processor_kind()
    if kind is None:
        pytest.skip("this processor cannot run the case")
    if kind not in by_kind:
        pytest.skip(f"there is no record for {kind}: run `make golden` on a commit whose bits are known to be right")
    answered = answer(CASES[name], tmp_path)
    assert answered["inputs"] == by_kind[kind]["inputs"], "the case's model or requests have changed: run `make golden`"
    assert answered["replies"] == by_kind[kind]["replies"], "the bits have changed, and ARITHMETIC_VERSION has not"


def test_a_new_version_of_the_arithmetic_has_no_records(monkeypatch):
    assert record.read_records()
    monkeypatch.setattr(record, "ARITHMETIC_VERSION", ARITHMETIC_VERSION + 1)
    assert record.read_records() == {}


def test_recording_again_cannot_hide_a_change_of_bits():
    records = {"case": {"kind": {"inputs": "a", "replies": [0.5]}}}
    with pytest.raises(SystemExit, match="raise ARITHMETIC_VERSION"):
        record.add_record(records, "case", "kind", {"inputs": "a", "replies": [0.25]})
    assert record.add_record(records, "case", "kind", {"inputs": "b", "replies": [0.25]}) == "recorded"


def test_recording_on_a_processor_that_cannot_run_a_case_fails_no_other(tmp_path, monkeypatch):
    with monkeypatch.context() as on_such_a_processor:
        on_such_a_processor.setitem(CASES, "sampler", replace(CASES["sampler"], processor_kind=lambda: None))
        record.main(["sampler"], tmp_path / "replies.json")
    records = record.read_records(tmp_path / "replies.json")
    monkeypatch.setattr(record, "read_records", lambda: records)
    with pytest.raises(pytest.skip.Exception, match="there is no record"):
        test_replies_have_their_recorded_bits("sampler", tmp_path)
    with pytest.raises(AssertionError, match="lacks this case"):
        test_replies_have_their_recorded_bits("adapter", tmp_path)


def test_a_file_of_another_format_is_refused(tmp_path):
    (tmp_path / "replies.json").write_text(json.dumps({"format_version": record.FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="has format 2"):
        record.read_records(tmp_path / "replies.json")
