"""The preparing process. It answers one router's tasks in turn, and dies with that router.

Its argument is the descriptor of its socket. Its standard input is a lifeline, which carries nothing.
"""

import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton.errors import StartupError
from baton.images import decoding
from baton.images.cutting import Cutter, cutter_for
from baton.images.messages import MAX_PROCESS_BYTES, ImageError, Setup, Task, receive, send


def _confine() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the router to handle
    threading.Thread(target=_die_with_the_router, daemon=True).start()
    with suppress(ValueError, OSError):  # the inherited limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (MAX_PROCESS_BYTES, MAX_PROCESS_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold clients' images
    with suppress(OSError):  # if memory runs out, Linux then ends this process before any worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Transformers then takes torch for missing, and starts in a quarter of the time and memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    decoding.configure_pillow()


def _die_with_the_router() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)  # the main thread may be deep in a decoder


def _serve(connection: socket.socket) -> None:
    setup = Setup(*receive(connection)[0])
    try:
        cutter = cutter_for(setup)
    except Exception as error:  # transformers refuses settings with errors of many types
        reason = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
        send(connection, {"refusal": " ".join(reason.split())})
        return
    send(connection, {"result": None})
    while True:
        _answer_next(connection, cutter)


def _answer_next(connection: socket.socket, cutter: Cutter) -> None:
    header, source = receive(connection)
    send(connection, None)
    try:
        result, payload = _work(Task(*header), source, cutter)
    except ImageError as error:
        send(connection, {"refusal": str(error)})
    except MemoryError:
        send(connection, {"refusal": f"needs more than {MAX_PROCESS_BYTES >> 30} GiB to be prepared: scale it down"})
    else:
        send(connection, {"result": result}, payload)


def _work(task: Task, source: bytes, cutter: Cutter) -> tuple[Any, bytes]:
    file = decoding.file_in(source) if task.is_data_url else source
    if task.verb == "measure":
        return cutter.measure(decoding.size_of(file)), b""
    return cutter.cut(decoding.decode(file))


if __name__ == "__main__":
    _confine()
    with suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
