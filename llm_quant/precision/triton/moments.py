"""`optim.moments`' packing, inside Adam's kernel. `parts` points to the addresses of a `Packed`'s tensors.

A program's `BLOCK` of values is made of groups that share a scale. The last group is filled up.
"""

import triton
import triton.language as tl


@triton.jit
def _codes(
    address,
    start,
    remaining,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
):
    """Where the bytes lie, and which of them exist."""
    first = address.to(tl.pointer_type(tl.uint8)) + start * BITS // 8
    if WHOLE:
        first = tl.multiple_of(first, 16)
    places = tl.arange(0, BLOCK * BITS // 8)
    return first + places, places // (GROUP * BITS // 8) * GROUP < remaining


@triton.jit
def _scales(address, start, remaining, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    groups = tl.arange(0, BLOCK // GROUP)[:, None]
    return address.to(tl.pointer_type(tl.float32)) + start // GROUP + groups, groups * GROUP < remaining


@triton.jit
def _read(
    parts, start, remaining, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr
):
    places, exist = _codes(tl.load(parts), start, remaining, BITS, GROUP, BLOCK, WHOLE)
    codes = tl.load(places, mask=exist)
    if BITS == 8:
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        values = (codes.to(tl.int32)[:, None] >> tl.arange(0, 2)[None, :] * 4 & 15).to(tl.float32) - 7
    places_of_scales, has_scale = _scales(tl.load(parts + 2), start, remaining, GROUP, BLOCK)
    return tl.reshape(values, (BLOCK // GROUP, GROUP)), tl.load(places_of_scales, mask=has_scale)


@triton.jit
def _write(
    parts, start, remaining, values, scales,
    BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    if BITS == 8:
        codes = tl.reshape(values, (BLOCK,)).to(tl.int8).to(tl.uint8, bitcast=True)
    else:
        pairs = tl.reshape(values + 7, (BLOCK // 2, 2)).to(tl.int32)
        codes = tl.sum(pairs << tl.arange(0, 2)[None, :] * 4, 1).to(tl.uint8)
    places, exist = _codes(tl.load(parts), start, remaining, BITS, GROUP, BLOCK, WHOLE)
    tl.store(places, codes, mask=exist)
    places_of_scales, has_scale = _scales(tl.load(parts + 2), start, remaining, GROUP, BLOCK)
    tl.store(places_of_scales, scales, mask=has_scale)


@triton.jit
def _round(x, noise, largest):
    x = tl.minimum(tl.maximum(x, -largest), largest)
    below = tl.floor(x)
    return tl.where(x - below > tl.reshape(noise, x.shape).to(tl.float32) * (1 / 65536), below + 1, below)


@triton.jit
def read_packed(
    parts, start, remaining,
    BITS: tl.constexpr, GROUP: tl.constexpr, OCTAVES: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    mean_codes, mean_scales = _read(parts, start, remaining, BITS, GROUP, BLOCK, WHOLE)
    square_codes, square_scales = _read(parts + 1, start, remaining, BITS, GROUP, BLOCK, WHOLE)
    root = tl.exp2((square_codes - ((1 << BITS - 1) - 1)) * (OCTAVES / 2))
    exists = tl.arange(0, BLOCK) < remaining
    mean = tl.where(exists, tl.reshape(mean_codes * mean_scales * root, (BLOCK,)), 0.0)
    return mean, tl.where(exists, tl.reshape(root * root * square_scales, (BLOCK,)), 0.0)


@triton.jit
def write_packed(
    parts, start, remaining, mean, square, mean_noise, square_noise,
    BITS: tl.constexpr, GROUP: tl.constexpr, OCTAVES: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    largest = (1 << BITS - 1) - 1.0
    squares = tl.reshape(square, (BLOCK // GROUP, GROUP))
    square_scales = tl.max(squares, 1)[:, None]
    level = tl.maximum(tl.log2(squares / tl.maximum(square_scales, 1e-30)) / OCTAVES, -2 * largest)
    below = tl.floor(level)
    share = (tl.exp2((level - below) * OCTAVES) - 1) / (2**OCTAVES - 1)
    square_codes = _round(below + share + largest, square_noise, largest)
    means = tl.reshape(mean, (BLOCK // GROUP, GROUP)) / tl.exp2((square_codes - largest) * (OCTAVES / 2))
    mean_scales = tl.maximum(tl.max(tl.abs(means), 1), 1e-30)[:, None] / largest
    mean_codes = _round(means / mean_scales, mean_noise, largest)
    _write(parts, start, remaining, mean_codes, mean_scales, BITS, GROUP, BLOCK, WHOLE)
    _write(parts + 1, start, remaining, square_codes, square_scales, BITS, GROUP, BLOCK, WHOLE)
