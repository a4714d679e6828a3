"""Hadamard rotations, which spread an outlier over its neighbours before they share a scale.

H is orthogonal, so (A H) @ (B H).T = A @ B.T: rotating both operands along the axis that is summed over
changes only what rounding does to them.
"""

import functools
from dataclasses import dataclass

import torch

from llm_quant.errors import InputError
from llm_quant.precision.formats.dtypes import computable
from llm_quant.precision.formats.format import padded

_LARGEST = 4096


@dataclass(frozen=True)
class Hadamard:
    """Rotates `size` neighbours by diag(signs) · H / √size. `signs` is a text of + and -, or "random"."""

    size: int
    signs: str | None = None

    def __post_init__(self) -> None:
        size, signs = self.size, self.signs
        if type(size) is not int or not 2 <= size <= _LARGEST or size.bit_count() != 1:
            raise InputError(f"A Hadamard size of {size!r}: use a power of two from 2 to {_LARGEST}.")
        is_spelt_out = isinstance(signs, str) and len(signs) == size and not signs.strip("+-")
        if not is_spelt_out and signs not in (None, "random"):
            raise InputError(
                f'Hadamard signs {signs!r}: use None, "random", or {size} of + and - in one text.'
            )

    def __str__(self) -> str:
        return f"Hadamard {self.size}" + (f" {self.signs}" if self.signs else "")

    @property
    def is_random(self) -> bool:
        return self.signs == "random"

    def draw(self, operand: torch.Tensor) -> torch.Tensor:
        """Return the fp32 matrix. Random signs are new at each call, so both operands must share one."""
        build = _matrix if torch.compiler.is_compiling() else _remembered_matrix
        if not self.is_random:
            return build(self.size, self.signs, operand.device)
        matrix = build(self.size, None, operand.device)
        # Flipping all signs changes no product, but ties them to the gradient. The compiler would otherwise
        # rotate the other operand in the forward pass, and draw again for this one in the backward pass.
        is_kept = (torch.rand(self.size, 1, device=operand.device) < 0.5) ^ operand[:1, :1].isnan()
        return torch.where(is_kept, matrix, -matrix)


def _matrix(size: int, signs: str | None, device: torch.device) -> torch.Tensor:
    """Build Sylvester's matrix, whose entry (i, j) is negative where i and j share an odd number of bits."""
    indices = torch.arange(size, device=device)
    shared = indices.unsqueeze(1) & indices
    flips = sum((shared >> bit for bit in range(1, size.bit_length() - 1)), shared)
    if signs is not None:
        flips = flips + torch.tensor([[int(sign == "-")] for sign in signs], device=device)
    return (1 - 2 * (flips & 1)).float() * size**-0.5


_remembered_matrix = functools.cache(_matrix)


def rotate(matrix: torch.Tensor, rotation: torch.Tensor, is_transposed: bool = False) -> torch.Tensor:
    """Rotate each row, after padding it to a multiple of the rotation's size. The dtype is kept.

    `is_transposed` says that the matrix is column-major, and the result then is too.
    """
    size, values = rotation.shape[0], computable(matrix)
    rotation = rotation.to(values.dtype)
    if is_transposed:
        groups = padded(values.T, size, -2).unflatten(0, (-1, size))
        return torch.bmm(rotation.T.expand(groups.shape[0], -1, -1), groups).flatten(0, 1).T.to(matrix.dtype)
    values = padded(values, size)
    return (values.reshape(-1, size) @ rotation).view(values.shape).to(matrix.dtype)
