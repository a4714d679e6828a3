"""How one operand of a matmul is quantized: a format, a scale per block, a rounding."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from llm_quant.errors import InputError, did_you_mean
from llm_quant.precision.formats.format import FORMATS, Format, padded
from llm_quant.precision.formats.scaling import (
    SCALE_FORMATS,
    SCALINGS,
    SMALLEST_SCALE,
    Blocks,
    Scaled,
    ScalingRule,
)
from llm_quant.precision.formats.tensor import QuantizedTensor, Rounded

_LONGEST_HISTORY = 2**16


@dataclass(frozen=True)
class Quantizer:
    """Quantizes a matrix along its rows, which is the direction a matmul sums over."""

    format: Format
    # What shares a scale. A number is of neighbours in a row, and a pair is a tile's rows and columns.
    block: Literal["tensor", "row"] | int | tuple[int, int] = "row"
    scaling: str | ScalingRule = "absmax"  # a name in `SCALINGS`, or a function like those
    rounding: Literal["nearest", "stochastic"] = "nearest"
    history: int = 0  # the amax is the largest of this many earlier steps', and not the current one
    eps: float = 0.0  # a floor under the amax, or under the mean magnitude

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            _check_choice("format", self.format, tuple(FORMATS))
            object.__setattr__(self, "format", FORMATS[self.format])
        if isinstance(self.block, list):
            object.__setattr__(self, "block", tuple(self.block))
        sizes: Any = self.block if isinstance(self.block, tuple) and len(self.block) == 2 else [self.block]
        if self.block not in ("tensor", "row") and not all(type(size) is int and size > 0 for size in sizes):
            raise InputError(
                f'A block or group of {self.block!r}: use "tensor", "row", a positive size, or a tile '
                "such as (16, 16)."
            )
        if not callable(self.scaling):
            _check_choice("scaling", self.scaling, tuple(SCALINGS))
        _check_choice("rounding", self.rounding, ("nearest", "stochastic"))
        if type(self.history) is not int or not 0 <= self.history <= _LONGEST_HISTORY:
            raise InputError(
                f"A history of {self.history!r}: use a number of steps up to {_LONGEST_HISTORY:,}."
            )
        if self.history and (self.block != "tensor" or self.scaling in ("absmean", "mx_std")):
            raise InputError(
                'A history keeps one amax, so it needs block="tensor" and a scaling by the amax.'
            )
        if type(self.eps) not in (int, float) or not 0 <= self.eps < math.inf:
            raise InputError(f"An eps of {self.eps!r}: use a small number, or 0.")
        if self.eps and self.scaling == "mx_std":
            raise InputError('The scaling "mx_std" has a floor of its own, and takes no eps.')

    def __str__(self) -> str:
        block = "×".join(map(str, self.block)) if isinstance(self.block, tuple) else self.block
        unusual = [each for each in (self.scaling_name, self.rounding) if each not in ("absmax", "nearest")]
        unusual += [f"{key} {getattr(self, key)}" for key in ("history", "eps") if getattr(self, key)]
        return " ".join([self.format.name, f"per {block}", *unusual])

    @property
    def scaling_name(self) -> str:
        rule = self.scaling
        return rule if isinstance(rule, str) else getattr(rule, "__name__", type(rule).__name__)

    @property
    def scale_format(self) -> str:
        """The format of the block scales: "e8m0" (powers of two), "e4m3" or "fp32"."""
        return SCALE_FORMATS.get(self.scaling, "fp32") if isinstance(self.scaling, str) else "fp32"

    @property
    def block_size(self) -> int | None:
        """How many neighbours in a row share a scale; None if they all do."""
        if isinstance(self.block, str):
            return None
        return self.block if isinstance(self.block, int) else self.block[1]

    def quantize(self, matrix: torch.Tensor) -> QuantizedTensor:
        return self.round(matrix).pack(self.format)

    def round(self, matrix: torch.Tensor, known_amax: torch.Tensor | None = None) -> Rounded:
        return self.round_scaled(self.scale(matrix, known_amax), matrix.shape[1])

    def round_scaled(self, scaled: Scaled, columns: int) -> Rounded:
        noise = _noise_like(scaled.values) if self.rounding == "stochastic" else None
        return Rounded(self.format.round(scaled.values, noise), scaled.scales, columns, scaled.tensor_scale)

    def scale(self, matrix: torch.Tensor, known_amax: torch.Tensor | None = None) -> Scaled:
        """Scale each block into the format's range, without rounding. Return it with the scales."""
        dims = (0, 1, 2) if self.block == "tensor" else (2,)
        tile_rows = self.block[0] if isinstance(self.block, tuple) else 1
        blocks = Blocks(self._split(matrix.float()), dims, matrix.shape[1], tile_rows, self.eps, known_amax)
        if isinstance(self.scaling, str):
            found = SCALINGS[self.scaling](blocks, self.format)
        else:
            found = self.scaling(blocks, self.format)
        if isinstance(found, tuple):
            return Scaled(*found)
        scales = torch.where(blocks.amax().isfinite(), found.float().clamp(min=SMALLEST_SCALE), math.nan)
        return Scaled(blocks.values / scales, scales, None)

    def _split(self, matrix: torch.Tensor) -> torch.Tensor:
        size = self.block_size
        if size is None or size >= matrix.shape[1]:
            return matrix.unsqueeze(1)
        return padded(matrix, size).unflatten(1, (-1, size))


def _noise_like(values: torch.Tensor) -> torch.Tensor:
    """Draw noise uniform in [0, 1), as the fractional part of a row's random number plus a column's.

    Any two entries are independent, as are all within a row, so sums of the rounding errors have the mean
    and variance that a random number for each entry would give. Drawing those costs more than the rounding.
    """
    rows, count, size = values.shape
    drawn = torch.rand(rows + count * size, dtype=values.dtype, device=values.device)
    noise = torch.zeros_like(values).add_(drawn[:rows].view(-1, 1, 1)).add_(drawn[rows:].view(count, size))
    return noise.frac_()


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        hint = did_you_mean(str(value), choices)
        raise InputError(f"Quantizer {name} {value!r} is not one of {', '.join(choices)}.{hint}")
