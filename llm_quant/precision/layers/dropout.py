"""Dropout whose mask costs a CPU one multiplication an element, and is not kept for the backward pass."""

from typing import Any, NamedTuple

import torch
from torch import nn

_LOWEST = -(2**31)


class Mask(NamedTuple):
    """A random odd 32-bit key for each row and each column. Their product, wrapped, decides an element.

    That is multiply-shift hashing: given the columns' keys, every row is independent of every other.
    A CPU draws true random numbers on one thread, and outside any compiled kernel.
    """

    rows: torch.Tensor
    columns: torch.Tensor

    @classmethod
    def draw(cls, like: torch.Tensor) -> "Mask":
        shapes = ((*like.shape[:-1], 1), like.shape[-1:])
        keys = (torch.randint(_LOWEST, 2**31 - 1, shape, dtype=torch.int32, device="cpu") for shape in shapes)
        return cls(*(each | 1 for each in keys))

    def drop(self, x: torch.Tensor, probability: float) -> torch.Tensor:
        kept = self.rows * self.columns >= _LOWEST + int(probability * 2**32)
        return torch.where(kept, x * (1 / (1 - probability)), 0.0)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, probability: float) -> torch.Tensor:
        mask = Mask.draw(x)
        ctx.save_for_backward(*mask)
        ctx.probability = probability
        return mask.drop(x, probability)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return Mask(*ctx.saved_tensors).drop(grad, ctx.probability), None


class Dropout(nn.Dropout):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.training and 0 < self.p < 1 and x.device.type == "cpu":
            return _Dropout.apply(x, self.p)
        return super().forward(x)
