"""Attention over latents, from the parts of the usual one.

A page of the cache is [PAGE, latent and rotated key]. That is how values lie, so a task transposes it to get keys.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import I32, I64, Array, emitted
from baton.engine.cpu.kernels.base.tiles import PANEL
from baton.engine.cpu.kernels.base.vector import WIDTH, load, read_floats, splat, store, write
from baton.engine.cpu.kernels.mixers.attention import (
    PAGE,
    Attending,
    Layer,
    score_panel,
    take_queries,
    turned,
    weigh_values,
)
from baton.engine.cpu.kernels.norms import inverse_rms
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of

PANEL_PAGES = PANEL // PAGE


class Joining(NamedTuple):
    latents: np.ndarray  # [rows, padded latent and rotated key]
    gains: np.ndarray  # [padded latent]
    latent_dim: int
    eps: float
    angles: np.ndarray
    absorbed: np.ndarray  # [rows, heads, padded latent or more]: the queries in the latent's space
    rotated: np.ndarray  # [rows, ...]: from column `first_rotated` on, the rest of each head's query
    first_rotated: int
    scale: float  # of the queries
    key_scale: float  # the rotated key is kept divided by it. The latent is too, through its gains
    queries: np.ndarray  # the target: [rows, heads * a token's width in the cache]
    layer: Layer


class Reading(NamedTuple):
    attending: Attending
    keys: np.ndarray  # scratch: [threads, PANEL_PAGES, 1, 1, 1, a page's size]
    key_pages: np.ndarray  # the table of those


@phase_kernel
def join_and_cache(given: Any, batch: StepRows, task: Task) -> None:
    """Write each row's normed latent and rotated key to the cache, and give each query the same two parts."""
    latents, gains, size, eps, angles, absorbed, rotated, first_rotated, scale, key_scale, queries, layer = given[0]
    width = layer.cache.shape[4] // PAGE
    padded = len(gains)
    half = (width - padded) // 2
    for row in rows_of(task):
        position = batch.positions[row]
        page = layer.cache[batch.pages[batch.tables[layer.table, row] + position // PAGE], layer.number, 0, 0]
        first = position % PAGE * width
        inverse = inverse_rms(latents, row, 0, padded, size, eps)
        for at in range(0, padded, WIDTH):
            store(load(latents, row, at) * inverse * load(gains, at), page, first + at)
        for dim in range(0, half, WIDTH):
            x, y = turned(latents, row, padded, half, dim, angles[position])
            store(x / splat(key_scale), page, first + padded + dim)
            store(y / splat(key_scale), page, first + padded + dim + half)
        for head in range(absorbed.shape[1]):
            for at in range(0, padded, WIDTH):
                store(load(absorbed, row, head, at) * splat(scale), queries, row, head * width + at)
            for dim in range(0, half, WIDTH):
                x, y = turned(rotated, row, first_rotated + 2 * half * head, half, dim, angles[position])
                store(x * splat(scale), queries, row, head * width + padded + dim)
                store(y * splat(scale), queries, row, head * width + padded + dim + half)


@emitted(types.void)
def transpose(b: ir.IRBuilder, page: Array, dim: ir.Value, keys: Array) -> None:
    """Widen `WIDTH` dimensions of all of a page's positions, and store them as [dimensions, PAGE]."""
    width = b.udiv(page.size(0), I64(PAGE))
    rows = [read_floats(b, page.at(b.add(b.mul(width, I64(slot)), dim)), page.dtype, WIDTH) for slot in range(PAGE)]
    half = WIDTH // 2
    zips = [[first + lane // 2 + lane % 2 * WIDTH for lane in range(WIDTH)] for first in (0, half)]
    masks = [ir.VectorType(I32, WIDTH)(lanes) for lanes in zips]
    for _ in range(half.bit_length()):  # each round moves one bit of a row's number into the lane's
        rows = [b.shuffle_vector(x, y, mask) for x, y in zip(rows[:half], rows[half:], strict=True) for mask in masks]
    for index, row in enumerate(rows):
        write(b, keys.at(b.mul(b.add(dim, I64(index)), I64(PAGE))), row)


@phase_kernel
def attend(given: Any, batch: StepRows, task: Task) -> None:
    """A task is a span of tokens, and some heads."""
    attending, keys, key_pages = given[0]
    keys = keys[task.thread]
    cache, table, layer = attending.layer
    work = first_row, num_tokens, _ = take_queries(attending, batch, task)
    position = batch.positions[first_row]
    first_page = batch.tables[table, first_row]
    for start in range(0, position + num_tokens, PANEL):
        for index in range(PANEL_PAGES):
            page = cache[batch.pages[first_page + start // PAGE + index], layer, 0, 0]
            for dim in range(0, len(page) // PAGE, WIDTH):
                transpose(page, dim, keys[index, 0, 0, 0])
        head = (keys, key_pages, -(start // PAGE), 0, 0)
        score_panel(attending, task.thread, head, num_tokens * attending.sharing, start)
    weigh_values(attending, task.thread, (cache, batch.pages, first_page, layer, 0), position, work)
