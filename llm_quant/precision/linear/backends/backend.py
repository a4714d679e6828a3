"""The interface between a linear layer and the kernel that computes one of its matmuls.

A new back end defines `accepts`, `operand` and `multiply`, and joins the list in `choose.py`.
"""

from typing import Any, NamedTuple

import torch

from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import Rounded


class Operand(NamedTuple):
    """One side of a matmul, laid out as its back end takes it."""

    values: torch.Tensor
    scales: Any = None
    tensor_scale: torch.Tensor | None = None


class Backend:
    """Computes `left @ right.T` for one `product` of a layer of `dtype`, given both operands' quantizers."""

    is_native = True
    fuses_quantizing = False  # if so, it serves the whole layer, and has the methods of `Triton8Bit`

    def __init__(self, product: str, left: Any, right: Any, dtype: torch.dtype, device_type: str) -> None:
        self.product, self.left, self.right = product, left, right
        self.dtype, self.device_type = dtype, device_type
        self.is_plain = left is None and right is None

    def accepts(self) -> bool:
        """Whether the device has a kernel of this back end for these quantizers."""
        raise NotImplementedError

    def operand(self, quantizer: Quantizer, rounded: Rounded, is_transposed: bool) -> Operand:
        """Lay out a rounded matrix for the kernel. If it `is_transposed`, it is column-major in memory."""
        raise NotImplementedError

    def multiply(self, left: Operand, right: Operand) -> torch.Tensor:
        """Return `left @ right.T`, in fp32 or in the layer's dtype."""
        raise NotImplementedError

    def multiply_add(self, left: Operand, right: Operand, bias: torch.Tensor | None) -> torch.Tensor:
        product = self.multiply(left, right)
        # Cast, or Inductor fuses a 16-bit bias into an fp32 matmul, which cannot take it.
        return product if bias is None else product.add_(bias.to(product.dtype))

    @property
    def precision(self) -> str:
        """The name of the format that the device multiplies in, such as "int8"."""
        return f"{'int' if self.left.format.is_integer else 'fp'}{self.left.format.bits}"

    @property
    def shared_bytes(self) -> float:
        """The bytes that one weight takes while a step's micro-batches share the right operand."""
        return self.right.format.bits / 8

    def share(self, right: Operand) -> Operand:
        return right

    def save(self, right: Rounded) -> tuple[Any, ...]:
        """Return wgrad's right operand as tensors of few bytes, for `restore` in the backward pass."""
        return tuple(self.operand(self.right, right, True))

    def restore(self, *saved: Any) -> Operand:
        return Operand(*saved)
