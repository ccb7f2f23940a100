"""A batch's output file, which a run that was stopped goes on with.

While a run is unfinished, the marker OUTPUT.resume says what its rows were answered with. A file is only ever
continued if its marker fits, and only ever replaced if the user asks for that. A run also stops if its server changes,
so no file has replies of two kinds.
"""

import asyncio
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

from baton.client import AsyncClient
from baton.deploy.cli.batch import Answer, has_failed, is_reply_to, models_in
from baton.errors import BatonError, InvalidRequestError
from baton.outputs import ModelInfo

_VERSION = 2
_MAX_HELD_REPLIES = 4096  # to rows that are tried again; then the file is rewritten with them


@dataclass(frozen=True)
class Run:
    """All that decides the replies of a batch."""

    rows: list[tuple[int, str]]
    flags: dict[str, Any]
    info: ModelInfo

    def digests(self) -> dict[str, str]:
        """Return a digest of each part, by its key in the marker."""
        own = {"input": _digest(self.rows), "flags": _digest(sorted(self.flags.items()))}
        return own | self.digests_of_server(self.info)

    def digests_of_server(self, info: ModelInfo) -> dict[str, str]:
        """Return the digests of the parts that a server decides. Only the adapters that the rows name count."""
        used = info.adapters.keys() & self._models if info.adapters else ()
        return {
            "model": _digest([info.model, info.max_model_len]),
            "weights": _digest([info.weights_version, info.weights_digest]),
            "adapters": _digest({name: info.adapters[name] for name in sorted(used)}),
            "settings": info.settings_digest,
        }

    def digest_of_version_1(self) -> str:
        info = self.info
        model = info.model, info.max_model_len, info.weights_version, info.weights_digest
        return _digest([self.rows, self.flags, *model, *sorted(info.adapters.items())])

    @cached_property
    def _models(self) -> set[str]:
        return models_in(self.rows)


_CHANGES = {
    "input": "another input",
    "flags": "other sampling flags",
    "model": "another model or context length",
    "weights": "other weights",
    "adapters": "other adapters",
    "settings": "other server settings, such as the chat template, the sampling defaults or the KV dtype",
}


def _differences(before: dict[str, str], now: dict[str, str]) -> str:
    return " and ".join(_CHANGES[key] for key, digest in now.items() if before.get(key) != digest)


class ServerWatch:
    """Notices an update, a restart with other options, or another server on the same address, during a run."""

    def __init__(self, client: AsyncClient, run: Run) -> None:
        self._client = client
        self._run = run
        self._asking = asyncio.Lock()
        self._num_asked = 0
        self._changes = ""

    async def check(self) -> None:
        """Raise if a reply that has just arrived may be of a changed server.

        Only a question that is sent after the reply can tell. The replies that wait meanwhile share the next one.
        """
        num_before = self._num_asked
        async with self._asking:
            if self._num_asked == num_before and not self._changes:
                self._num_asked += 1
                with suppress(BatonError):  # the last replies of a server that has gone are kept
                    self._changes = self._changes_in(await self._client.model_info())
        if self._changes:
            raise BatonError(
                f"the run has stopped, because the server now has {self._changes}: undo that to go on, or start anew"
            )

    def _changes_in(self, info: ModelInfo) -> str:
        first = self._run.info
        if not (first.weights_digest and info.weights_digest):  # a router knows none until a worker is ready
            info = replace(info, weights_digest=first.weights_digest)
        return _differences(self._run.digests_of_server(first), self._run.digests_of_server(info))


class _CannotResumeError(Exception):
    """Its text says why, and follows the file's name."""


