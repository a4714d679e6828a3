"""How one operand of a matmul is quantized: a format, a scale per block, a rounding."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F

from llm_quant.errors import InputError, did_you_mean
from llm_quant.precision.formats.format import E4M3, FORMATS, Format, power_of_two_below

_TINY = 1e-30  # stands in for the largest magnitude of an all-zero block
_SCALINGS = ("absmax", "absmean", "mx", "nv")


class Quantized(NamedTuple):
    """A matrix as `codes * scales`. Codes are (rows, blocks, block size), and scales broadcast over them."""

    codes: torch.Tensor
    scales: torch.Tensor
    columns: int

    def dequantize(self) -> torch.Tensor:
        return (self.codes * self.scales).flatten(1)[:, : self.columns]


@dataclass(frozen=True)
class Quantizer:
    """Quantizes a matrix along its rows, which is the direction a matmul sums over.

    `block`: the values that share a scale: `"tensor"`, `"row"`, or so many neighbours in a row.
    `scaling`: `"absmax"` maps a block's largest magnitude to the format's, and `"absmean"` its mean
    magnitude to 1. `"mx"` is the power of two of OCP Microscaling; `"nv"` is NVFP4's E4M3 scale
    under an fp32 scale for the tensor.
    """

    format: Format
    block: Literal["tensor", "row"] | int = "row"
    scaling: Literal["absmax", "absmean", "mx", "nv"] = "absmax"
    rounding: Literal["nearest", "stochastic"] = "nearest"

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            _check_choice("format", self.format, tuple(FORMATS))
            object.__setattr__(self, "format", FORMATS[self.format])
        if self.block not in ("tensor", "row") and not (type(self.block) is int and self.block > 0):
            raise InputError(f'A block or group of {self.block!r}: use "tensor", "row" or a positive size.')
        _check_choice("scaling", self.scaling, _SCALINGS)
        _check_choice("rounding", self.rounding, ("nearest", "stochastic"))

    def __str__(self) -> str:
        details = [self.format.name, f"per {self.block}"]
        return " ".join(
            details + [d for d in (self.scaling, self.rounding) if d not in ("absmax", "nearest")]
        )

    def quantize(self, matrix: torch.Tensor) -> Quantized:
        scaled, scales = self.scale(matrix)
        noise = torch.rand_like(scaled) if self.rounding == "stochastic" else None
        return Quantized(self.format.round(scaled, noise), scales, matrix.shape[1])

    def scale(self, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The blocks in the format's range, not yet rounded, and the scales that undo this.

        A value that is not finite makes its block's scale so too: an overflow is never hidden.
        """
        blocks = self._blocks(matrix.float())
        over = (0, 1, 2) if self.block == "tensor" else (2,)
        largest = self.format.largest
        if self.scaling == "absmean":
            real = self._blocks(torch.ones_like(matrix[:1], dtype=torch.float32))  # padding does not count
            scales = (blocks.abs().mean(over, keepdim=True) / real.mean(over, keepdim=True)).clamp(min=_TINY)
            return blocks / scales, scales

        peaks = blocks.abs().amax(over, keepdim=True)
        if self.scaling == "mx":
            # E8M0 goes down to 2**-127, but that is a subnormal, and once a kernel from torch.compile is
            # loaded the CPU may read those as 0. An all-zero block would then be 0 / 0.
            scales = (power_of_two_below(peaks) * 2.0 ** -math.floor(math.log2(largest))).clamp(min=2.0**-126)
            return blocks / scales, scales
        if self.scaling == "nv":
            overall = peaks.max().clamp(min=_TINY) / (E4M3.largest * largest)
            scales = overall * E4M3.round((peaks / largest / overall).clamp(min=2.0**E4M3.min_exponent))
            return blocks / scales, scales
        # The two forms differ in the last bit, which decides ties. Each is the one its kind of kernel uses.
        peaks = peaks.clamp(min=_TINY)
        if self.format.is_integer:
            scales = peaks / largest
            return blocks * scales.reciprocal(), scales
        factors = torch.full_like(peaks, largest) / peaks
        return blocks * factors, factors.reciprocal()

    def _blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        if isinstance(self.block, str) or self.block >= matrix.shape[1]:
            return matrix.unsqueeze(1)
        if missing := -matrix.shape[1] % self.block:
            matrix = F.pad(matrix, (0, missing))
        return matrix.unflatten(1, (-1, self.block))


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        hint = did_you_mean(str(value), choices)
        raise InputError(f"Quantizer {name} {value!r} is not one of {', '.join(choices)}.{hint}")
