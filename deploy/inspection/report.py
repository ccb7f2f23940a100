"""What `baton inspect` prints."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from baton.config import EngineConfig
from baton.deploy.inspection.layouts import GPU_BYTES, Layout, layouts_that_fit
from baton.deploy.inspection.refusals import all_refusals
from baton.engine.footprint import check_options, weight_bytes
from baton.errors import UnsupportedError
from baton.models import configs, hub
from baton.models.architecture import NO_WINDOW, Architecture, Linear
from baton.models.caches import caches_of
from baton.models.images.vision import Vision
from baton.models.source import Source
from baton.models.tensors.inventory import linears_of
from baton.models.tensors.sharding import rank_block_bytes
from baton.models.tensors.slices import fitting_degrees

_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


class Report(NamedTuple):
    is_served: bool
    lines: list[str]


def inspect_model(name: str, revision: str | None, config: EngineConfig) -> Report:
    """Judge a model by its config files. A name or a file that cannot be read is a `StartupError`, as at a start."""
    with hub.naming(name):
        hub.refuse_other_formats(name)
        source = Source.pin(name, revision)
        folder = hub.config_file(source).parent
        try:
            model = hub.configured_architecture(folder)
        except UnsupportedError as first:
            refusals = all_refusals(folder, first)
            return Report(False, [f"Baton does not serve {name}.", *(f"- It {each}." for each in refusals)])
        model_type = configs.read_json(folder / "config.json")["model_type"]
        model, why_no_images = Vision.of(source, folder, not config.language_model_only).added_to(model)
        return Report(True, [f"Baton serves {name}.", "", *_sizes(model, model_type, why_no_images, config)])


def _sizes(model: Architecture, model_type: str, why_no_images: str | None, config: EngineConfig) -> list[str]:
    on_gpu = replace(config, device="cuda")
    check_options(model, on_gpu)
    linears = list(linears_of(model))
    facts = {
        "Family": model_type,
        "Images": _images(model, why_no_images),
        "Format": _formats(linears),
        "Weights": f"{_size(weight_bytes(model, on_gpu))} on a GPU, of {_num_parameters(linears)} parameters",
        "KV": _kv(model, on_gpu),
        "Positions": f"{model.max_positions:,}",
        "Degrees": _listed(map(str, fitting_degrees(model))),
    }
    lines = [f"{label:<11}{fact}" for label, fact in facts.items()]
    return [*lines, "", *_layout_table(layouts_that_fit(model, on_gpu))]


def _images(model: Architecture, why_no_images: str | None) -> str:
    if model.tower:
        return f"yes, by a vision tower of {_num_parameters(list(linears_of(model.tower)))} parameters"
    return f"no, because {why_no_images}" if why_no_images else "no"


def _formats(linears: list[Linear]) -> str:
    """Name the formats of the matrices. That of the most weights comes first."""
    counts: Counter[str] = Counter()
    for linear in linears:
        counts[linear.encoding.title] += linear.features * linear.depth
    return _listed(title for title, _ in counts.most_common())


def _num_parameters(linears: list[Linear]) -> str:
    count = sum(linear.features * linear.depth for linear in set(linears))
    return f"{count / 1e9:,.1f} billion" if count >= 1e9 else f"{count / 1e6:,.1f} million"


def _kv(model: Architecture, config: EngineConfig) -> str:
    """Tell what grows with every token, and what a long sequence has of windows and recurrent state."""
    token_bytes = 0.0
    sequence_bytes = 0
    for cache in caches_of(model, config.with_blocks(1)):
        block_bytes = rank_block_bytes(cache, config, degree=1)
        if cache.policy.gives_blocks_back:
            sequence_bytes += cache.policy.peak_blocks(NO_WINDOW) * block_bytes
        else:
            token_bytes += block_bytes / cache.span
    parts = [f"{_size(token_bytes)} a token"] if token_bytes else []
    parts += [f"up to {_size(sequence_bytes)} a sequence in windows and state"] if sequence_bytes else []
    return f"{_listed(parts)}, with --kv-dtype {config.kv_dtype}"


def _layout_table(layouts: list[Layout]) -> list[str]:
    if not layouts:
        return [f"No worker of up to 32 GPUs fits any of {_listed(GPU_BYTES)}."]
    rows = [["GPUs", "Degree", "Stages", *GPU_BYTES]]
    for layout in layouts:
        counts = layout.degree * layout.num_stages, layout.degree, layout.num_stages
        rows.append([*map(str, counts), *(f"{each:,}" if each else "-" for each in layout.num_tokens.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return ["Tokens of KV that one worker holds, by its --tensor-parallel-size and --pipeline-parallel-size:", *table]


def _size(num_bytes: float) -> str:
    unit, factor = next((each for each in _UNITS if num_bytes >= each[1]), _UNITS[-1])
    return f"{num_bytes / factor:.1f} {unit}"


def _listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
