"""A batch's output file, which a run that was stopped goes on with.

While a run is unfinished, OUTPUT.resume says what the rows were answered with.
"""

import hashlib
import json
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Self

from baton.deploy.cli.batch import Answer, has_failed

_VERSION = 1


class ReplyFile:
    """Leaving its context without an error finishes the run."""

    def __init__(self, path: Path, run: Any) -> None:
        """`run` is all that decides the replies, as JSON."""
        is_file = path.is_file() or not path.exists()
        real = path.resolve()  # it may be such as /dev/stdout
        self._marker = real.with_name(f"{real.name}.resume") if is_file and os.access(real.parent, os.W_OK) else None
        self._state = {"version": _VERSION, "run": hashlib.sha256(json.dumps(run).encode()).hexdigest()}
        self.num_rows = 0
        self.num_failed = 0
        size = self._find_finished(path)
        self._file = path.open("ab")
        self._retry_from: int | None = None
        if is_file:
            self._file.truncate(size)  # before the marker vouches for what is in it
            self._mark()

    def write(self, answer: Answer) -> None:
        if answer.transient and self._retry_from is None:
            self._retry_from = self.num_rows
            self._mark()
        self._file.write(line_of(answer))
        self._file.flush()
        self.num_rows += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._file.close()
        if self._marker and error is None:
            self._marker.unlink(missing_ok=True)

    def _find_finished(self, path: Path) -> int:
        """Returns how many bytes hold them. A kill can leave half a line."""
        size = 0
        with suppress(FileNotFoundError, ValueError):
            found = json.loads(self._marker.read_bytes()) if self._marker else None
            if isinstance(found, dict) and self._state.items() <= found.items():
                with path.open("rb") as lines:
                    for line in islice(lines, found.get("retry_from")):
                        if not (line.endswith(b"\n") and isinstance(reply := json.loads(line), dict)):
                            break
                        self.num_failed += has_failed(reply)
                        self.num_rows += 1
                        size += len(line)
        return size

    def _mark(self) -> None:
        if self._marker:
            new = self._marker.with_name(f"{self._marker.name}.new")
            new.write_text(json.dumps(self._state | {"retry_from": self._retry_from}))
            os.replace(new, self._marker)


def line_of(answer: Answer) -> bytes:
    return json.dumps(answer.reply, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
