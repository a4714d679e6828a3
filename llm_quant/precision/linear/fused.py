"""A linear layer in int8 or fp8 on a GPU, in few launches.

Each input is quantized for both of its products in one pass. So the backward pass keeps the activations'
8-bit codes, and not the activations. The result is that of `LinearMatmuls`, which serves every other case.
"""

from typing import Any, NamedTuple

import torch

from llm_quant.precision import triton
from llm_quant.precision.activations.mode import is_packing
from llm_quant.precision.formats.dtypes import constant_when_compiled
from llm_quant.precision.formats.format import E4M3, E5M2, INT8
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.fusion import seen_as_differentiable
from llm_quant.precision.linear.kernels import LONGEST_INT32_SUM, fp8_matmul, has_kernel, int8_matmul
from llm_quant.precision.linear.matmuls import LayerState
from llm_quant.precision.recipes.recipe import PRODUCTS, ROLES, Recipe
from llm_quant.precision.triton.operators import trial


class _Packed(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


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


def is_fused(x: torch.Tensor, weight: torch.Tensor, recipe: Any, state: LayerState | None) -> bool:
    if state is None or state.probe is not None or max(weight.shape[0], weight.shape[1]) > LONGEST_INT32_SUM:
        return False
    return can_use_kernels(recipe, state, x.device.type, weight.dtype)


def can_use_kernels(recipe: Any, state: LayerState, device_type: str, dtype: torch.dtype) -> bool:
    if device_type != triton.DEVICE_TYPE or not state.can_fuse:
        return False
    for product in PRODUCTS:
        left, right = recipe.operands(product)
        if not has_kernel(left, right, device_type, dtype):
            return False
    for each in (recipe.weights, recipe.activations, recipe.gradients):
        if not _passes_trial(device_type, dtype, each.format.name, each.block, each.scaling):
            return False
    return True


@constant_when_compiled
def _passes_trial(device_type: str, *arguments: Any) -> bool:
    return triton.is_usable("8-bit linear layers", trial, device_type, *arguments)


class FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, recipe: Any, state: LayerState
    ) -> torch.Tensor:
        rows, columns, _ = _quantize(recipe.activations, x, turned=weight.requires_grad and not is_packing())
        if (weights := _shared(state, weight, "forward")) is None:
            weights, _, amaxes = _quantize(recipe.weights, weight, turned=False)
        else:
            amaxes = None
        ctx.save_for_backward(*((x, None) if is_packing() else columns), weight, amaxes)
        ctx.recipe, ctx.state = recipe, state
        return seen_as_differentiable(
            _multiply(rows, weights, bias, weight.dtype, is_forward=True), x, weight
        )

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        codes, scales, weight, amaxes = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_x = grad_weight = None
        rows, columns, _ = _quantize(ctx.recipe.gradients, grad, plain=wants_x, turned=wants_weight)
        if wants_x:
            if (weights := _shared(ctx.state, weight, "grad_input")) is None:
                # Only now, or every layer's would be held at once.
                _, weights, _ = _quantize(ctx.recipe.weights, weight, False, amaxes=amaxes, after=grad)
            grad_x = _multiply(rows, weights, None, weight.dtype, is_forward=False)
        if wants_weight and scales is None:  # `codes` is the input itself
            _, (codes, scales), _ = _quantize(ctx.recipe.activations, codes, plain=False)
        if wants_weight and codes.dtype == torch.int8:
            # cuBLAS shares a long sum out over the GPU, and a result of a weight's size is soon written.
            grad_weight = int8_matmul(*columns, codes, scales).to(weight.dtype)
        elif wants_weight:
            grad_weight = _multiply(columns, _Packed(codes, scales), None, weight.dtype, is_forward=False)
        return grad_x, grad_weight, grad.sum(0) if wants_bias else None, None, None


def _quantize(
    quantizer: Quantizer,
    matrix: torch.Tensor,
    plain: bool = True,
    turned: bool = True,
    amaxes: torch.Tensor | None = None,
    after: torch.Tensor | None = None,
) -> tuple[_Packed, _Packed, torch.Tensor]:
    scheme = (quantizer.format.name, quantizer.block, quantizer.scaling)
    parts = torch.ops.llm_quant.quantize(matrix, amaxes, after, *scheme, plain, turned)
    return _Packed(parts[0], parts[1]), _Packed(parts[2], parts[3]), parts[4]


def _shared(state: LayerState, weight: torch.Tensor, product: str) -> _Packed | None:
    """The weight as a step's micro-batches share it, if they do."""
    if str(weight.dtype) not in state.step_weights:
        return None
    packed = state.step_weights[str(weight.dtype)][product]
    return _Packed(packed.codes, packed.scales[:, 0])


def _multiply(a: _Packed, b: _Packed, bias: Any, dtype: torch.dtype, is_forward: bool) -> torch.Tensor:
    if a.codes.dtype == torch.int8:
        return torch.ops.llm_quant.int8_linear(*a, *b, bias, dtype)
    product = fp8_matmul(*a, *b, dtype, is_forward)
    return (product if bias is None else product + bias).to(dtype)
