"""Other packages, or other versions of them, in front of the installed ones."""

import os
import subprocess
import sys


def overlay(folder, *requirements):
    """Returns the environment of a Python that finds them first."""
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *requirements], check=True)
    return os.environ | {"PYTHONPATH": str(folder)}
