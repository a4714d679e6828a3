"""Adam for all weights of a dtype in one launch, which reads and writes each stored value once.

The noise of stochastic rounding is a hash of a value's place and of the step. So it takes no memory, and
every replica, and a resumed run, rounds alike.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from llm_quant.precision.triton.tensor_lists import BLOCK, locate, pointers, read, upload, write


class Operands(NamedTuple):
    """The tensors are contiguous, and of one size."""

    weight: torch.Tensor
    grad: torch.Tensor
    mean: torch.Tensor
    square: torch.Tensor
    exact: torch.Tensor | None  # gets the new weight in fp32. As a master copy, it also gives the old one
    key: int  # of the first value's noise; each next value's is one more


def update(
    batch: list[Operands],
    group: dict[str, Any],
    step: int,
    step_key: int,
    grad_factor: torch.Tensor,
    rule: str | None,
    decoupled: bool,
) -> None:
    """If `grad_factor` is NaN, nothing changes."""
    first = batch[0]
    rows = [
        [each.weight.numel(), each.key, *(0 if tensor is None else tensor.data_ptr() for tensor in each[:5])]
        for each in batch
    ]
    table, programs = upload(rows, first.weight.device)
    (beta1, beta2), lr, decay = map(float, group["betas"]), float(group["lr"]), float(group["weight_decay"])
    _kernel[(len(programs),)](
        table,
        programs,
        first.weight.new_empty(1),
        first.mean.new_empty(1),
        grad_factor,
        step_key % 2**31,
        coupled_decay=0.0 if decoupled else decay,
        decay=lr * decay if decoupled else 0.0,
        mean_rate=1 - beta1,
        square_rate=1 - beta2,
        step_size=lr / (1 - beta1**step),
        correction=1 / math.sqrt(1 - beta2**step),
        eps=float(group["eps"]),
        MASTER=rule == "master",
        STOCHASTIC=rule == "stochastic",
        EXACT=first.exact is not None,
        BLOCK=BLOCK,
    )


@triton.jit
def _hash(x):
    """MurmurHash3's finalizer: each bit of the result depends on every bit of `x`."""
    x = (x ^ (x >> 16)) * tl.full((1,), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((1,), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _round(x, noise, places):
    """Up or down to the grid of `places`, by 16 bits of `noise`."""
    bits = x.to(tl.uint32, bitcast=True)
    if places.dtype.element_ty == tl.bfloat16:  # the upper half of fp32
        rounded = ((bits + noise) >> 16 << 16).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    elif places.dtype.element_ty == tl.float16:
        exponent = tl.maximum(bits << 1 >> 24, 127 - 14) - 10  # of the spacing
        steps = x * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        below = tl.floor(steps)
        steps = tl.where(steps - below > noise.to(tl.float32) * (1 / 65536), below + 1, below)
        rounded = steps * (exponent << 23).to(tl.float32, bitcast=True)
        x = tl.where(tl.abs(x) < float("inf"), tl.minimum(tl.maximum(rounded, -65504.0), 65504.0), x)
    return x


@triton.jit(do_not_specialize=["step_key"])
def _kernel(
    table, programs, like_weight, like_moment, grad_factor, step_key,
    coupled_decay, decay, mean_rate, square_rate, step_size, correction, eps,
    MASTER: tl.constexpr, STOCHASTIC: tl.constexpr, EXACT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    factor = tl.load(grad_factor)
    row, start, remaining = locate(table, programs, 7, BLOCK)
    addresses = tl.load(row + 2) | tl.load(row + 3) | tl.load(row + 4) | tl.load(row + 5) | tl.load(row + 6)
    is_whole = (remaining >= BLOCK) & (addresses % 16 == 0)
    for WHOLE in tl.static_range(2):  # the body is compiled once for each kind of block
        if (factor == factor) & (is_whole == (WHOLE == 1)):
            weights = pointers(tl.load(row + 2), like_weight, start, BLOCK, WHOLE)
            grads = pointers(tl.load(row + 3), like_weight, start, BLOCK, WHOLE)
            means = pointers(tl.load(row + 4), like_moment, start, BLOCK, WHOLE)
            squares = pointers(tl.load(row + 5), like_moment, start, BLOCK, WHOLE)
            exacts = pointers(tl.load(row + 6), grad_factor, start, BLOCK, WHOLE)

            weight = read(exacts if MASTER else weights, remaining, BLOCK, WHOLE)
            grad = read(grads, remaining, BLOCK, WHOLE) * factor + weight * coupled_decay
            mean, square = read(means, remaining, BLOCK, WHOLE), read(squares, remaining, BLOCK, WHOLE)
            mean += (grad - mean) * mean_rate
            square += (grad * grad - square) * square_rate
            weight = weight - weight * decay - step_size * mean / (tl.sqrt(square) * correction + eps)

            if EXACT:
                write(exacts, weight, remaining, BLOCK, WHOLE)
            if STOCHASTIC:
                first = (tl.load(row + 1) + start + step_key).to(tl.uint32)
                noise = _hash(first + tl.arange(0, BLOCK).to(tl.uint32))
                weight, mean = _round(weight, noise >> 16, weights), _round(mean, noise << 16 >> 16, means)
                square = _round(square, noise * tl.full((1,), 0x9E3779B1, tl.uint32) >> 16, squares)
            write(weights, weight, remaining, BLOCK, WHOLE)
            write(means, mean, remaining, BLOCK, WHOLE)
            write(squares, square, remaining, BLOCK, WHOLE)
