"""How one operand of a matmul is quantized: a format, a scale per block, a rounding."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from llm_quant.errors import InputError, did_you_mean
from llm_quant.precision.formats.format import FORMATS, Format
from llm_quant.precision.formats.scaling import SCALINGS, SMALLEST_SCALE, Blocks, Scaled, ScalingRule
from llm_quant.precision.formats.tensor import QuantizedTensor, Rounded


@dataclass(frozen=True)
class Quantizer:
    """Quantizes a matrix along its rows, which is the direction a matmul sums over."""

    format: Format
    block: Literal["tensor", "row"] | int = "row"  # what shares a scale; a number is of neighbours in a row
    scaling: str | ScalingRule = "absmax"  # a name in `SCALINGS`, or a function like those
    rounding: Literal["nearest", "stochastic"] = "nearest"

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            _check_choice("format", self.format, tuple(FORMATS))
            object.__setattr__(self, "format", FORMATS[self.format])
        if self.block not in ("tensor", "row") and not (type(self.block) is int and self.block > 0):
            raise InputError(f'A block or group of {self.block!r}: use "tensor", "row" or a positive size.')
        if not callable(self.scaling):
            _check_choice("scaling", self.scaling, tuple(SCALINGS))
        _check_choice("rounding", self.rounding, ("nearest", "stochastic"))

    def __str__(self) -> str:
        unusual = [each for each in (self.scaling_name, self.rounding) if each not in ("absmax", "nearest")]
        return " ".join([self.format.name, f"per {self.block}", *unusual])

    @property
    def scaling_name(self) -> str:
        rule = self.scaling
        return rule if isinstance(rule, str) else getattr(rule, "__name__", type(rule).__name__)

    def quantize(self, matrix: torch.Tensor) -> QuantizedTensor:
        return self.round(matrix).pack(self.format)

    def round(self, matrix: torch.Tensor) -> Rounded:
        scaled, scales = self.scale(matrix)
        noise = torch.rand_like(scaled) if self.rounding == "stochastic" else None
        return Rounded(self.format.round(scaled, noise), scales, matrix.shape[1])

    def scale(self, matrix: torch.Tensor) -> Scaled:
        """The blocks in the format's range, not yet rounded, and the scales that undo this."""
        dims = (0, 1, 2) if self.block == "tensor" else (2,)
        blocks = Blocks(self._split(matrix.float()), dims, matrix.shape[1])
        if isinstance(self.scaling, str):
            found = SCALINGS[self.scaling](blocks, self.format)
        else:
            found = _uncompiled(self.scaling, blocks, self.format)
        if isinstance(found, tuple):
            return found
        scales = torch.where(blocks.amax().isfinite(), found.float().clamp(min=SMALLEST_SCALE), math.nan)
        return blocks.values / scales, scales

    def _split(self, matrix: torch.Tensor) -> torch.Tensor:
        if isinstance(self.block, str) or self.block >= matrix.shape[1]:
            return matrix.unsqueeze(1)
        if missing := -matrix.shape[1] % self.block:
            matrix = F.pad(matrix, (0, missing))
        return matrix.unflatten(1, (-1, self.block))


@torch.compiler.disable  # it would look for a config file's names in a module, and a config is none
def _uncompiled(rule: ScalingRule, blocks: Blocks, number_format: Format) -> torch.Tensor | Scaled:
    return rule(blocks, number_format)


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        hint = did_you_mean(str(value), choices)
        raise InputError(f"Quantizer {name} {value!r} is not one of {', '.join(choices)}.{hint}")
