"""Bfloat16 weights in 12 bits, without loss. Decoding is bound by reading weights, so it gains a quarter.

A weight's high byte has its sign and most of its exponent. Nearly all weights of a group lie within 16 powers of two,
so their high bytes take only 16 values, and a code of four bits names each. The few other weights are kept aside as
patches. A matmul expands a few strips at a time into the first-level cache, and computes on the very bits that the
checkpoint has.

A group starts with a header line, which has the 16 high bytes and the number of the group's first patch. Runs of 128
weights follow, in three lines each: one of codes, and two of low bytes. The low halves of the codes' bytes belong to
the first of those two lines.
"""

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.dots import look_up
from baton.engine.cpu.kernels.base.jit import I8, I16, I32, I64, Array, emitted, entry
from baton.engine.cpu.kernels.base.tiles import LINE_BYTES, loop
from baton.engine.cpu.kernels.base.vector import constant, pointer_to, prefetch_line, read, shift, write

HEADER_BYTES = LINE_BYTES
_RUN = 2 * LINE_BYTES  # weights
_NUM_CODES = 16  # eight magnitudes, and then the same with a sign
_SIGN = 0x80
_SAMPLE_STRIDE = 61
_ABOVE_MEDIAN = 4  # the powers of two that the codes cover at least
_END = np.iinfo(np.int64).max  # closes each group's patches, which are position << 16 | weight
# Where each byte of a line belongs among its 64 weights. One instruction joins half of each 16 bytes into words.
_PLACES = np.arange(LINE_BYTES).reshape(2, 4, 8).swapaxes(0, 1).ravel()


def squeezed_bytes(num_bytes: int) -> int:
    return HEADER_BYTES + num_bytes * 3 // 4


def squeeze(groups: np.ndarray, first_patch: int) -> tuple[np.ndarray, np.ndarray]:
    """Bytes [groups, size] -> bytes [groups, squeezed_bytes(size)], and the patches, numbered from `first_patch`."""
    words = np.ascontiguousarray(groups).view(np.uint16)
    squeezed = np.zeros((len(words), squeezed_bytes(groups.shape[1])), np.uint8)
    patches = np.empty(words.size + len(words), np.int64)
    ordered = np.empty(_RUN, np.uint16)
    codes = np.empty(_RUN, np.uint8)
    num_patches = 0
    for group, table, out in zip(words, _high_bytes(words), squeezed, strict=True):
        out[:_NUM_CODES] = table
        out[_NUM_CODES:HEADER_BYTES].view(np.int64)[0] = first_patch + num_patches
        body = out[HEADER_BYTES:].reshape(-1, 3 * LINE_BYTES)
        num_patches += _squeeze_group(group.reshape(-1, _RUN), table, body, patches[num_patches:], (ordered, codes))
    return squeezed, patches[:num_patches].copy()


