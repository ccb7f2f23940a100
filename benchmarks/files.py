"""How many of Baton's source files one completion runs through: over HTTP, split between two workers."""

import sys
import tempfile
import threading
from pathlib import Path
from types import FrameType

import baton

_PACKAGE = str(Path(baton.__file__).parent)


class Tracer:
    """Notes the file of each function that any thread calls."""

    def __init__(self) -> None:
        self.files: set[str] = set()

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            self.files.add(frame.f_code.co_filename.removeprefix(_PACKAGE))


def main() -> None:
    tracer = Tracer()
    threading.setprofile(tracer)  # before the imports below, which start the thread of the event loop

    from baton.models.hub import describe
    from tests.support.clusters import in_process
    from tests.support.models import save_tiny_model

    with tempfile.TemporaryDirectory() as folder, in_process(describe(save_tiny_model(folder))) as cluster:
        cluster.complete("A first request makes the connections.", max_tokens=8)
        tracer.files.clear()
        cluster.complete("The second request is the one that is counted.", max_tokens=8)
        files = sorted(tracer.files)
    sys.stdout.write("\n".join([*files, f"{len(files)} files\n"]))


if __name__ == "__main__":
    main()
