"""A KV pool that another worker of the same machine can read without a socket. Only Linux has it."""

import os
import uuid
import weakref

import msgpack
import numpy as np

from baton.errors import TransferError


class SharedPool:
    """A file in memory. It has no path of its own, so it goes with this object and its mappings."""

    available = hasattr(os, "memfd_create")

    def __init__(self, num_bytes: int) -> None:
        self._name = f"baton-kv-{uuid.uuid4().hex}"
        self.file = os.memfd_create(self._name)
        self._close = weakref.finalize(self, os.close, self.file)
        os.ftruncate(self.file, num_bytes)

    def close(self) -> None:
        self._close()

    def write(self, blocks: list[np.ndarray]) -> None:
        with open(self.file, "wb", closefd=False) as pool:
            pool.writelines(block.reshape(-1).view(np.uint8).data for block in blocks)

    def describe(self, block_ids: list[int]) -> bytes:
        packed: bytes = msgpack.packb([os.getpid(), self.file, self._name, block_ids])
        return packed


class PoolReader:
    def __init__(self, path: str, block_ids: list[int]) -> None:
        self._path = path
        self._block_ids = block_ids

    @classmethod
    def find(cls, description: bytes) -> "PoolReader | None":
        """None if the pool is not on this machine, or is not this user's to read."""
        if not description:
            return None
        pid, file, name, block_ids = msgpack.unpackb(description)
        path = f"/proc/{int(pid)}/fd/{int(file)}"
        try:
            is_the_pool = name.startswith("baton-kv-") and os.readlink(path) == f"/memfd:{name} (deleted)"
        except OSError:
            return None
        return cls(path, block_ids) if is_the_pool else None

    def read(self, first_block: int, targets: list[np.ndarray]) -> None:
        try:
            with open(self._path, "rb", buffering=0) as pool:
                for block_id, target in zip(self._block_ids[first_block:][: len(targets)], targets, strict=True):
                    memory = target.reshape(-1).view(np.uint8).data
                    if os.preadv(pool.fileno(), [memory], block_id * target.nbytes) != target.nbytes:
                        raise ValueError("a block lies outside it")
        except (OSError, ValueError) as error:
            raise TransferError(f"cannot read the context worker's pool: {error}") from error
