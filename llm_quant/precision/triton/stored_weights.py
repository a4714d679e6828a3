"""`held_scales` for all stored weights of one grid, in one launch. A program takes whole blocks of codes.

It is apart from Adam's kernel because a row's scale needs the whole row, and packed moments ignore rows.
"""

import torch
import triton
import triton.language as tl

from llm_quant.precision.formats import held_scales
from llm_quant.precision.formats.stochastic import seed_of
from llm_quant.precision.triton.adam import hashed
from llm_quant.precision.triton.tensor_lists import BLOCK, locate, upload
from llm_quant.precision.weights.tensor import StoredWeight

SHRUNK = tl.constexpr(held_scales.SHRUNK)
TINY = tl.constexpr(held_scales.TINY)


def launch(
    batch: list[tuple[StoredWeight, torch.Tensor, int]],  # with its change, and the key of its first value
    rate: float,
    decay: float,
    factor: torch.Tensor,
    step: int,
    is_stochastic: bool,
) -> None:
    first, like_change, _ = batch[0]
    grid, codes = first.grid, first.quantizer.format
    width = max(2, triton.next_power_of_2(grid.block_size))
    groups = max(1, BLOCK // width)
    rows = [
        [
            *(triton.cdiv(weight.scales.numel(), groups) * BLOCK, weight.scales.numel(), key),
            *(each.data_ptr() for each in (weight.codes, weight.scales, change)),
        ]
        for weight, change, key in batch
    ]
    table, programs = upload(rows, first.device)
    _kernel[(len(programs),)](
        *(table, programs, first.scales.new_empty(1), like_change.new_empty(1), factor),
        *(rate, decay, held_scales.noise_shift(step), seed_of(f"scales/{step}") % 2**31),
        LOWEST=float(codes.lowest),
        LARGEST=float(codes.largest),
        BITS=codes.bytes_for(8),
        COLUMNS=grid.columns,
        SIZE=grid.block_size,
        ROW_BYTES=first.codes.shape[1],
        STOCHASTIC=is_stochastic,
        ALIGNED=all(row[3] % 16 == row[5] % 16 == 0 for row in rows),
        GROUPS=groups,
        WIDTH=width,
        BLOCK=BLOCK,
        num_warps=min(16, groups * width // 512),
    )
    for weight, *_ in batch:
        torch.autograd.graph.increment_version(weight)


@triton.jit
def read_codes(starts, exists, LOWEST, BITS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Return the values of the blocks whose bytes begin at `starts`. Two packed codes fill whole bytes."""
    if BITS == 8:
        places = tl.arange(0, WIDTH)[None, :]
        values = tl.load(starts + places, mask=exists & (places < SIZE)).to(tl.int8, bitcast=True)
        values = values.to(tl.float32)
    else:
        pairs = tl.arange(0, WIDTH // 2)[None, :]
        words = tl.zeros((starts.shape[0], WIDTH // 2), tl.int32)
        for byte in tl.static_range(BITS // 4):
            loaded = tl.load(starts + pairs * (BITS // 4) + byte, mask=exists & (pairs * 2 < SIZE))
            words |= loaded.to(tl.int32) << 8 * byte
        codes = words[:, :, None] >> tl.arange(0, 2)[None, None, :] * BITS & (1 << BITS) - 1
        values = tl.reshape(codes, (starts.shape[0], WIDTH)).to(tl.float32) + LOWEST
    return values


@triton.jit
def write_codes(starts, exists, values, LOWEST, BITS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    if BITS == 8:
        places = tl.arange(0, WIDTH)[None, :]
        tl.store(
            starts + places, values.to(tl.int8).to(tl.uint8, bitcast=True), mask=exists & (places < SIZE)
        )
    else:
        pairs = tl.arange(0, WIDTH // 2)[None, :]
        codes = tl.reshape(values - LOWEST, (starts.shape[0], WIDTH // 2, 2)).to(tl.int32)
        words = tl.sum(codes << tl.arange(0, 2)[None, None, :] * BITS, 2)
        for byte in tl.static_range(BITS // 4):
            places = starts + pairs * (BITS // 4) + byte
            tl.store(places, (words >> 8 * byte & 255).to(tl.uint8), mask=exists & (pairs * 2 < SIZE))


@triton.jit
def uniform(bits, STOCHASTIC: tl.constexpr):
    if STOCHASTIC:
        noise = ((bits << 16 >> 16).to(tl.float32) + 0.5) * (1 / 65536)
    else:
        noise = tl.full(bits.shape, 0.5, tl.float32)
    return noise


@triton.jit
def _rounded_up(x, places):
    """Round `x` away from zero to the dtype of `places`. Infinity becomes NaN."""
    size = tl.abs(x)
    if places.dtype.element_ty == tl.bfloat16:
        size = ((size.to(tl.uint32, bitcast=True) + 65535) >> 16 << 16).to(tl.float32, bitcast=True)
    elif places.dtype.element_ty == tl.float16:
        exponent = tl.maximum(size.to(tl.uint32, bitcast=True) >> 23, 127 - 14) - 10  # of the spacing
        spacing = (exponent << 23).to(tl.float32, bitcast=True)
        steps = tl.ceil(size * ((254 - exponent) << 23).to(tl.float32, bitcast=True))
        size = tl.minimum(steps * spacing, 65504.0)
    return tl.where(x < 0, -size, size) + x * 0


@triton.jit(do_not_specialize=["step_shift", "step_key"])
def _kernel(
    table, programs, like_scale, like_change, grad_factor, rate, decay, step_shift, step_key,
    LOWEST: tl.constexpr, LARGEST: tl.constexpr, BITS: tl.constexpr, COLUMNS: tl.constexpr,
    SIZE: tl.constexpr, ROW_BYTES: tl.constexpr, STOCHASTIC: tl.constexpr, ALIGNED: tl.constexpr,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    factor = tl.load(grad_factor)
    if factor == factor:
        row, start, _ = locate(table, programs, 6, BLOCK)
        codes = tl.load(row + 3).to(tl.pointer_type(tl.uint8))
        changes = tl.load(row + 5).to(like_change.dtype)
        if ALIGNED:
            codes, changes = tl.multiple_of(codes, 16), tl.multiple_of(changes, 16)
        blocks = start // BLOCK * GROUPS + tl.arange(0, GROUPS)[:, None]
        exists, scales = blocks < tl.load(row + 1), tl.load(row + 4).to(like_scale.dtype) + blocks
        in_a_row = (COLUMNS + SIZE - 1) // SIZE
        rows, within = blocks // in_a_row, blocks % in_a_row
        columns = within * SIZE + tl.arange(0, WIDTH)[None, :]
        is_real = exists & (tl.arange(0, WIDTH)[None, :] < SIZE) & (columns < COLUMNS)
        places, starts = rows * COLUMNS + columns, codes + rows * ROW_BYTES + within * (SIZE * BITS // 8)

        before = tl.load(scales, mask=exists).to(tl.float32)
        is_zero = tl.abs(before) < TINY
        old = tl.where(is_zero, TINY, before)
        values = read_codes(starts, exists, LOWEST, BITS, SIZE, WIDTH)
        change = tl.load(changes + places, mask=is_real).to(tl.float32) * (rate / old) - values * decay
        keys = (tl.load(row + 2) + places).to(tl.uint32)
        values += tl.floor(change + uniform(hashed(keys) + step_shift.to(tl.uint32), STOCHASTIC))
        values = tl.where(is_real, tl.where(values == values, values, float("inf")), 0.0)  # `max` skips NaN

        top, bottom = tl.max(values, 1)[:, None], tl.min(values, 1)[:, None]
        is_within = (top <= LARGEST) & (bottom >= LOWEST)  # a GPU's division is not exact
        is_wide = (top >= SHRUNK * LARGEST) | (bottom <= SHRUNK * LOWEST)
        reach = tl.maximum(top / LARGEST, bottom / LOWEST)
        is_kept = is_within & (is_wide | (reach == 0) | is_zero)
        new = _rounded_up(old * reach, scales)
        noise = uniform(hashed(keys + step_key.to(tl.uint32)), STOCHASTIC)
        rescaled = tl.minimum(tl.maximum(tl.ceil(values * (old / new) - noise), LOWEST), LARGEST)
        tl.debug_barrier()  # every thread has read what the others overwrite
        write_codes(starts, exists, tl.where(is_kept, values, rescaled), LOWEST, BITS, SIZE, WIDTH)
        tl.store(scales, tl.where(is_kept, before, new).to(scales.dtype.element_ty), mask=exists)
