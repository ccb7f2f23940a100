"""Getting a trainer's tensors to the controller: through files that the workers then map, or else in frames."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from baton.errors import BatonError, InvalidRequestError, StorageError, UnavailableError
from baton.models.formats.dtypes import numpy_dtype
from baton.models.tensors.checkpoint import file_pieces
from baton.storage.spares import Spares
from baton.storage.state import storing
from baton.transport import rpc
from baton.v1 import admin_pb2 as pb

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_FILE_BYTES = 2**28  # tensors that had to be copied to the host wait in memory until their file is written


@contextmanager
def local_upload(stub: Any) -> Iterator[pb.Upload | None]:
    """Borrow a folder of the controller's. Yield None if this process cannot write there, as on another machine."""
    upload = None
    with rpc.open_call(stub.OpenUpload(pb.OpenUploadRequest())) as call:
        with suppress(BatonError, StopIteration), rpc.raising_errors():  # the change itself will say what is wrong
            upload = next(call)
        yield upload if upload and os.access(upload.folder, os.W_OK) else None


def write_upload(upload: pb.Upload, tensors: Tensors) -> None:
    """Write the tensors as files. An iterator may use one tensor's memory for the next, so each is written at once."""
    pending: dict[str, np.ndarray] = {}
    num_pending_bytes = 0
    num_files = 0
    folder = Path(upload.folder)
    spares = Spares(folder)

    def flush() -> None:
        try:
            with storing(folder):
                spares.write(folder / f"{num_files}.safetensors", file_pieces(pending))
        except StorageError:
            if folder.is_dir():
                raise
            lost = "the controller or the router was lost while the tensors were written"
            raise UnavailableError(f"{lost}, so {UnavailableError.NOT_ACCEPTED}") from None
        except (SafetensorError, KeyError, ValueError) as error:  # such as for a dtype that the format lacks
            raise InvalidRequestError(f"cannot write the tensors for the controller: {error}") from None
        pending.clear()

    for name, tensor in named_arrays(_without_tied_head(tensors) if upload.ties_embeddings else tensors):
        pending[name] = np.ascontiguousarray(tensor)
        num_pending_bytes += tensor.nbytes
        if num_pending_bytes >= _FILE_BYTES or not isinstance(tensors, Mapping):
            flush()
            num_pending_bytes = 0
            num_files += 1
    if pending:
        flush()


def named_arrays(tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        yield name, _to_numpy(name, tensor)


def _without_tied_head(tensors: Tensors) -> Tensors:
    """Leave out a head that is the embedding itself, which torch lists under both names."""
    if not isinstance(tensors, Mapping):
        return tensors
    embeddings = [each for name, each in tensors.items() if name.endswith("embed_tokens.weight")]

    def is_tied(name: str, tensor: Any) -> bool:
        may_be = name.endswith("lm_head.weight") and all(hasattr(each, "is_set_to") for each in [tensor, *embeddings])
        return may_be and any(each.device == tensor.device and each.is_set_to(tensor) for each in embeddings)

    return {name: tensor for name, tensor in tensors.items() if not is_tied(name, tensor)}


def _to_numpy(name: str, tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    if not hasattr(tensor, "detach"):
        raise InvalidRequestError(f"{name} must be a torch tensor or a numpy array, not {type(tensor).__name__}")
    import torch  # the caller has it

    tensor = tensor.detach().cpu()
    lacking = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8, torch.float8_e8m0fnu: torch.int8}
    bits = lacking.get(tensor.dtype)  # NumPy has no such types of its own
    dtype = str(tensor.dtype).removeprefix("torch.")
    array: np.ndarray = tensor.view(bits).numpy().view(numpy_dtype(dtype)) if bits else tensor.numpy()
    return array
