"""The phases that only a model with images has: adding a tower's deep features, and rotating on three axes."""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.vector import WIDTH, load, store
from baton.engine.cpu.kernels.mixers.attention import Rotation, rotate_row
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of


class Adding(NamedTuple):
    features: np.ndarray  # [image tokens, padded size]
    rows: np.ndarray  # [image tokens]: each one's row of `hidden`
    hidden: np.ndarray


class AxisRotation(NamedTuple):
    rotation: Rotation
    axes: np.ndarray  # of each column of the rotation's angles
    offsets: np.ndarray  # [rows, axes]: the rotary position less the position
    gathered: np.ndarray  # [threads, (cos, sin), columns]: scratch for one row's angles


@phase_kernel
def add_features(given: Any, batch: StepRows, task: Task) -> None:
    """Its tasks count the tokens of images."""
    features, rows, hidden = given[0]
    for token in rows_of(task):
        row = rows[token]
        for at in range(0, features.shape[1], WIDTH):
            store(load(hidden, row, at) + load(features, token, at), hidden, row, at)


@phase_kernel
def rotate_on_axes(given: Any, batch: StepRows, task: Task) -> None:
    """As `rotate_and_cache`. Text has one position on all axes, so its angles are a row of the table as it is."""
    rotation, axes, offsets, gathered = given[0]
    for row in rows_of(task):
        position = batch.positions[row]
        angles = rotation.angles[position + offsets[row, 0]]
        if offsets[row, 1] != offsets[row, 0] or offsets[row, 2] != offsets[row, 0]:
            angles = gathered[task.thread]
            for column in range(len(axes)):
                on_axis = position + offsets[row, axes[column]]
                angles[0, column] = rotation.angles[on_axis, 0, column]
                angles[1, column] = rotation.angles[on_axis, 1, column]
        rotate_row(rotation, batch, row, angles)
