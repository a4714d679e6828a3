"""The three matmuls of a linear layer, in its dtype or under a recipe.

Each is computed as `left @ right.T`, so that both operands are rotated and quantized along their rows.
"""

from collections.abc import Callable
from typing import Any

import torch

from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.rotation import rotate, rotate_back
from llm_quant.precision.formats.tensor import QuantizedTensor, Rounded
from llm_quant.precision.fusion import fused
from llm_quant.precision.linear.history import AmaxHistory
from llm_quant.precision.linear.kernels import for_kernel, has_kernel, low_bit_matmul
from llm_quant.precision.linear.operands import (
    Emulated,
    Operand,
    emulated_matmul,
    emulation_dtype,
    for_emulation,
    is_exact_in_bf16,
)
from llm_quant.precision.recipes.recipe import PRODUCTS, Recipe

# Told of each quantization: the product, the role, the rule, and the operand before and after.
Probe = Callable[[str, str, Quantizer, torch.Tensor, Rounded], None]
_Retraced = tuple[torch.Tensor, torch.Tensor | None]  # an operand's values, and which of them were clipped


class LayerState:
    """What a layer with a recipe holds beside its parameters."""

    def __init__(self) -> None:
        self.probe: Probe | None = None
        self.can_fuse = False  # whether its recipe suits `FusedLinear`
        self.history: AmaxHistory | None = None
        self.step_weights: dict[str, Any] = {}  # `reusable_weights`, by dtype, while a step shares them