class ReplyFile:
    """Takes the replies to the rows that `pending` lists, in that order.

    A row that failed for want of a server is tried again by the next run. Rows that were answered after it are kept.
    Leaving the context finishes the run, unless there was an error or there is such a row.
    """

    def __init__(self, path: Path, run: Run, overwrite: bool = False) -> None:
        self._path = path.resolve()  # it may be such as /dev/stdout
        is_regular = path.is_file() or not path.exists()
        self._marker_path = self._path.with_name(f"{self._path.name}.resume")
        self.has_marker = is_regular and os.access(self._path.parent, os.W_OK)
        self._digests = run.digests()
        self._num_lines = 0
        self.num_failed = 0  # of the rows that an earlier run has finished
        self._holes: deque[int] = deque()  # the indices of lines that wait for another reply
        self._held: dict[int, bytes] = {}  # those replies, until the file is rewritten
        self._first_transient: int | None = None  # the first row of this run that found no server
        self._file: IO[bytes] = path.open("ab")
        try:
            if is_regular:
                self._take_over(path, run, overwrite)
        except BaseException:
            self._file.close()
            raise
        self.pending = [*self._holes, *range(self._num_lines, len(run.rows))]

    def write(self, answer: Answer) -> None:
        is_retry = bool(self._holes)
        index = self._holes.popleft() if is_retry else self._num_lines
        if answer.transient and self._first_transient is None:
            self._first_transient = index
            self._mark()  # first, so that a kill cannot leave the row looking finished
        if is_retry:
            self._held[index] = line_of(answer)
            if not self._holes or len(self._held) == _MAX_HELD_REPLIES:
                self._rewrite()
        else:
            self._file.write(line_of(answer))
            self._file.flush()
            self._num_lines += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._held:
                self._rewrite()
            if self.has_marker and error is None and self._first_transient is None:
                self._marker_path.unlink(missing_ok=True)
        finally:
            self._file.close()

    def _take_over(self, path: Path, run: Run, overwrite: bool) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequestError(f"another run is writing {path}") from None
        marker = self._read_marker()
        size = 0
        try:
            if self._path.stat().st_size:
                size = self._find_finished(_retry_from(marker, run, self._digests), run.rows)
        except _CannotResumeError as reason:
            if not overwrite:
                raise InvalidRequestError(
                    f"{path} {reason}: name another --output, or replace it with --overwrite"
                ) from None
        self._file.truncate(size)  # before the marker vouches for what is in it
        self._mark()

    def _read_marker(self) -> dict[str, Any] | None:
        """A file of that name which is no marker is the user's, and --overwrite does not speak of it."""
        if not self.has_marker or not self._marker_path.exists():
            return None
        content = self._marker_path.read_bytes()
        marker = _as_object(content)
        if content and not (marker and {"version", "run", "retry_from"} <= marker.keys()):
            raise InvalidRequestError(f"{self._marker_path} is in the way: a run keeps its state under that name")
        return marker

    def _find_finished(self, retry_from: int | None, rows: list[tuple[int, str]]) -> int:
        """Note which rows are finished, and return how many bytes of the file to keep."""
        failed = []
        num_kept = 0
        num_kept_bytes = 0
        with self._path.open("rb") as lines:
            for index, line in enumerate(lines):
                reply = _as_object(line)
                is_ended = line.endswith(b"\n")
                if reply is None and not is_ended and line.startswith(b"{"):  # a kill can leave half a line
                    break
                if index >= len(rows) or reply is None or not is_reply_to(rows[index][1], reply):
                    raise _CannotResumeError(f"does not have the reply to row {index + 1} on line {index + 1}")
                if not is_ended:
                    break
                if has_failed(reply):
                    failed.append(index)
                if not has_failed(reply) or retry_from is None or index < retry_from:
                    num_kept = index + 1
                    num_kept_bytes = lines.tell()
        self._num_lines = num_kept
        self._holes.extend(index for index in failed if retry_from is not None and retry_from <= index < num_kept)
        self.num_failed = sum(index < num_kept for index in failed) - len(self._holes)
        return num_kept_bytes

    def _rewrite(self) -> None:
        """Put the held replies in their places. A kill meanwhile leaves the file as it was."""
        with _replacing(self._path) as new, self._path.open("rb") as lines:
            fcntl.flock(new, fcntl.LOCK_EX)
            new.writelines(self._held.get(index, line) for index, line in enumerate(lines))
        self._file.close()
        self._file = new
        self._held.clear()
        self._mark()

    def _mark(self) -> None:
        if not self.has_marker:
            return
        unfinished = [*self._held, *list(self._holes)[:1], self._first_transient]
        retry_from = min((index for index in unfinished if index is not None), default=None)
        with _replacing(self._marker_path, like=self._path) as new:
            new.write(json.dumps({"version": _VERSION, "run": self._digests, "retry_from": retry_from}).encode())
        new.close()


def _retry_from(marker: dict[str, Any] | None, run: Run, digests: dict[str, str]) -> int | None:
    """Check that a marker is of this run. Return the row from which on the failed rows are to be tried again."""
    if marker is None:
        raise _CannotResumeError("is not empty, and is no unfinished run")
    if marker["version"] == 1:
        if marker["run"] != run.digest_of_version_1():
            raise _CannotResumeError("was begun with another input, other sampling flags or another model")
    elif marker["version"] != _VERSION or not isinstance(marker["run"], dict):
        raise _CannotResumeError("was begun by a later version of Baton")
    elif changes := _differences(marker["run"], digests):
        raise _CannotResumeError(f"was begun with {changes}")
    retry_from = marker["retry_from"]
    if not isinstance(retry_from, int | None):
        raise _CannotResumeError("has a damaged .resume file")
    return retry_from


@contextmanager
def _replacing(path: Path, like: Path | None = None) -> Iterator[IO[bytes]]:
    """Yield a new file that then replaces `path`, and stays open. It has the permissions of `like`, or of `path`."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".baton-")
    new = os.fdopen(descriptor, "ab")
    try:
        shutil.copymode(like or path, name)
        yield new
        new.flush()
        os.fsync(new)
        os.replace(name, path)
    except BaseException:
        os.unlink(name)
        new.close()
        raise


def _as_object(content: bytes) -> dict[str, Any] | None:
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def line_of(answer: Answer) -> bytes:
    return json.dumps(answer.reply, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