def _high_bytes(words: np.ndarray) -> np.ndarray:
    """Return each group's table of high bytes. If a group has zeros, they take the place of its lowest magnitude."""
    sample = np.sort(words[:, ::_SAMPLE_STRIDE] & 0x7FFF, axis=1)
    num_zeros = (sample == 0).sum(axis=1)
    medians = sample[np.arange(len(sample)), (sample.shape[1] + num_zeros - 1) // 2]  # of those that are not zero
    exponents = medians.astype(np.int64) >> 7
    highest = np.clip((exponents + _ABOVE_MEDIAN) // 2, 7, _SIGN - 1)
    magnitudes = highest[:, None] + np.arange(-7, 1)
    magnitudes[num_zeros > 0, 0] = 0
    return np.hstack([magnitudes, magnitudes | _SIGN]).astype(np.uint8)


@entry
def _squeeze_group(
    runs: np.ndarray, table: np.ndarray, body: np.ndarray, patches: np.ndarray, scratch: tuple[np.ndarray, np.ndarray]
) -> int:
    """Returns the number of its patches."""
    ordered, codes = scratch
    lowest, second = table[0], table[1]
    count = 0
    for run in range(len(runs)):
        words, out = runs[run], body[run]
        source, target = words.view(np.uint64), ordered.view(np.uint64)
        for line in range(2):
            for at in range(0, LINE_BYTES, 4):
                target[(line * LINE_BYTES + at) // 4] = source[(line * LINE_BYTES + _PLACES[at]) // 4]
        misfits = np.uint8(0)
        for at in range(_RUN):
            high = np.uint8(ordered[at] >> 8)
            magnitude = np.uint8(high & (_SIGN - 1))
            step = np.uint8(magnitude - second)
            codes[at] = (high & _SIGN) >> 4 | (np.uint8(step + 1) if step < 7 else np.uint8(0))
            misfits = np.uint8(misfits | np.uint8((step >= 7) & (magnitude != lowest)))
        for at in range(_RUN):
            out[LINE_BYTES + at] = ordered[at]
        for at in range(LINE_BYTES):
            out[at] = codes[at] | codes[LINE_BYTES + at] << 4
        for at in range(_RUN if misfits else 0):
            magnitude = np.uint8(words[at] >> 8 & (_SIGN - 1))
            if np.uint8(magnitude - second) >= 7 and magnitude != lowest:
                patches[count] = (run * _RUN + at) << 16 | words[at]
                count += 1
    patches[count] = _END
    return count + 1


@emitted(types.int64)
def first_patch(b: ir.IRBuilder, weights: Array, group: ir.Value) -> ir.Value:
    return read(b, shift(b, shift(b, weights.at(), group), _NUM_CODES), I64)


@emitted(types.int64)
def expand(
    b: ir.IRBuilder, weights: Array, group: ir.Value, span: list[ir.Value], patches: Array, patch: ir.Value, out: Array
) -> ir.Value:
    """Write `size` bytes from `start` on of the group at byte `group` to `out`. Returns the next patch.

    `span` is (start, size, ahead, pace), the last two as for a tile.
    """
    start, size, ahead, pace = span
    header = shift(b, weights.at(), group)
    table = read(b, header, ir.VectorType(I8, _NUM_CODES))
    source = shift(b, header, b.add(b.mul(b.udiv(start, I64(4)), I64(3)), I64(HEADER_BYTES)))
    line = ir.VectorType(I8, LINE_BYTES)
    # Of a line of low bytes and one of high bytes, these are the bytes of the first 32 weights, and of the others.
    in_words = np.argsort(_PLACES)[:, None] + (0, LINE_BYTES)
    halves = [ir.VectorType(I32, LINE_BYTES)(half.tolist()) for half in in_words.reshape(2, LINE_BYTES)]

    with loop(b, b.udiv(size, I64(2 * _RUN))) as run:
        first = shift(b, source, b.mul(run, I64(3 * LINE_BYTES)))
        lead = b.add(ahead, b.lshr(b.mul(b.mul(run, I64(2 * _RUN)), pace), I64(8)))
        for at in range(0, 3 * LINE_BYTES, LINE_BYTES):
            prefetch_line(b, shift(b, pointer_to(b, lead), at), level=1)
        pairs = read(b, first, line)
        target = shift(b, out.at(), b.mul(run, I64(2 * _RUN)))
        both = b.and_(pairs, constant(I8, LINE_BYTES, 0xF)), b.lshr(pairs, constant(I8, LINE_BYTES, 4))
        for index, codes in enumerate(both):
            low = read(b, shift(b, first, (1 + index) * LINE_BYTES), line)
            high = look_up(b, table, codes)
            for half, order in enumerate(halves):
                write(b, shift(b, target, (2 * index + half) * LINE_BYTES), b.shuffle_vector(low, high, order))

    prefetch_line(b, shift(b, patches.at(patch), 4 * LINE_BYTES))
    before, check, apply, done = b.basic_block, *(b.append_basic_block() for _ in range(3))
    b.branch(check)
    b.position_at_end(check)
    cursor = b.phi(I64)
    patched = b.load(patches.at(cursor))
    at = b.sub(b.shl(b.lshr(patched, I64(16)), I64(1)), start)
    b.cbranch(b.icmp_signed("<", at, size), apply, done)
    b.position_at_end(apply)
    write(b, shift(b, out.at(), at), b.trunc(patched, I16))
    cursor.add_incoming(patch, before)
    cursor.add_incoming(b.add(cursor, I64(1)), apply)
    b.branch(check)
    b.position_at_end(done)
    return cursor
