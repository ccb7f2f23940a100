"""Writing an update over the files of an earlier one."""

import errno
import mmap
import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from baton.storage import spares
from baton.transport.uploads import write_upload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a file is in use")


@pytest.fixture
def upload(tmp_path):
    def write(name, value, size=2**19):
        (folder := tmp_path / name).mkdir()
        tensors = {"odd": np.full(3, value, np.float16), "large": np.full((size, 1), value, np.float32)}
        write_upload(SimpleNamespace(folder=str(folder), ties_embeddings=False), tensors)
        np.testing.assert_equal(load_file(folder / "0.safetensors"), tensors)
        return folder / "0.safetensors"

    return write


def kept(tmp_path):
    return sorted(path.stat().st_size // 2**20 for path in tmp_path.glob("spare-v1/*/*"))


def test_an_upload_overwrites_a_spare_of_its_size_and_leaves_the_others(upload, tmp_path):
    old = upload("old", 1)
    handle = os.open(old, os.O_PATH)  # it reads nothing, but keeps the file's number from going to a new one
    spares.retire(old.parent)
    upload("other", 2, size=2**20)
    assert kept(tmp_path) == [2] and not old.parent.exists()
    assert os.path.samestat(upload("new", 3).stat(), os.fstat(handle))
    assert kept(tmp_path) == []
    os.close(handle)


def test_a_file_that_is_still_mapped_is_not_overwritten(upload):
    old = upload("old", 1)
    before = old.read_bytes()
    with old.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    spares.retire(old.parent)
    upload("new", 2)
    assert mapped[:] == before


def test_a_file_that_has_another_name_is_not_overwritten(upload, tmp_path):
    old = upload("old", 1)
    os.link(old, backup := tmp_path / "backup")
    before = backup.read_bytes()
    spares.retire(old.parent)
    upload("new", 2)
    assert backup.read_bytes() == before


def test_only_the_latest_few_stay(upload, tmp_path, monkeypatch):
    for file in [upload(str(index), 1, size * 2**18) for index, size in enumerate([1, 2, 2, 3, 4, 5])]:
        spares.retire(file.parent)
        for folder in tmp_path.glob("spare-v1/*"):  # a file system's clock is coarse
            os.utime(folder, (0, folder.stat().st_mtime - 1))
    assert kept(tmp_path) == [2, 3, 4, 5]
    monkeypatch.setattr(spares, "_EXTRA_BYTES", 3 * 2**20)
    spares.retire(upload("large", 1, 6 * 2**18).parent)
    assert kept(tmp_path) == [2, 6]
    assert os.listdir(tmp_path) == ["spare-v1"]


def test_spares_make_way_on_a_full_disk(upload, tmp_path, monkeypatch):
    spares.retire(upload("old", 1).parent)

    def write(*arguments, real=spares._write, **keywords):
        if kept(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments, **keywords)

    monkeypatch.setattr(spares, "_write", writes := Mock(wraps=write))
    upload("new", 2, size=2**20)
    assert writes.call_count == 2
