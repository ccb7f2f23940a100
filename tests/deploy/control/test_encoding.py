"""Values pass between two versions of the code, whose dataclasses differ."""

import pickle
import sys
from dataclasses import dataclass, field, make_dataclass

import pytest

from baton import StartupError
from baton.deploy.control.processes.encoding import Encoded, decode, encode


@dataclass(frozen=True)
class Description:
    name: str


def as_read_by_code_with(monkeypatch, new_field, data):
    newer = make_dataclass("Description", [("name", str), new_field], frozen=True)
    monkeypatch.setattr(sys.modules[__name__], "Description", newer)
    return pickle.loads(data)


@pytest.mark.parametrize("default", [{"default": ()}, {"default_factory": tuple}])
@pytest.mark.parametrize("send", [encode, lambda value: pickle.dumps(Encoded(value))], ids=["saved", "in a call"])
def test_a_new_field_gets_its_default(monkeypatch, send, default):
    data = send({"nested": [Description("old")]})
    read = as_read_by_code_with(monkeypatch, ("taps", tuple, field(**default)), data)
    assert vars(read["nested"][0]) == {"name": "old", "taps": ()}


def test_a_new_field_without_a_default_is_named(monkeypatch):
    with pytest.raises(StartupError, match=r"Description\.taps.*second cluster"):
        as_read_by_code_with(monkeypatch, ("taps", tuple), encode(Description("old")))


def test_a_real_description_comes_back_equal(tiny):
    assert decode(encode(tiny), type(tiny)) == tiny
