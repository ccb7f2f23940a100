"""The files of a worker's or a stage's process: the model on its node, and its copies of staged folders."""

import os
import shutil
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from baton.config import EngineConfig
from baton.deploy.deployment import Deployment
from baton.deploy.staging import WeightSet
from baton.models.description import ModelDescription
from baton.storage import pool
from baton.worker.loaders import describe_model


def model_on_this_node(model: ModelDescription, config: EngineConfig) -> ModelDescription:
    """Fetch the model's own files if this node lacks the launcher's."""
    if all(map(os.path.exists, model.weight_files)):
        return model
    # The launcher has read the image processor's files, and `model` has their settings.
    own = describe_model(model.name, replace(config, language_model_only=True), model.commit)
    return replace(model, weight_files=own.weight_files)


def with_weights(
    model: ModelDescription, weights: WeightSet, files_of: Callable[[str], tuple[str, ...]], packed: Path
) -> ModelDescription:
    """Put a set's files in place of the model's own. `files_of` finds those of a staged folder.

    `packed` is this node's `folder_for_packed`.
    """
    files = weights.files(model.weight_files, files_of)
    return replace(model, weight_files=files, updates_folder=str(packed) if weights.keys else None)


def weights_in(files: tuple[str, ...], first_files: tuple[str, ...]) -> WeightSet:
    """Undo `with_weights`, so that another node can find the same tensors. A staged folder is named by its key."""
    staged = [file for file in files if file not in first_files]
    keys = dict.fromkeys(Path(file).parent.name for file in staged)
    return WeightSet(keys=tuple(keys), has_first_files=len(staged) < len(files))


def folder_for_copies(deployment: Deployment, node_id: str, local_index: int) -> Path:
    return deployment.state / f"weights-{node_id[:16]}-{local_index}"


def folder_for_packed(deployment: Deployment, node_id: str) -> Path:
    """Return the pool in which all CPU workers and stages of a node share the packed weights of updates."""
    return deployment.state / f"packed-{node_id[:16]}"


def keep_only(copies: Path, keys: Collection[str], packed: Path) -> None:
    """Remove the copies of other folders. A process that needs none, as when it leaves, also clears the pool."""
    if not keys:
        pool.remove_unused(packed)
    for folder in copies.glob("*"):
        if folder.stem not in keys:  # a folder that a broadcast is still filling has a suffix
            shutil.rmtree(folder)


def remove_folders(deployment: Deployment) -> None:
    """Remove the cluster's folders on this node."""
    shutil.rmtree(deployment.scratch_folder, ignore_errors=True)
    shutil.rmtree(deployment.state, ignore_errors=True)
