"""The folder for what Baton cannot make again: updated weights, adapters, and the keys that it made."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from baton.errors import StorageError

_FORMAT_VERSION = 1


def state_folder(name: str, root: Path | None = None) -> Path:
    """Return a path that may start with `~`, so that each node can expand it to its own home."""
    if root is None:
        home = os.environ.get("XDG_STATE_HOME", "")
        root = Path(home if os.path.isabs(home) else "~/.local/state", "baton")  # XDG ignores a relative path
    return root / f"v{_FORMAT_VERSION}" / name


def make_private(folder: Path) -> None:
    with storing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)


@contextmanager
def storing(folder: Path, advice: str = "or set --state-dir") -> Iterator[None]:
    """Turn a write that fails, as on a full disk, into one clear error."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, SafetensorError) and "I/O error" not in str(error):
            raise
        reason = getattr(error, "strerror", None) or error
        raise StorageError(f"cannot write to {folder} ({reason}): make room there, {advice}") from None
