"""Muon's momentum for all matrices of a dtype in one launch. Its codes are laid out as `Codec`'s."""

import torch
import triton
import triton.language as tl

from llm_quant.precision.triton.adam import hashed, round_16_bit
from llm_quant.precision.triton.stored_weights import read_codes, uniform, write_codes
from llm_quant.precision.triton.tensor_lists import BLOCK, locate, pointers, read, upload, write


def launch(
    batch: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]],
    bits: int | None,
    is_stochastic: bool,
    grad_factor: float,
    beta: float,
    nesterov: bool,
) -> None:
    """Update each momentum and write its direction, which may be the gradient itself.

    A row of the batch is a gradient, a direction, a momentum, and the key of the first value's noise.
    """
    rows = [[tensors[0].numel(), key, *(each.data_ptr() for each in tensors)] for *tensors, key in batch]
    table, programs = upload(rows, batch[0][0].device)
    _kernel[(len(programs),)](
        *(table, programs, *(each.new_empty(1) for each in batch[0][:3]), float(grad_factor), float(beta)),
        BITS=bits or 0,
        STOCHASTIC=is_stochastic,
        NESTEROV=nesterov,
        BLOCK=BLOCK,
    )


@triton.jit
def _places(address, start, remaining, BITS: tl.constexpr, BLOCK: tl.constexpr):
    """Return where each 32 values' codes, their scale's byte and their row's largest lie, and which exist."""
    blocks = tl.arange(0, BLOCK // 32)[:, None]
    rows = address.to(tl.pointer_type(tl.uint8)) + (start // 256 + blocks // 8) * (32 * BITS + 10)
    codes, below = rows + blocks % 8 * (4 * BITS), rows + 32 * BITS + blocks % 8
    return codes, below, rows + (32 * BITS + 8), blocks // 8 * 256 < remaining


@triton.jit
def _read_coded(address, start, remaining, BITS: tl.constexpr, BLOCK: tl.constexpr):
    codes, below, largest, exists = _places(address, start, remaining, BITS, BLOCK)
    levels = tl.load(largest, mask=exists).to(tl.int32) | tl.load(largest + 1, mask=exists).to(tl.int32) << 8
    scales = (levels - tl.load(below, mask=exists).to(tl.int32) << 20).to(tl.float32, bitcast=True)
    values = read_codes(codes, exists, 1.0 - (1 << BITS - 1), BITS, 32, 32) * scales
    return tl.where(tl.arange(0, BLOCK) < remaining, tl.reshape(values, (BLOCK,)), 0.0)


@triton.jit
def _write_coded(address, start, remaining, values, noise, BITS: tl.constexpr, BLOCK: tl.constexpr):
    codes, below, largest, exists = _places(address, start, remaining, BITS, BLOCK)
    values, end = tl.reshape(values, (BLOCK // 32, 32)), (1 << BITS - 1) - 1.0
    exact = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / end
    levels = tl.reshape(exact.to(tl.int32, bitcast=True) + 0xFFFFF >> 20, (BLOCK // 256, 8))
    top = tl.reshape(tl.broadcast_to(tl.max(levels, 1)[:, None], levels.shape), (BLOCK // 32, 1))
    depths = tl.minimum(top - tl.reshape(levels, (BLOCK // 32, 1)), 255)
    scales = (top - depths << 20).to(tl.float32, bitcast=True)
    values = tl.floor(values / scales + uniform(tl.reshape(noise, (BLOCK // 32, 32)), True))
    tl.debug_barrier()  # every thread has read what the others overwrite
    write_codes(codes, exists, tl.minimum(tl.maximum(values, -end), end), -end, BITS, 32, 32)
    tl.store(below, depths.to(tl.uint8), mask=exists)
    tl.store(largest, (top & 255).to(tl.uint8), mask=exists)
    tl.store(largest + 1, (top >> 8).to(tl.uint8), mask=exists)


@triton.jit
def _kernel(
    table, programs, like_grad, like_direction, like_momentum, grad_factor, beta,
    BITS: tl.constexpr, STOCHASTIC: tl.constexpr, NESTEROV: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, start, remaining = locate(table, programs, 5, BLOCK)
    is_whole = (remaining >= BLOCK) & ((tl.load(row + 2) | tl.load(row + 3) | tl.load(row + 4)) % 16 == 0)
    for WHOLE in tl.static_range(2):
        if is_whole == (WHOLE == 1):
            grads = pointers(tl.load(row + 2), like_grad, start, BLOCK, WHOLE)
            directions = pointers(tl.load(row + 3), like_direction, start, BLOCK, WHOLE)
            dense = pointers(tl.load(row + 4), like_momentum, start, BLOCK, WHOLE)
            grad = read(grads, remaining, BLOCK, WHOLE) * grad_factor
            if BITS:
                momentum = _read_coded(tl.load(row + 4), start, remaining, BITS, BLOCK)
            else:
                momentum = read(dense, remaining, BLOCK, WHOLE)
            momentum += (grad - momentum) * (1 - beta)
            noise = hashed((tl.load(row + 1) + start).to(tl.uint32) + tl.arange(0, BLOCK).to(tl.uint32))
            direction = momentum
            if NESTEROV:
                direction = grad + (momentum - grad) * beta
            if BITS:
                _write_coded(tl.load(row + 4), start, remaining, momentum, noise, BITS, BLOCK)
            else:
                if STOCHASTIC:
                    momentum = round_16_bit(momentum, noise >> 16, dense)
                write(dense, momentum, remaining, BLOCK, WHOLE)
            write(directions, direction, remaining, BLOCK, WHOLE)
