"""The three matmuls of a linear layer, in its dtype or under a recipe."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from llm_quant.precision.formats.dtypes import computable
from llm_quant.precision.formats.quantizer import Quantized, Quantizer
from llm_quant.precision.fusion import fused
from llm_quant.precision.layers.kernels import fp8_matmul, has_kernel, int8_matmul
from llm_quant.precision.recipes.recipe import Recipe

# Told of each quantization: the role ("weights", "activations" or "gradients"), the rule, before, after.
Probe = Callable[[str, Quantizer, torch.Tensor, Quantized], None]

_ROLES = {
    "forward": ("activations", "weights"),
    "grad_input": ("gradients", "weights"),
    "grad_weight": ("gradients", "activations"),
}


class _Operand(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None = None  # only for a low-bit kernel


class Products:
    """Multiplies by one weight, which is converted at most once per product however often it is used.

    Results come in fp32 or in the weight's dtype; the caller rounds them. `compiled` is for a caller
    outside any compiled region: it fuses the quantizing and scaling around a low-bit kernel.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        recipe: Recipe | None = None,
        probe: Probe | None = None,
        compiled: bool = False,
    ) -> None:
        self._weight, self._recipe, self._probe = weight, recipe, probe
        self._compiled = compiled and probe is None
        self._straight_through = recipe is not None and recipe.gradients is None
        self._plain: _Operand | None = None
        self._converted: dict[str, _Operand] = {}

    def round_straight_through(self, role: str, matrix: torch.Tensor) -> torch.Tensor:
        """For quantization-aware recipes: the rounded values, which all three products then use."""
        quantizer = getattr(self._recipe, role) if self._straight_through else None
        if quantizer is None:
            return matrix
        return self._quantize(role, quantizer, matrix).dequantize().to(matrix.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(self._operand("forward", 0, x), self._weight_operand("forward"))

    def grad_input(self, grad: torch.Tensor) -> torch.Tensor:
        return self._multiply(self._operand("grad_input", 0, grad), self._weight_operand("grad_input"))

    def grad_weight(
        self, grad: torch.Tensor, x: torch.Tensor, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        left, right = self._operand("grad_weight", 0, grad.T), self._operand("grad_weight", 1, x.T)
        if add_to is None:
            return self._multiply(left, right)
        if left.values.dtype == add_to.dtype:
            return add_to.addmm_(left.values, right.values.T)
        return add_to.add_(self._multiply(left, right))

    def _quantizers(self, product: str) -> tuple[Quantizer | None, Quantizer | None]:
        if self._recipe is None or self._straight_through:
            return None, None
        return self._recipe.operands(product)

    def _weight_operand(self, product: str) -> _Operand:
        if self._quantizers(product) == (None, None):
            if self._plain is None:
                self._plain = _Operand(computable(self.round_straight_through("weights", self._weight)))
            return self._plain if product == "forward" else _Operand(self._plain.values.T)
        if product not in self._converted:
            weight = self._weight if product == "forward" else self._weight.T
            self._converted[product] = self._operand(product, 1, weight)
        return self._converted[product]

    def _operand(self, product: str, side: int, matrix: torch.Tensor) -> _Operand:
        quantizers = self._quantizers(product)
        quantizer = quantizers[side]
        if quantizer is None:
            return _Operand(computable(matrix) if quantizers[1 - side] is None else matrix.float())
        role = _ROLES[product][side]
        if not has_kernel(quantizers[0], quantizers[1], matrix.device.type):
            return _Operand(self._quantize(role, quantizer, matrix).dequantize())
        is_transposed = product == "grad_weight" or (product, side) == ("grad_input", 1)
        if self._compiled:
            return fused(_quantize_for_kernel)(quantizer, matrix.detach(), is_transposed)
        return _for_kernel(quantizer, self._quantize(role, quantizer, matrix), is_transposed)

    def _quantize(self, role: str, quantizer: Quantizer, matrix: torch.Tensor) -> Quantized:
        quantized = quantizer.quantize(matrix)
        if self._probe is not None:
            self._probe(role, quantizer, matrix, quantized)
        return quantized

    def _multiply(self, left: _Operand, right: _Operand) -> torch.Tensor:
        if left.scales is None or right.scales is None:
            return left.values @ right.values.T
        operands = (left.values, left.scales, right.values, right.scales)
        if left.values.dtype != torch.int8:
            return fp8_matmul(*operands, self._weight.dtype)
        if self._compiled:
            return fused(_rounded_int8_matmul)(self._weight.dtype, *operands)
        return int8_matmul(*operands)


def _for_kernel(quantizer: Quantizer, quantized: Quantized, is_transposed: bool) -> _Operand:
    codes, dtype = quantized.codes[:, 0], quantizer.format.dtype
    if codes.device.type == "cuda":  # whose kernels take rows only, so a weight is turned once for all chunks
        return _Operand(codes.to(dtype).contiguous(), quantized.scales[:, 0])
    # Told so, a compiled kernel leaves a transposed operand as it lies, which is twice as fast.
    return _Operand(codes.T.to(dtype).T if is_transposed else codes.to(dtype), quantized.scales[:, 0])


def _quantize_for_kernel(quantizer: Quantizer, matrix: torch.Tensor, is_transposed: bool) -> _Operand:
    return _for_kernel(quantizer, quantizer.quantize(matrix), is_transposed)


def _rounded_int8_matmul(dtype: torch.dtype, *operands: torch.Tensor) -> torch.Tensor:
    return int8_matmul(*operands).to(dtype)
