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
from baton.engine.cpu.kernels.base.jit import I8, I16, I32, I64, Array, emitted, entry, inlined
from baton.engine.cpu.kernels.base.tiles import LINE_BYTES, loop
from baton.engine.cpu.kernels.base.vector import constant, pointer_to, prefetch_line, read, shift, write

HEADER_BYTES = LINE_BYTES
_RUN = 2 * LINE_BYTES  # weights
_NUM_CODES = 16  # eight magnitudes, and then the same with a sign
_SIGN = 0x80
_NUM_EXPONENTS = 256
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
    squeezed = np.empty((len(words), squeezed_bytes(groups.shape[1])), np.uint8)
    patches = np.empty(words.size + len(words), np.int64)
    scratch = np.empty(_RUN, np.uint16), np.empty(_RUN, np.uint8), np.empty(_NUM_EXPONENTS, np.int64)
    num_patches = _squeeze_groups(words, squeezed, patches, first_patch, scratch)
    return squeezed, patches[:num_patches].copy()


@entry
def _squeeze_groups(
    words: np.ndarray,
    squeezed: np.ndarray,
    patches: np.ndarray,
    first_patch: int,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> int:
    """Return the number of patches."""
    ordered, codes, counts = scratch
    num_patches = 0
    for index in range(len(words)):
        group, out = words[index], squeezed[index]
        _choose_high_bytes(group, out, counts)
        for at in range(_NUM_CODES, HEADER_BYTES):
            out[at] = 0
        out[_NUM_CODES:HEADER_BYTES].view(np.int64)[0] = first_patch + num_patches
        num_patches += _squeeze_group(group, out, patches[num_patches:], ordered, codes)
    return num_patches


@inlined
def _choose_high_bytes(group: np.ndarray, table: np.ndarray, counts: np.ndarray) -> None:
    """Fill in a group's table of high bytes. If the group has zeros, they take the place of its lowest magnitude."""
    for exponent in range(_NUM_EXPONENTS):
        counts[exponent] = 0
    num_sampled = 0
    num_zeros = 0
    for at in range(0, len(group), _SAMPLE_STRIDE):
        counts[(group[at] & 0x7FFF) >> 7] += 1
        num_zeros += (group[at] & 0x7FFF) == 0
        num_sampled += 1
    median = 0  # the median exponent of the sampled weights that are not zero
    num_up_to = counts[0]
    while num_up_to <= (num_sampled + num_zeros - 1) // 2:
        median += 1
        num_up_to += counts[median]
    highest = min(max((median + _ABOVE_MEDIAN) // 2, 7), _SIGN - 1)
    for code in range(8):
        table[code] = 0 if code == 0 and num_zeros else highest - 7 + code
        table[8 + code] = table[code] | _SIGN


@inlined
def _squeeze_group(
    group: np.ndarray, squeezed: np.ndarray, patches: np.ndarray, ordered: np.ndarray, codes: np.ndarray
) -> int:
    """Write the runs behind the group's header. Return the number of its patches."""
    lowest, second = squeezed[0], squeezed[1]
    count = 0
    for run in range(len(group) // _RUN):
        words = group[run * _RUN : (run + 1) * _RUN]
        out = squeezed[HEADER_BYTES + run * 3 * LINE_BYTES :]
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