class LinearMatmuls:
    """Multiplies by one weight, which is converted at most once per product however often it is used.

    Results come in fp32 or in the weight's dtype; the caller rounds them. `compiled` is for a caller
    outside any compiled region: it fuses the quantizing and scaling around a low-bit kernel.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        recipe: Recipe | None = None,
        state: LayerState | None = None,
        compiled: bool = False,
    ) -> None:
        self._weight, self._recipe, self._state = weight, recipe, state
        self._probe = None if state is None else state.probe
        self._history = None if state is None else state.history
        self._compiled = compiled and self._probe is None
        self._straight_through = recipe is not None and recipe.straight_through
        self._rotations: dict[str, torch.Tensor] = {}
        self._known: dict[str, Any] = {}  # the weight, in each form that has been needed
        if state is not None and str(weight.dtype) in state.step_weights:
            self._known.update(state.step_weights[str(weight.dtype)])

    def fprop(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply("forward", self._operand("forward", 0, x), self._weight_operand("forward"))

    def backward(
        self,
        grad: torch.Tensor,
        x: Any,
        wants_x: bool = True,
        wants_weight: bool = True,
        add_to: torch.Tensor | None = None,
    ) -> tuple[Any, Any]:
        """The gradients of `x` and of the weight, or None. The second may be added to an earlier one."""
        if self._recipe is None or not self._recipe.retraces_forward:
            grad_x = self._dgrad(grad) if wants_x else None
            return grad_x, self._wgrad(grad, x, add_to) if wants_weight else None
        # Both products then work on the forward one's rotated operands, and their results are turned back.
        x, clipped = self._retrace(0, x)
        grad_x = self._untrace(self._dgrad(grad), clipped) if wants_x else None
        if not wants_weight:
            return grad_x, None
        grad_weight = self._untrace(self._wgrad(grad, x, None), self._retraced_weight()[1])
        return grad_x, grad_weight if add_to is None else add_to.add_(grad_weight)

    def pack_input(self, x: torch.Tensor) -> QuantizedTensor:
        """wgrad's operand, for a recipe that `keeps_packed_input`. `backward` takes it in place of `x`."""
        quantizers = self._quantizers("grad_weight")
        assert quantizers[1] is not None
        if has_kernel(*quantizers, x.device.type, self._weight.dtype):
            return self._operand("grad_weight", 1, x.T)  # type: ignore[return-value]
        rotation = self._rotation("grad_weight", x.T)
        matrix = x.T if rotation is None else rotate(x.T, rotation, True)
        return self._round("grad_weight", 1, quantizers[1], matrix).pack(quantizers[1].format)

    def round_straight_through(self, x: torch.Tensor) -> torch.Tensor:
        """For quantization-aware recipes: the rounded activations, which all three products then use."""
        return self._in_own_basis(0, x) if self._straight_through else x

    def rounded_weight(self) -> torch.Tensor:
        """For quantization-aware recipes and embeddings, in the weight's dtype."""
        if "rounded" not in self._known:
            self._known["rounded"] = self._in_own_basis(1, self._weight)
        return self._known["rounded"]

    def reusable_weights(self, is_embedding: bool) -> dict[str, Any]:
        """The weight's forms that every micro-batch of a step would compute alike, in few bytes."""
        recipe = self._recipe
        assert recipe is not None
        if is_embedding or self._straight_through:
            is_fixed = recipe.weights is not None and recipe.weights.rounding == "nearest"
            return (
                {"rounded": self.rounded_weight()}
                if is_fixed and recipe.is_deterministic("forward", 1)
                else {}
            )
        kept: dict[str, Any] = {"retraced": self._retraced_weight()} if recipe.retraces_forward else {}
        for product in ("forward", "grad_input"):
            quantizer = recipe.operands(product)[1]
            if quantizer is not None and recipe.is_deterministic(product, 1):
                operand = self._weight_operand(product)
                if isinstance(operand, Emulated) and is_exact_in_bf16(quantizer):
                    operand = Emulated(operand.matrix.bfloat16(), operand.scales)
                kept[product] = operand
        return kept

    def _dgrad(self, grad: torch.Tensor) -> torch.Tensor:
        left = self._operand("grad_input", 0, grad)
        return self._multiply("grad_input", left, self._weight_operand("grad_input"))

    def _wgrad(self, grad: torch.Tensor, x: Any, add_to: torch.Tensor | None) -> torch.Tensor:
        left, quantizer = self._operand("grad_weight", 0, grad.T), self._quantizers("grad_weight")[1]
        if not isinstance(x, QuantizedTensor) or quantizer is None:
            right = self._operand("grad_weight", 1, x.T)
        elif isinstance(left, Emulated):
            right = for_emulation(quantizer, x.unpack(), self._dtype("grad_weight"))
        else:
            right = x
        if add_to is None:
            return self._multiply("grad_weight", left, right)
        if self._is_plain("grad_weight") and left[0].dtype == add_to.dtype:
            return add_to.addmm_(left[0], right[0].T)
        return add_to.add_(self._multiply("grad_weight", left, right))

    def _quantizers(self, product: str) -> tuple[Quantizer | None, Quantizer | None]:
        if self._recipe is None or self._straight_through:
            return None, None
        return self._recipe.operands(product)

    def _is_plain(self, product: str) -> bool:
        left, right = self._quantizers(product)
        return left is None and right is None

    def _dtype(self, product: str) -> torch.dtype:
        return emulation_dtype(*self._quantizers(product), self._weight.dtype, self._weight.device.type)

    def _rotation(self, product: str, operand: torch.Tensor) -> torch.Tensor | None:
        """Drawn for the first operand that asks, which in a backward product is the gradient."""
        rotation = None if self._recipe is None else self._recipe.rotation(product)
        if rotation is not None and product not in self._rotations:
            self._rotations[product] = rotation.draw(operand)
        return self._rotations.get(product)

    def _amax(self, quantizer: Quantizer, role: str) -> torch.Tensor | None:
        if self._history is None or not quantizer.history:
            return None
        return self._history.amax(role, self._weight.device)

    def _round(self, product: str, side: int, quantizer: Quantizer, matrix: torch.Tensor) -> Rounded:
        role = PRODUCTS[product][side]
        rounded = quantizer.round(matrix, self._amax(quantizer, role))
        if self._probe is not None:
            self._probe(product, role, quantizer, matrix, rounded)
        return rounded

    def _weight_operand(self, product: str) -> Operand:
        is_retraced = product != "forward" and self._recipe is not None and self._recipe.retraces_forward
        if self._is_plain(product) and not is_retraced:
            if "plain" not in self._known:
                weight = self.rounded_weight() if self._straight_through else self._weight
                self._known["plain"] = weight.to(self._dtype(product))
            return Emulated(self._known["plain"] if product == "forward" else self._known["plain"].T, None)
        if product not in self._known:
            weight = self._retraced_weight()[0] if is_retraced else self._weight
            self._known[product] = self._operand(product, 1, weight if product == "forward" else weight.T)
        return self._known[product]

    def _operand(self, product: str, side: int, matrix: torch.Tensor) -> Operand:
        quantizers = self._quantizers(product)
        quantizer = quantizers[side]
        is_transposed = product == "grad_weight" or (product, side) == ("grad_input", 1)
        rotation = None if self._is_plain(product) else self._rotation(product, matrix)
        if rotation is not None:
            matrix = rotate(matrix, rotation, is_transposed)
        if quantizer is None:
            return Emulated(matrix.to(self._dtype(product)), None)
        if not has_kernel(quantizers[0], quantizers[1], matrix.device.type, self._weight.dtype):
            return for_emulation(
                quantizer, self._round(product, side, quantizer, matrix), self._dtype(product)
            )
        if self._compiled:
            amax = self._amax(quantizer, PRODUCTS[product][side])
            return fused(_quantize_for_kernel)(quantizer, matrix.detach(), amax, is_transposed)
        return for_kernel(quantizer, self._round(product, side, quantizer, matrix), is_transposed)

    def _multiply(self, product: str, left: Any, right: Any) -> torch.Tensor:
        if isinstance(left, Emulated):
            return emulated_matmul(left, right, self._dtype(product))
        quantizer = self._quantizers(product)[0]
        is_blocked = quantizer is not None and quantizer.block_size is not None
        if self._compiled and left.codes.dtype == torch.int8:
            return fused(_rounded_matmul)(left, right, self._weight.dtype)
        return low_bit_matmul(left, right, self._weight.dtype, is_blocked, product == "forward")

    def _in_own_basis(self, side: int, matrix: torch.Tensor) -> torch.Tensor:
        """An operand of the forward product: rotated, rounded, and rotated back."""
        quantizer, rotation = (
            getattr(self._recipe, PRODUCTS["forward"][side]),
            self._rotation("forward", matrix),
        )
        if quantizer is None:
            return matrix
        if rotation is None:
            return self._round("forward", side, quantizer, matrix).dequantize().to(matrix.dtype)
        rounded = self._round("forward", side, quantizer, rotate(matrix, rotation)).dequantize()
        return rotate_back(rounded, rotation, matrix.shape[1]).to(matrix.dtype)

    def _retrace(self, side: int, matrix: torch.Tensor) -> _Retraced:
        """Rounds an operand as the forward product did. Keeping it from then would cost memory."""
        recipe, rotation = self._recipe, self._rotation("forward", matrix)
        assert recipe is not None
        quantizer = recipe.operands("forward")[side]
        matrix = matrix if rotation is None else rotate(matrix, rotation)
        if quantizer is None:
            return matrix, None
        scaled = quantizer.scale(matrix, self._amax(quantizer, PRODUCTS["forward"][side]))
        columns, clipped = matrix.shape[1], None
        if recipe.mask_clipped:
            clipped = (scaled.values.abs() >= quantizer.format.largest).flatten(1)[:, :columns]
        if recipe.reuse_forward:
            matrix = quantizer.round_scaled(scaled, columns).dequantize().to(matrix.dtype)
        return matrix, clipped

    def _retraced_weight(self) -> _Retraced:
        if "retraced" not in self._known:
            self._known["retraced"] = self._retrace(1, self._weight)
        return self._known["retraced"]

    def _untrace(self, grad: torch.Tensor, clipped: torch.Tensor | None) -> torch.Tensor:
        rotation = self._rotation("forward", grad)
        grad = grad if clipped is None else grad * ~clipped  # a product, so that an overflow stays NaN
        return grad if rotation is None else rotate_back(grad, rotation, self._weight.shape[1])


def _quantize_for_kernel(
    quantizer: Quantizer, matrix: torch.Tensor, amax: torch.Tensor | None, is_transposed: bool
) -> QuantizedTensor:
    return for_kernel(quantizer, quantizer.round(matrix, amax), is_transposed)


def _rounded_matmul(left: QuantizedTensor, right: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    return low_bit_matmul(left, right, dtype).to(dtype)
