"""A folder's listing should read as its table of contents, so it stays short."""

import os
from pathlib import Path

import baton

MOST_MODULES = 12
PACKAGE = Path(baton.__file__).parent


def test_no_folder_but_the_families_has_more_than_twelve_modules():
    counts = {
        Path(folder).relative_to(PACKAGE).as_posix(): sum(name.endswith(".py") for name in set(files) - {"__init__.py"})
        for folder, _, files in os.walk(PACKAGE, followlinks=True)
    }
    assert counts["router/http"] > 0  # the services' folders are links
    del counts["models/families"]
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}
