"""Adam for all weights of a dtype in one launch, which reads and writes each stored value once.

The noise of stochastic rounding is a hash of a value's place and of the step. So it takes no memory, and
every replica, and a resumed run, rounds alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from llm_quant.precision.formats.moment_codes import Packing, noise_shift
from llm_quant.precision.triton.moments import read_packed, write_packed
from llm_quant.precision.triton.tensor_lists import BLOCK, locate, pointers, read, upload, write


class Operands(NamedTuple):
    """One weight's row in the kernel's table. The tensors are contiguous."""

    weight: torch.Tensor
    grad: torch.Tensor
    exact: torch.Tensor | None  # gets the new weight in fp32. As a master copy, it also gives the old one
    moments: Sequence[torch.Tensor]  # the mean and the square, or the `PACKED` tensors
    key: int  # of the first value's noise; each next value's is one more

    def row(self) -> list[int]:
        tensors = [self.weight, self.grad, self.exact, *self.moments, None, None, None][:8]
        return [self.weight.numel(), self.key, *(0 if each is None else each.data_ptr() for each in tensors)]


def launch(
    batch: list[Operands],
    rule: str | None,
    moment_dtype: torch.dtype,  # of the moments that are not packed
    packing: Packing | None,  # of the others
    grad_factor: torch.Tensor,
    coefficients: list[float],
    step: int,
    key: int,
) -> None:
    """Update the batch by `Step.coefficients`, with `key` seeding the noise. A factor of NaN skips it."""
    first = batch[0]
    table, programs = upload([each.row() for each in batch], first.weight.device)
    _kernel[(len(programs),)](
        table,
        programs,
        first.weight.new_empty(1),
        first.weight.new_empty(1, dtype=moment_dtype),
        grad_factor,
        key % 2**31,
        noise_shift(step),
        *coefficients,
        MASTER=rule == "master",
        STOCHASTIC=rule == "stochastic",
        EXACT=first.exact is not None,
        KINDS=2 if packing else 1,
        BITS=packing.bits if packing else 0,
        GROUP=packing.block if packing else 0,
        BLOCK=BLOCK,
    )


@triton.jit
def hashed(x):
    """Apply MurmurHash3's finalizer: each bit of the result depends on every bit of `x`."""
    x = (x ^ (x >> 16)) * tl.full((1,), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((1,), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def round_16_bit(x, noise, places):
    """Round `x` up or down to the dtype of `places`, by 16 bits of `noise`."""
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


@triton.jit(do_not_specialize=["step_key", "step_shift"])
def _kernel(
    table, programs, like_weight, like_moment, grad_factor, step_key, step_shift,
    coupled_decay, decay, mean_rate, square_rate, step_size, correction, eps,
    MASTER: tl.constexpr, STOCHASTIC: tl.constexpr, EXACT: tl.constexpr, KINDS: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    factor = tl.load(grad_factor)
    row, start, remaining = locate(table, programs, 10, BLOCK)
    addresses = tl.load(row + 2) | tl.load(row + 3) | tl.load(row + 4) | tl.load(row + 5) | tl.load(row + 6)
    is_whole, is_packed = (remaining >= BLOCK) & (addresses % 16 == 0), tl.load(row + 7) != 0
    for PACKED in tl.static_range(KINDS):  # the body is compiled once for each kind of block
        for WHOLE in tl.static_range(2):
            if (factor == factor) & (is_whole == (WHOLE == 1)) & (is_packed == (PACKED == 1)):
                weights = pointers(tl.load(row + 2), like_weight, start, BLOCK, WHOLE)
                grads = pointers(tl.load(row + 3), like_weight, start, BLOCK, WHOLE)
                exacts = pointers(tl.load(row + 4), grad_factor, start, BLOCK, WHOLE)
                means = pointers(tl.load(row + 5), like_moment, start, BLOCK, WHOLE)
                squares = pointers(tl.load(row + 6), like_moment, start, BLOCK, WHOLE)

                weight = read(exacts if MASTER else weights, remaining, BLOCK, WHOLE)
                grad = read(grads, remaining, BLOCK, WHOLE) * factor + weight * coupled_decay
                if PACKED:
                    mean, square = read_packed(row + 5, start, remaining, BITS, GROUP, BLOCK, WHOLE)
                else:
                    mean = read(means, remaining, BLOCK, WHOLE)
                    square = read(squares, remaining, BLOCK, WHOLE)
                mean += (grad - mean) * mean_rate
                square += (grad * grad - square) * square_rate
                weight = weight - weight * decay - step_size * mean / (tl.sqrt(square) * correction + eps)

                places = (tl.load(row + 1) + start).to(tl.uint32) + tl.arange(0, BLOCK).to(tl.uint32)
                noise = hashed(places + step_key.to(tl.uint32))
                mean_noise, square_noise = (
                    noise << 16 >> 16,
                    noise * tl.full((1,), 0x9E3779B1, tl.uint32) >> 16,
                )
                if EXACT:
                    write(exacts, weight, remaining, BLOCK, WHOLE)
                if STOCHASTIC:
                    weight = round_16_bit(weight, noise >> 16, weights)
                write(weights, weight, remaining, BLOCK, WHOLE)
                if PACKED:
                    mean_noise = (hashed(places) + step_shift.to(tl.uint32)) << 16 >> 16
                    write_packed(
                        row + 5, start, remaining, mean, square, mean_noise, square_noise,
                        BITS, GROUP, BLOCK, WHOLE,
                    )  # fmt: skip
                else:
                    if STOCHASTIC:
                        mean, square = (
                            round_16_bit(mean, mean_noise, means),
                            round_16_bit(square, square_noise, squares),
                        )
                    write(means, mean, remaining, BLOCK, WHOLE)
                    write(squares, square, remaining, BLOCK, WHOLE)
