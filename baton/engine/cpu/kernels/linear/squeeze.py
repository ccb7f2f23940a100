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

from baton.engine.cpu.kernels.base.jit import I16, I64, Array, emitted, entry
from baton.engine.cpu.kernels.base.tiles import LINE_BYTES, loop
from baton.engine.cpu.kernels.base.vector import broadcast, constant, pointer_to, prefetch_line, read, shift, write

HEADER_BYTES = LINE_BYTES
_WORDS = LINE_BYTES // 2
_SIGN = 0x8000
_MAGNITUDE = 0x7FF
_MANTISSA_BITS = 7
_SAMPLE_STRIDE = 61
_BELOW_MEDIAN = 11  # of the 16 powers of two
# Where the fourth weight's bits lie: (vector, how far they are shifted left, which bits of the weight).
_FOURTH = ((0, 11, 0xF), (1, 7, 0xF0), (2, 3, 0x700), (2, -1, _SIGN))
_END = np.iinfo(np.int64).max  # closes each group's patches, which are position << 16 | weight


def squeezed_bytes(num_bytes: int) -> int:
    return HEADER_BYTES + num_bytes * 3 // 4


def squeeze(groups: np.ndarray, first_patch: int) -> tuple[np.ndarray, np.ndarray]:
    """Bytes [groups, size] -> bytes [groups, squeezed_bytes(size)], and the patches, numbered from `first_patch`."""
    words = np.ascontiguousarray(groups).view(np.uint16).reshape(len(groups), -1, 4 * _WORDS)
    sample = np.sort(words.reshape(len(words), -1)[:, ::_SAMPLE_STRIDE] & (_SIGN - 1), axis=1)
    middles = (sample.shape[1] + (sample == 0).sum(axis=1) - 1) // 2  # of those that are not zero
    medians = sample[np.arange(len(sample)), middles].astype(np.int64) >> _MANTISSA_BITS
    bases = np.clip(medians - _BELOW_MEDIAN, 0, 255 - 15) << _MANTISSA_BITS
    squeezed = np.zeros((len(words), squeezed_bytes(groups.shape[1])), np.uint8)
    patches = np.empty(words.size + len(words), np.int64)
    codes = np.empty(4 * _WORDS, np.uint16)
    num_patches = 0
    for group, base, out in zip(words, bases, squeezed, strict=True):
        out[:16].view(np.int64)[:] = base, first_patch + num_patches
        body = out[HEADER_BYTES:].view(np.uint16).reshape(-1, 3 * _WORDS)
        num_patches += _squeeze_group(group, base, body, patches[num_patches:], codes)
    return squeezed, patches[:num_patches].copy()


@entry
def _squeeze_group(runs: np.ndarray, base: int, body: np.ndarray, patches: np.ndarray, codes: np.ndarray) -> int:
    """Returns the number of its patches."""
    count = 0
    for run in range(len(runs)):
        words, out = runs[run], body[run]
        misfits = np.uint16(0)
        for at in range(4 * _WORDS):
            magnitude = np.uint16(words[at] & (_SIGN - 1))
            offset = np.uint16(magnitude - base)
            fits = np.uint16(offset - 1) < _MAGNITUDE  # an offset of 0 stands for a weight of 0
            codes[at] = words[at] & _SIGN | (offset if fits else np.uint16(0))
            misfits = np.uint16(misfits | (np.uint16(0) if fits else magnitude))
        for at in range(3 * _WORDS):
            out[at] = codes[at]
        for vector, left, bits in _FOURTH:
            for lane in range(_WORDS):
                part = codes[3 * _WORDS + lane] & bits
                out[vector * _WORDS + lane] |= part << left if left > 0 else part >> -left
        for at in range(4 * _WORDS if misfits else 0):
            if words[at] & (_SIGN - 1) and not codes[at] & _MAGNITUDE:
                patches[count] = (run * 4 * _WORDS + at) << 16 | words[at]
                count += 1
    patches[count] = _END
    return count + 1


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
            prefetch_line(b, shift(b, pointer_to(b, lead), line * LINE_BYTES))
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
