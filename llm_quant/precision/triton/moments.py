"""`moment_codes`' packing, inside Adam's kernel. `parts` points to the addresses of the packed tensors.

A program's `BLOCK` of values is made of groups that share their scales. The last group is filled up.
"""

import triton
import triton.language as tl

from llm_quant.precision.formats import moment_codes

DEEPEST_SHARE = tl.constexpr(2**-moment_codes.DEEPEST)
DEEPEST = tl.constexpr(moment_codes.DEEPEST)
FORGOTTEN = tl.constexpr(moment_codes.FORGOTTEN)
NARROW = tl.constexpr(moment_codes.NARROW)
TICKS = tl.constexpr(moment_codes.TICKS)
TINY = tl.constexpr(moment_codes.TINY)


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
    """Return where the bytes lie, and which of them exist."""
    first = address.to(tl.pointer_type(tl.uint8)) + start * BITS // 8
    if WHOLE:
        first = tl.multiple_of(first, 16)
    places = tl.arange(0, BLOCK * BITS // 8)
    return first + places, places // (GROUP * BITS // 8) * GROUP < remaining


@triton.jit
def _scales(parts, start, remaining, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """Return where each group's two scales and its ladders lie, and which groups exist."""
    groups = tl.arange(0, BLOCK // GROUP)[:, None]
    rows = start // GROUP + groups
    mean_scales = tl.load(parts + 2).to(tl.pointer_type(tl.float32)) + rows
    square_scales = tl.load(parts + 3).to(tl.pointer_type(tl.float32)) + rows
    ladders = tl.load(parts + 4).to(tl.pointer_type(tl.int16)) + rows * 3
    return mean_scales, square_scales, ladders, groups * GROUP < remaining


@triton.jit
def _read(
    part, start, remaining, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr
):
    places, exist = _codes(tl.load(part), start, remaining, BITS, GROUP, BLOCK, WHOLE)
    codes = tl.load(places, mask=exist)
    if BITS == 8:
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        values = (codes.to(tl.int32)[:, None] >> tl.arange(0, 2)[None, :] * 4 & 15).to(tl.float32) - 8
    return tl.reshape(values, (BLOCK // GROUP, GROUP))


@triton.jit
def _write(
    part, start, remaining, values,
    BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    if BITS == 8:
        codes = tl.reshape(values, (BLOCK,)).to(tl.int8).to(tl.uint8, bitcast=True)
    else:
        pairs = tl.reshape(values + 8, (BLOCK // 2, 2)).to(tl.int32)
        codes = tl.sum(pairs << tl.arange(0, 2)[None, :] * 4, 1).to(tl.uint8)
    places, exist = _codes(tl.load(part), start, remaining, BITS, GROUP, BLOCK, WHOLE)
    tl.store(places, codes, mask=exist)


@triton.jit
def _round(x, noise, least, most):
    x = tl.floor(x + (tl.reshape(noise, x.shape).to(tl.float32) + 0.5) * (1 / 65536))
    return tl.minimum(tl.maximum(x, least), most)


@triton.jit
def read_packed(
    parts, start, remaining, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr
):
    largest = (1 << BITS - 1) - 1.0
    mean_scales, square_scales, ladders, has_group = _scales(parts, start, remaining, GROUP, BLOCK)
    upper_end = tl.load(ladders, mask=has_group).to(tl.float32)
    lower_start = tl.load(ladders + 1, mask=has_group).to(tl.float32)
    lower_end = tl.load(ladders + 2, mask=has_group).to(tl.float32)
    codes = _read(parts + 1, start, remaining, BITS, GROUP, BLOCK, WHOLE)
    upper = (codes + (largest + 1)) * (upper_end / largest)
    lower = lower_start + codes * ((lower_end - lower_start) / (largest - 1))
    lower = tl.where(codes < largest, lower, DEEPEST * TICKS)
    root = tl.exp2(tl.where(codes < 0, upper, lower) * (-0.5 / TICKS))
    root *= tl.sqrt(tl.load(square_scales, mask=has_group))
    codes = _read(parts, start, remaining, BITS, GROUP, BLOCK, WHOLE)
    mean = codes * (tl.abs(codes) + 2 * largest) * tl.load(mean_scales, mask=has_group) * root
    exists = tl.arange(0, BLOCK) < remaining
    mean, square = tl.reshape(mean, (BLOCK,)), tl.reshape(root * root, (BLOCK,))
    return tl.where(exists, mean, 0.0), tl.where(exists, square, 0.0)


@triton.jit
def _encode_depths(depths, is_moving, noise, largest):
    moving_end = tl.max(tl.where(is_moving & (depths < DEEPEST * TICKS - 1), depths, 0.0), 1)[:, None]
    is_kept = depths <= tl.maximum(moving_end, FORGOTTEN * TICKS)
    lower_end = tl.floor(tl.max(tl.where(is_kept, depths, 0.0), 1) + 0.5)[:, None]
    is_upper = depths <= tl.minimum(lower_end, tl.maximum(moving_end, NARROW * TICKS * 2)) * 0.5
    upper_end = tl.floor(tl.max(tl.where(is_upper, depths, 0.0), 1) + 0.5)[:, None]
    lower_start = tl.floor(tl.min(tl.where(is_upper, lower_end, depths), 1) + 0.5)[:, None]
    upper = depths * (largest / tl.maximum(upper_end, 1.0))
    lower = (depths - lower_start) * ((largest - 1) / tl.maximum(lower_end - lower_start, 1.0))
    rungs = _round(tl.where(is_upper, upper, lower), noise, 0.0, largest)
    codes = tl.where(is_upper, rungs - (largest + 1), tl.minimum(rungs, largest - 1))
    return tl.where(is_kept, codes, largest), upper_end, lower_start, lower_end


@triton.jit
def _encode_steps(steps, noise, largest):
    scales = tl.maximum(tl.max(tl.abs(steps), 1) / (3 * largest * largest), TINY)[:, None]
    raised = tl.abs(steps) / scales + largest * largest
    inner = tl.floor(tl.sqrt(raised))
    between = inner - largest + (raised - inner * inner) / (2 * inner + 1)
    return _round(tl.where(steps < 0, -between, between), noise, -largest, largest), scales


@triton.jit
def write_packed(
    parts, start, remaining, mean, square, mean_noise, square_noise,
    BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    largest = (1 << BITS - 1) - 1.0
    means, squares = tl.reshape(mean, (BLOCK // GROUP, GROUP)), tl.reshape(square, (BLOCK // GROUP, GROUP))
    top = tl.maximum(tl.max(squares, 1), TINY)[:, None]
    squares = tl.maximum(squares, tl.maximum(top * DEEPEST_SHARE, TINY))
    depths = tl.log2(top / squares) * TICKS
    codes, upper_end, lower_start, lower_end = _encode_depths(depths, means != 0, square_noise, largest)
    _write(parts + 1, start, remaining, codes, BITS, GROUP, BLOCK, WHOLE)
    codes, scales = _encode_steps(means / tl.sqrt(squares), mean_noise, largest)
    _write(parts, start, remaining, codes, BITS, GROUP, BLOCK, WHOLE)
    mean_scales, square_scales, ladders, has_group = _scales(parts, start, remaining, GROUP, BLOCK)
    tl.store(mean_scales, scales, mask=has_group)
    tl.store(square_scales, top, mask=has_group)
    tl.store(ladders, upper_end.to(tl.int16), mask=has_group)
    tl.store(ladders + 1, lower_start.to(tl.int16), mask=has_group)
    tl.store(ladders + 2, lower_end.to(tl.int16), mask=has_group)
