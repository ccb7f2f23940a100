"""Bfloat16 weights in 12 bits, without loss. Decoding is bound by reading weights, so it gains a quarter.

Nearly all weights of a group lie within 16 powers of two, so four bits above a base hold their
exponents; the few others are kept aside as patches. A matmul expands a few strips at a time into
the first-level cache, and computes on the very bits that the checkpoint has.

A group is a header line (its base and its first patch), then runs of three vectors of 16-bit words.
A word keeps a sign in bit 15 and a magnitude in bits 0 to 10. Bits 11 to 14 of the three vectors
together hold a fourth vector's weights.
"""

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.jit import I16, I64, Array, emitted
from baton.engine.cpu.kernels.tiles import LINE_BYTES, loop
from baton.engine.cpu.kernels.vector import broadcast, constant, prefetch_line, read, shift, write

HEADER_BYTES = LINE_BYTES
_WORDS = LINE_BYTES // 2
_SIGN = 0x8000
_MAGNITUDE = 0x7FF
_MANTISSA_BITS = 7
_BELOW_MEDIAN = 11  # of the 16 powers of two
# Where the fourth weight's bits lie: (vector, how far they are shifted left, which bits of the weight).
_FOURTH = ((0, 11, 0xF), (1, 7, 0xF0), (2, 3, 0x700), (2, -1, _SIGN))
_END = np.iinfo(np.int64).max  # closes each group's patches, which are position << 16 | weight


def squeezed_bytes(num_bytes: int) -> int:
    return HEADER_BYTES + num_bytes * 3 // 4


def squeeze(groups: np.ndarray, first_patch: int) -> tuple[np.ndarray, np.ndarray]:
    """Bytes [groups, size] -> bytes [groups, squeezed_bytes(size)], and the patches, numbered from `first_patch`."""
    words = groups.view(np.uint16)
    magnitudes = words & (_SIGN - 1)
    sample = np.sort(magnitudes[:, ::61], axis=1)
    middles = (sample.shape[1] + (sample == 0).sum(axis=1) - 1) // 2  # of those that are not zero
    medians = sample[np.arange(len(sample)), middles].astype(np.int64) >> _MANTISSA_BITS
    bases = np.clip(medians - _BELOW_MEDIAN, 0, 255 - 15) << _MANTISSA_BITS
    offsets = magnitudes - bases.astype(np.uint16)[:, None]
    fits = offsets - np.uint16(1) < _MAGNITUDE  # an offset of 0 stands for a weight of 0
    codes = (words & _SIGN | offsets * fits).reshape(len(words), -1, 4, _WORDS)
    body = codes[:, :, :3].copy()
    for vector, left, bits in _FOURTH:
        part = codes[:, :, 3] & bits
        body[:, :, vector] |= part << left if left > 0 else part >> -left

    rows, positions = np.divmod(np.flatnonzero(~fits & (magnitudes > 0)), words.shape[1])
    ends = np.searchsorted(rows, np.arange(len(words)), "right")
    patches = np.insert(positions << 16 | words[rows, positions], ends, _END)
    headers = np.zeros((len(words), HEADER_BYTES // 8), np.int64)
    headers[:, 0] = bases
    headers[:, 1] = first_patch + np.concatenate([[0], ends[:-1]]) + np.arange(len(words))
    return np.concatenate([headers.view(np.uint8), body.reshape(len(words), -1).view(np.uint8)], axis=1), patches


@emitted(types.int64)
def first_patch(b: ir.IRBuilder, weights: Array, group: ir.Value) -> ir.Value:
    return read(b, shift(b, shift(b, weights.at(), group), 8), I64)


@emitted(types.int64)
def expand(
    b: ir.IRBuilder, weights: Array, group: ir.Value, span: list[ir.Value], patches: Array, patch: ir.Value, out: Array
) -> ir.Value:
    """Write `size` bytes from `start` on of the group at byte `group` to `out`. Returns the next patch.

    `span` is (start, size, ahead, pace), the last two as for a tile.
    """
    start, size, ahead, pace = span
    header = shift(b, weights.at(), group)
    base = broadcast(b, read(b, header, I16), _WORDS)
    vector = ir.VectorType(I16, _WORDS)
    source = shift(b, header, b.add(b.mul(b.udiv(start, I64(4)), I64(3)), I64(HEADER_BYTES)))

    def words(value: int) -> ir.Value:
        return constant(I16, _WORDS, value)

    with loop(b, b.udiv(size, I64(4 * LINE_BYTES))) as run:
        first = shift(b, source, b.mul(run, I64(3 * LINE_BYTES)))
        codes = [read(b, shift(b, first, index * LINE_BYTES), vector) for index in range(3)]
        fourth = words(0)
        for index, left, bits in _FOURTH:
            moved = b.lshr(codes[index], words(left)) if left > 0 else b.shl(codes[index], words(-left))
            fourth = b.or_(fourth, b.and_(moved, words(bits)))
        lead = b.add(ahead, b.lshr(b.mul(b.mul(run, I64(4 * LINE_BYTES)), pace), I64(8)))
        for line in range(2):
            prefetch_line(b, shift(b, shift(b, weights.at(), lead), line * LINE_BYTES))
        target = shift(b, out.at(), b.mul(run, I64(4 * LINE_BYTES)))
        for index, code in enumerate([*codes, fourth]):
            kept = b.and_(code, words(_SIGN | _MAGNITUDE))
            zero = b.and_(code, words(_MAGNITUDE))
            value = b.select(b.icmp_unsigned("==", zero, words(0)), kept, b.add(kept, base))
            write(b, shift(b, target, index * LINE_BYTES), value)

    prefetch_line(b, shift(b, patches.at(patch), 4 * LINE_BYTES))
    before, check, apply, done = b.basic_block, *(b.append_basic_block() for _ in range(3))
    b.branch(check)
    b.position_at_end(check)
    cursor = b.phi(I64)
    entry = b.load(patches.at(cursor))
    at = b.sub(b.shl(b.lshr(entry, I64(16)), I64(1)), start)
    b.cbranch(b.icmp_signed("<", at, size), apply, done)
    b.position_at_end(apply)
    write(b, shift(b, out.at(), at), b.trunc(entry, I16))
    cursor.add_incoming(patch, before)
    cursor.add_incoming(b.add(cursor, I64(1)), apply)
    b.branch(check)
    b.position_at_end(done)
    return cursor
