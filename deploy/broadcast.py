"""One copy of staged weights for the workers of many machines, by torch.distributed's broadcast.

Its sockets have no secret, so the receivers learn each file's checksum another way, and take nothing else.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from baton.deploy.staging import files_in
from baton.errors import TransferError
from baton.transport import rpc

_PART_BYTES = 2**26
_PATIENCE = timedelta(seconds=30)  # for all to meet, and for each part


@dataclass(frozen=True)
class Broadcast:
    host: str
    port: int
    size: int  # the sender is rank 0
    files: tuple[tuple[str, int, int], ...]  # each one's name, bytes and checksum


def announce(folder: Path, host: str, num_receivers: int) -> tuple[Broadcast, socket.socket]:
    """With the socket on which they will meet."""
    files = [(Path(file).name, np.memmap(file, mode="r")) for file in files_in(folder)]
    listed = tuple((name, len(data), xxhash.xxh3_64_intdigest(data.data)) for name, data in files)
    listener = rpc.listen(host, 0)
    return Broadcast(host, listener.getsockname()[1], 1 + num_receivers, listed), listener


def send(broadcast: Broadcast, listener: socket.socket, folder: Path) -> None:
    with _joined(broadcast, 0, broadcast.host, master_listen_fd=listener.detach()) as pass_on:
        for name, size, _ in broadcast.files:
            for start in range(0, size, _PART_BYTES):
                pass_on(np.fromfile(folder / name, np.uint8, min(_PART_BYTES, size - start), offset=start))


def receive(broadcast: Broadcast, rank: int, host: str, folder: Path) -> None:
    damaged = []
    with _joined(broadcast, rank, host) as pass_on:
        for name, size, expected in broadcast.files:
            checksum = xxhash.xxh3_64()
            with (folder / name).open("wb") as file:
                for start in range(0, size, _PART_BYTES):
                    pass_on(part := np.empty(min(_PART_BYTES, size - start), np.uint8))
                    checksum.update(part.data)
                    file.write(part.data)
            damaged += [name] * (checksum.intdigest() != expected)
    if damaged:  # only now, or the others would wait for this one
        raise TransferError(f"the broadcast of {damaged[0]} was damaged")


@contextmanager
def _joined(broadcast: Broadcast, rank: int, host: str, **listening: int) -> Iterator[Any]:
    """Yields what sends the sender's array, and fills the others'."""
    import torch

    from baton.engine.torch import private

    distributed: Any = torch.distributed
    try:
        store = distributed.TCPStore(broadcast.host, broadcast.port, broadcast.size, not rank, _PATIENCE, **listening)
        group = private.gloo_group(store, rank, broadcast.size, _PATIENCE, host, _PATIENCE)
        yield lambda array: group.broadcast(torch.from_numpy(array), 0).wait()
        group.barrier().wait()
    except RuntimeError as error:
        raise TransferError(f"the broadcast failed: {error}") from error
