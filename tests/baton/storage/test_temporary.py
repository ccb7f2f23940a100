import subprocess
import sys

from baton.storage.temporary import temporary_folder

_KILLED = """
import os, pathlib, sys
from baton.storage.temporary import temporary_folder
with temporary_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights").write_text("staged")
    os.kill(os.getpid(), 9)
"""


def test_a_start_clears_what_a_killed_process_left_and_nothing_else(tmp_path):
    (unrelated := tmp_path / "baton-notes").mkdir()
    with temporary_folder(tmp_path) as living:
        subprocess.run([sys.executable, "-c", _KILLED, tmp_path], check=False)
        assert len(list(tmp_path.glob("*/weights"))) == 1
        with temporary_folder(tmp_path) as new:
            assert set(tmp_path.iterdir()) == {unrelated, living, new}
    assert list(tmp_path.iterdir()) == [unrelated]
