"""Scaling rules: what each block is divided by, to bring it into its format's range.

A rule takes `Blocks` and a `Format`, and returns a scale for each block. The quantizer then divides, and
sees to it that zeros stay zeros and that an overflow makes its scale NaN. A rule that does both by itself,
as these do, returns the scaled values and the scales instead, which saves a pass over the matrix.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from llm_quant.precision.formats.format import E4M3, Format, power_of_two_below

_TINY = 1e-30  # stands in for the amax of an all-zero block
# E8M0 goes down to 2**-127, but that is a subnormal, and once a kernel from torch.compile is loaded the CPU
# may read those as 0. An all-zero block would then be 0 / 0.
SMALLEST_SCALE = 2.0**-126


class Blocks(NamedTuple):
    values: torch.Tensor  # fp32: (rows, blocks, block size), the last block padded with zeros
    dims: tuple[int, ...]  # those along which values share a scale
    columns: int

    def amax(self) -> torch.Tensor:
        return self.values.abs().amax(self.dims, keepdim=True)

    def mean(self, x: torch.Tensor) -> torch.Tensor:
        """Each block's mean of `x`, such as `values.abs()`, which is 0 in the padding. That is left out."""
        _, count, size = x.shape
        real = F.pad(x.new_ones(self.columns), (0, count * size - self.columns)).view(1, count, size)
        return x.mean(self.dims, keepdim=True) / real.mean(self.dims, keepdim=True)


Scaled = tuple[torch.Tensor, torch.Tensor]
ScalingRule = Callable[[Blocks, Format], torch.Tensor | Scaled]


def absmax(blocks: Blocks, number_format: Format) -> Scaled:
    """A block's amax becomes the format's largest value."""
    amax = blocks.amax().clamp(min=_TINY)
    # The two forms differ in the last bit, which decides ties. Each is the one its kind of kernel uses.
    if number_format.is_integer:
        scales = amax / number_format.largest
        return blocks.values * scales.reciprocal(), scales
    factors = torch.full_like(amax, number_format.largest) / amax
    return blocks.values * factors, factors.reciprocal()


def absmean(blocks: Blocks, number_format: Format) -> Scaled:
    """A block's mean magnitude becomes 1."""
    scales = blocks.mean(blocks.values.abs()).clamp(min=_TINY)
    return blocks.values / scales, scales


def mx(blocks: Blocks, number_format: Format) -> Scaled:
    """OCP Microscaling: the power of two that gives a block's amax the format's largest exponent."""
    largest_exponent = math.floor(math.log2(number_format.largest))
    scales = (power_of_two_below(blocks.amax()) * 2.0**-largest_exponent).clamp(min=SMALLEST_SCALE)
    return blocks.values / scales, scales


def nv(blocks: Blocks, number_format: Format) -> Scaled:
    """NVFP4: an E4M3 scale for each block, under an fp32 scale for the tensor."""
    amax, largest = blocks.amax(), number_format.largest
    overall = amax.max().clamp(min=_TINY) / (E4M3.largest * largest)
    scales = overall * E4M3.round((amax / largest / overall).clamp(min=2.0**E4M3.min_exponent))
    return blocks.values / scales, scales


SCALINGS: dict[str, ScalingRule] = {"absmax": absmax, "absmean": absmean, "mx": mx, "nv": nv}
