"""Turn a file of `torch.save` into safetensors, once, so that the workers map it like any other checkpoint."""

import hashlib
import pickle
from contextlib import suppress
from pathlib import Path

from baton.errors import StartupError
from baton.models.tensors.checkpoint import read_entries
from baton.storage.cache import cache_folder, drop_old_files, replacing

_FORMAT_VERSION = 1
_FILES_KEPT = 8


def as_safetensors(pickled: Path) -> Path:
    """Return the copy in the cache folder, which is named by the pickle's content. No code in the pickle is run."""
    with pickled.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    path = cache_folder("heads") / f"{digest}.v{_FORMAT_VERSION}.safetensors"
    with suppress(StartupError):  # the copy is missing, or a crash has cut it short
        read_entries([str(path)])
        return path

    import torch
    from safetensors.torch import save

    try:
        tensors = torch.load(pickled, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch's own message advises to load it with its code
        raise StartupError(f"{pickled} is damaged or has objects besides tensors, which Baton never loads") from None
    if not (isinstance(tensors, dict) and all(isinstance(each, torch.Tensor) for each in tensors.values())):
        raise StartupError(f"{pickled} must map names to tensors, as a `state_dict` does")
    drop_old_files(path.parent, "*.safetensors", _FILES_KEPT - 1)
    with replacing(path) as file:  # each tensor is cloned, since safetensors refuses those that share memory
        file.write(save({name: each.detach().clone().contiguous() for name, each in tensors.items()}))
    return path
