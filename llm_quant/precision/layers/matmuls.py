"""The three matmuls of a linear layer, in its dtype or under a recipe.

Each is computed as `left @ right.T`, so that both operands are quantized along their rows.
"""

from collections.abc import Callable

import torch

from llm_quant.precision.formats.dtypes import computable
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import QuantizedTensor, Rounded
from llm_quant.precision.fusion import fused
from llm_quant.precision.layers.kernels import has_kernel, low_bit_matmul
from llm_quant.precision.recipes.recipe import PRODUCTS, Recipe

# Told of each quantization: the role ("weights", "activations" or "gradients"), the rule, before, after.
Probe = Callable[[str, Quantizer, torch.Tensor, Rounded], None]
_Operand = torch.Tensor | QuantizedTensor


class LinearMatmuls:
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
        self._straight_through = recipe is not None and recipe.straight_through
        self._plain: torch.Tensor | None = None
        self._converted: dict[str, _Operand] = {}

    def round_straight_through(self, role: str, matrix: torch.Tensor) -> torch.Tensor:
        """For quantization-aware recipes: the rounded values, which all three products then use."""
        quantizer = getattr(self._recipe, role) if self._straight_through else None
        if quantizer is None:
            return matrix
        return round_operand(role, quantizer, matrix, self._probe).dequantize().to(matrix.dtype)

    def fprop(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(self._operand("forward", 0, x), self._weight_operand("forward"))

    def dgrad(self, grad: torch.Tensor) -> torch.Tensor:
        return self._multiply(self._operand("grad_input", 0, grad), self._weight_operand("grad_input"))

    def wgrad(self, grad: torch.Tensor, x: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
        left, right = self._operand("grad_weight", 0, grad.T), self._operand("grad_weight", 1, x.T)
        if add_to is None:
            return self._multiply(left, right)
        if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor) and left.dtype == add_to.dtype:
            return add_to.addmm_(left, right.T)
        return add_to.add_(self._multiply(left, right))

    def _quantizers(self, product: str) -> tuple[Quantizer | None, Quantizer | None]:
        if self._recipe is None or self._straight_through:
            return None, None
        return self._recipe.operands(product)

    def _weight_operand(self, product: str) -> _Operand:
        if self._quantizers(product) == (None, None):
            if self._plain is None:
                self._plain = computable(self.round_straight_through("weights", self._weight))
            return self._plain if product == "forward" else self._plain.T
        if product not in self._converted:
            weight = self._weight if product == "forward" else self._weight.T
            self._converted[product] = self._operand(product, 1, weight)
        return self._converted[product]

    def _operand(self, product: str, side: int, matrix: torch.Tensor) -> _Operand:
        quantizers, role = self._quantizers(product), PRODUCTS[product][side]
        quantizer = quantizers[side]
        if quantizer is None:
            return computable(matrix) if quantizers[1 - side] is None else matrix.float()
        if not has_kernel(quantizers[0], quantizers[1], matrix.device.type):
            return round_operand(role, quantizer, matrix, self._probe).dequantize()
        is_transposed = product == "grad_weight" or (product, side) == ("grad_input", 1)
        if self._compiled:
            return fused(_quantize_for_kernel)(quantizer, matrix.detach(), is_transposed)
        return _for_kernel(quantizer, round_operand(role, quantizer, matrix, self._probe), is_transposed)

    def _multiply(self, left: _Operand, right: _Operand) -> torch.Tensor:
        if not isinstance(left, QuantizedTensor) and not isinstance(right, QuantizedTensor):
            return left @ right.T
        assert isinstance(left, QuantizedTensor) and isinstance(right, QuantizedTensor)
        if self._compiled and left.codes.dtype == torch.int8:
            return fused(_rounded_matmul)(left, right, self._weight.dtype)
        return low_bit_matmul(left, right, self._weight.dtype)


def round_operand(role: str, quantizer: Quantizer, matrix: torch.Tensor, probe: Probe | None) -> Rounded:
    rounded = quantizer.round(matrix)
    if probe is not None:
        probe(role, quantizer, matrix, rounded)
    return rounded


def _for_kernel(quantizer: Quantizer, rounded: Rounded, is_transposed: bool) -> QuantizedTensor:
    if rounded.values.device.type != "cuda":
        return rounded.pack(quantizer.format, column_major=is_transposed)
    # A GPU's kernels take rows only, so a weight is turned here, once for all chunks.
    packed = rounded.pack(quantizer.format)
    return QuantizedTensor(packed.codes.contiguous(), *packed[1:])  # `_replace` does not compile


def _quantize_for_kernel(quantizer: Quantizer, matrix: torch.Tensor, is_transposed: bool) -> QuantizedTensor:
    return _for_kernel(quantizer, quantizer.round(matrix), is_transposed)


def _rounded_matmul(left: QuantizedTensor, right: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    return low_bit_matmul(left, right, dtype).to(dtype)
