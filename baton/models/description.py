"""One frozen description of a model, which the router and every worker read."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.models.architecture import Architecture
from baton.models.images.processing import ImageProcessing

Progress = Callable[[str, int, int], None]  # of loading: what is being done, parts done, parts in all


@dataclass(frozen=True)
class ModelDescription:
    name: str
    architecture: Architecture
    end_ids: frozenset[int]
    tokenizer_json: str
    weight_files: tuple[str, ...]  # none for random weights
    commit: str | None = None  # on the hub, which every node takes its files from; a folder has none
    updates_folder: str | None = None  # for updated weights: where the workers of this machine keep them packed
    image_processing: ImageProcessing | None = None  # a model with a tower has it
    starts_random: bool = False  # its tower then stays random until an update brings that
    # Why a checkpoint that has a tower is served without it, as in "--language-model-only is set".
    why_no_images: str | None = None
