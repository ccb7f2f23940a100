"""Other packages, or other versions of them, in front of the installed ones."""

import os
import subprocess
import sys
import tarfile
from pathlib import PurePath


def overlay(folder, *requirements):
    """Returns the environment of a Python that finds them first."""
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *requirements], check=True)
    return os.environ | {"PYTHONPATH": str(folder)}


def source_files(folder, requirement, pattern):
    """Return the text of each file in a package's source whose path matches, by the file's name."""
    fetch = ["download", "--quiet", "--no-deps", "--no-binary", requirement, "--dest", folder, requirement]
    subprocess.run([sys.executable, "-m", "pip", *fetch], check=True)
    (path,) = folder.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        found = (each for each in archive if PurePath(each.name).match(pattern))
        return {PurePath(each.name).stem: archive.extractfile(each).read().decode() for each in found}
