"""The back end of our Triton kernels: a whole int8 or fp8 layer on a GPU, in few launches.

Each input is quantized for both of its matmuls in one pass, and int8's scales and bias are applied inside
the matmul. The results are those of `Torch8Bit`.
"""

from typing import Any

import torch

from llm_quant.precision import triton
from llm_quant.precision.formats.dtypes import constant_when_compiled
from llm_quant.precision.formats.format import E4M3, E5M2, INT8
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.linear.backends.backend import Backend, Operand
from llm_quant.precision.linear.backends.torch_8bit import LONGEST_INT32_SUM, Torch8Bit
from llm_quant.precision.recipes.recipe import PRODUCTS, ROLES, Recipe
from llm_quant.precision.triton.operators import trial


class Triton8Bit(Torch8Bit):
    fuses_quantizing = True

    def multiply_add(self, left: Operand, right: Operand, bias: torch.Tensor | None) -> torch.Tensor:
        # For wgrad, cuBLAS shares the long sum out over the GPU, and the result is small to scale.
        if left.values.dtype != torch.int8 or self.product == "grad_weight":
            return super().multiply_add(left, right, bias).to(self.dtype)
        operands = (left.values, left.scales, right.values, right.scales)
        return torch.ops.llm_quant.int8_linear(*operands, bias, self.dtype)

    def quantize_forward(self, recipe: Recipe, known: dict, x: Any, weight: Any, packs: bool) -> tuple:
        """Add the forward matmul's operands to `known`. If it `packs`, return wgrad's activations."""
        known["activations_for_forward"], transposed, _ = _quantize(recipe.activations, x, True, packs)
        if "weights_for_forward" not in known:
            known["weights_for_forward"], _, known["amaxes"] = _quantize(recipe.weights, weight, True, False)
        return tuple(transposed) if packs else ()

    def quantize_backward(
        self, recipe: Recipe, known: dict, grad: Any, x: Any, weight: Any, amaxes: Any, wants: tuple
    ) -> None:
        """Add the operands of dgrad and wgrad to `known`, as far as the pass `wants` those and lacks them."""
        both = _quantize(recipe.gradients, grad, *wants)
        known["gradients_for_grad_input"], known["gradients_for_grad_weight"], _ = both
        if wants[0] and "weights_for_grad_input" not in known:
            # Only once `grad` exists, or every layer's transposed weight would be held at once.
            known["weights_for_grad_input"] = _quantize(recipe.weights, weight, False, True, amaxes, grad)[1]
        if wants[1] and x is not None:
            known["activations_for_grad_weight"] = _quantize(recipe.activations, x, False, True)[1]


def _quantize(
    quantizer: Any, matrix: Any, plain: bool, transposed: bool, amaxes: Any = None, after: Any = None
) -> tuple[Operand, Operand, torch.Tensor]:
    scheme = (quantizer.format.name, quantizer.block, quantizer.scaling)
    parts = torch.ops.llm_quant.quantize(matrix, amaxes, after, *scheme, plain, transposed)
    return Operand(parts[0], parts[1]), Operand(parts[2], parts[3]), parts[4]


def can_fuse(recipe: Recipe) -> bool:
    """Whether each role has one quantizer, which scales by the amax of a row or the tensor and no more."""
    roles = {role: getattr(recipe, role) for role in ROLES}
    return (
        not recipe.retraces_forward
        and all(each is not None and _is_simple(each) for each in roles.values())
        and all(recipe.operands(product) == (roles[a], roles[b]) for product, (a, b) in PRODUCTS.items())
        and not any(map(recipe.rotation, PRODUCTS))
    )


def _is_simple(quantizer: Quantizer) -> bool:
    is_bare = quantizer == Quantizer(quantizer.format, quantizer.block, quantizer.scaling)
    has_amax = quantizer.block_size is None and quantizer.scaling in ("absmax", "pow2")
    return quantizer.format in (INT8, E4M3, E5M2) and is_bare and has_amax


def take_over(chosen: dict[str, Backend], width: int) -> dict[str, Backend]:
    """Replace the back ends of a layer that `can_fuse`, if all are `Torch8Bit` and the trials pass."""
    forward = chosen["forward"]
    dtype, device_type = forward.dtype, forward.device_type
    if device_type != triton.DEVICE_TYPE or width > LONGEST_INT32_SUM:
        return chosen
    if not all(isinstance(each, Torch8Bit) for each in chosen.values()):
        return chosen
    for each in (forward.right, forward.left, chosen["grad_input"].left):
        if not _passes_trial(device_type, dtype, each.format.name, each.block, each.scaling):
            return chosen
    return {key: Triton8Bit(key, each.left, each.right, dtype, device_type) for key, each in chosen.items()}


@constant_when_compiled
def _passes_trial(device_type: str, *arguments: Any) -> bool:
    return triton.is_usable("8-bit linear layers", trial, device_type, *arguments)
