"""Adam's two moments in 8 or 4 bits, in blocks of neighbouring values.

    square  →  its depth: how many octaves it lies below its block's largest. The shallower and the deeper
               values each get a ladder of half the levels, stretched over just the depths that they have.
               The last code stands for zero. So neither an outlier nor a dead unit takes the levels that
               its neighbours need
    mean    →  divided by the root of the square first, which leaves the step: of one size throughout a
               block. Its levels are closest near 0, where most values are

Both round stochastically, since a step changes a moment by far less than one level. It is the depth that is
unbiased, and not the square: Adam divides by that, so unbiased noise in it would make every step larger.

Codes come and go in fp32, a row for each block, since Inductor's CPU loops over narrow integers are slow.
"""

from typing import NamedTuple

import torch

from llm_quant.precision.formats.stochastic import PERIOD

DEEPEST = 63.0  # octaves. Anything deeper, zero too, is stored at this depth
# A value rests once its mean is 0, which takes some dozens of steps without a gradient.
FORGOTTEN = 40.0  # octaves. A resting value that has sunk below this and all moving ones counts as zero
NARROW = 8.0  # octaves. Resting values stretch the upper ladder no further than this
TICKS = 512.0  # to an octave, in the int16 that holds a ladder's end
TINY = 1e-36  # stands in for zero as a divisor
_GOLDEN = 40503  # PERIOD over the golden ratio


class Packing(NamedTuple):
    bits: int
    largest: int  # the mean's codes go from minus this to this, and the square's begin one lower
    block: int


PACKINGS = {8: Packing(8, 127, 512), 4: Packing(4, 7, 256)}


def noise_shift(step: int) -> int:
    """Return what this step adds to each value's own fixed noise, to round its mean by.

    A mean keeps the rounding errors of many steps. Noise that advances by the golden ratio covers its
    range so evenly that these errors largely cancel, where those of independent draws would add up.
    """
    return step * _GOLDEN % PERIOD


def _round(values: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    return (values + (bits + 0.5) / PERIOD).floor()


def decode(packing: Packing, *parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean and the square from their codes, their scales and the ends of the ladders."""
    mean_codes, codes, mean_scales, square_scales, ladders = parts
    assert mean_codes.shape[1] == packing.block  # which makes it a constant of a compiled kernel
    (upper_end, lower_start, lower_end), largest = (ladders / TICKS).split(1, 1), packing.largest
    upper = (codes + (largest + 1)) * (upper_end / largest)  # this ladder has the negative codes
    lower = lower_start + codes * ((lower_end - lower_start) / (largest - 1))
    depths = torch.where(codes < 0, upper, lower.where(codes < largest, DEEPEST))
    root = (depths * -0.5).exp2() * square_scales.sqrt()
    levels = mean_codes * (mean_codes.abs() + 2 * largest)  # the largest is three times its code's square
    return levels * mean_scales * root, root * root


def encode(packing: Packing, *parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return what `decode` takes, and the depths, or Inductor would compute those anew in each of 4 loops."""
    mean, square, mean_noise, square_noise = parts
    assert mean.shape[1] == packing.block
    square_scales = square.amax(1, keepdim=True).clamp(min=TINY)
    square = square.maximum((square_scales * 2**-DEEPEST).clamp(min=TINY))
    depths = (square_scales / square).log2() * TICKS
    square_codes, ladders = _encode_depths(depths, mean != 0, square_noise, packing.largest)
    mean_codes, mean_scales = _encode_steps(mean / square.sqrt(), mean_noise, packing.largest)
    return mean_codes, square_codes, mean_scales, square_scales, ladders, depths


def _encode_depths(
    depths: torch.Tensor, is_moving: torch.Tensor, bits: torch.Tensor, largest: int
) -> tuple[torch.Tensor, ...]:
    """Return codes and ladders. Their ends round to the nearest tick, or they would creep apart."""
    moving_end = depths.where(is_moving & (depths < DEEPEST * TICKS - 1), 0).amax(1, keepdim=True)
    is_kept = depths <= moving_end.clamp(min=FORGOTTEN * TICKS)
    lower_end = depths.where(is_kept, 0).amax(1, keepdim=True).round()
    is_upper = depths <= lower_end.minimum(moving_end.clamp(min=2 * NARROW * TICKS)) / 2
    upper_end = depths.where(is_upper, 0).amax(1, keepdim=True).round()
    lower_start = torch.where(is_upper, lower_end, depths).amin(1, keepdim=True).round()
    upper = depths * (largest / upper_end.clamp(min=1))
    lower = (depths - lower_start) * ((largest - 1) / (lower_end - lower_start).clamp(min=1))
    rungs = _round(torch.where(is_upper, upper, lower), bits).clamp(0, largest)
    codes = torch.where(is_upper, rungs - (largest + 1), rungs.clamp(max=largest - 1))
    return codes.where(is_kept, largest), torch.cat([upper_end, lower_start, lower_end], 1)


def _encode_steps(steps: torch.Tensor, bits: torch.Tensor, largest: int) -> tuple[torch.Tensor, ...]:
    scales = (steps.abs().amax(1, keepdim=True) / (3 * largest**2)).clamp(min=TINY)
    size = steps.abs() / scales
    inner = (size + largest**2).sqrt().floor()  # `largest` more than the code on the side of 0
    between = inner - largest + (size + largest**2 - inner * inner) / (2 * inner + 1)
    return _round(between.copysign(steps), bits).clamp(-largest, largest), scales
