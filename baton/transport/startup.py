"""How `baton serve` tells the program that started it where it serves, or why it cannot: one line of JSON in a pipe."""

import json
import os
from typing import Self

from baton.errors import BatonError, StartupError


class StartReport:
    """Writes the report in the child process. Without a pipe it does nothing."""

    def __init__(self, pipe: int | None) -> None:
        self._pipe = pipe

    def serving(self, http_url: str, grpc_address: str) -> None:
        self._send(http_url=http_url, grpc_address=grpc_address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An error that the parent has been told of is the parent's to show."""
        if isinstance(error, BatonError | OSError) and self._pipe is not None:
            self._send(error=str(error))
            raise SystemExit(1)

    def _send(self, **report: str) -> None:
        if self._pipe is not None:
            with os.fdopen(self._pipe, "w") as pipe:
                self._pipe = None
                print(json.dumps(report), file=pipe)


def read_report(line: bytes) -> tuple[str, str]:
    """Read the report in the parent process. Return the HTTP URL and the gRPC address."""
    report = json.loads(line) if line else {"error": "baton serve ended without a word"}
    if "error" in report:
        raise StartupError(report["error"])
    return report["http_url"], report["grpc_address"]
