"""Name all that the loader refuses in a model's config files.

The loader stops at its first refusal. So it is run again on a copy of the files without the refused setting, until it
accepts the copy or cannot do without that setting.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from baton.errors import UnsupportedError
from baton.models import configs
from baton.models.formats.quantization import Quantization


def all_refusals(folder: Path, first: UnsupportedError) -> list[str]:
    """Return the loader's `first` refusal and each further one, as the end of a sentence about the model."""
    files = {name: configs.read_json(folder / name) for name in configs.CONFIG_FILES if (folder / name).is_file()}
    # A family that is refused for good hides the format, so the format has a turn of its own.
    errors = [first, *(error for check in (_check_model, _check_format) for error in _refusals(check, files))]
    return list(dict.fromkeys(map(str, errors)))


def _check_model(folder: Path) -> None:
    configs.architecture_of(configs.read_config(folder))


def _check_format(folder: Path) -> None:
    if settings := configs.stored_quantization(folder):
        Quantization.of(settings)


def _refusals(check: Callable[[Path], None], files: dict[str, Any]) -> Iterator[UnsupportedError]:
    removed: set[str] = set()
    while error := _first_refusal(check, files):
        names = set(re.findall(r"\w+", error.key))
        if names & removed:  # this refusal is of the copy alone
            return
        yield error
        present = names & set(_setting_names(files))
        if not present:
            return
        removed |= present
        files = _without(files, present)


def _first_refusal(check: Callable[[Path], None], files: dict[str, Any]) -> UnsupportedError | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in files.items():
            Path(folder, name).write_text(json.dumps(settings))
        try:
            check(Path(folder))
        except UnsupportedError as error:
            return error
        except Exception:  # transformers raises many kinds for a config that lacks a setting
            return None
    return None


def _setting_names(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the names of all settings at any depth, but not those of the sections that hold them."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _setting_names(value)
        else:
            yield name


def _without(settings: dict[str, Any], names: set[str]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if name not in names}
    return {name: _without(value, names) if isinstance(value, dict) else value for name, value in kept.items()}
