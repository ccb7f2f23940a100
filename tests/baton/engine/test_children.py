import os
import subprocess
import sys
import tempfile

from baton.engine.children import Children

_KILLED_TOGETHER = """
import os
from baton.engine.children import Children
children = Children(1, [])
os.killpg(0, 9)
"""


def test_a_worker_clears_the_folder_of_ranks_that_were_killed_together(tmp_path, monkeypatch):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", _KILLED_TOGETHER], env=environment, start_new_session=True, check=False)
    assert len(list(tmp_path.iterdir())) == 1

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Children(1, []).close()
    assert list(tmp_path.iterdir()) == []
