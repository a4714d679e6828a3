"""Layers that compute in the dtype of their weights, natively or emulated, and take a recipe."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.precision.activations.mode import is_packing, wgrad_operand
from llm_quant.precision.formats.dtypes import is_native
from llm_quant.precision.formats.tensor import QuantizedTensor
from llm_quant.precision.fusion import seen_as_differentiable
from llm_quant.precision.linear.fused import FusedLinear, is_fused
from llm_quant.precision.linear.history import AmaxHistory
from llm_quant.precision.linear.matmuls import LayerState, LinearMatmuls
from llm_quant.precision.recipes.recipe import Recipe


class _Linear(torch.autograd.Function):
    """Keeps only the input and the weight for the backward pass, not their converted copies as well.

    If it `packs`, it keeps the input as wgrad multiplies it, and its amax if a history wants that.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        recipe: Recipe | None,
        state: LayerState | None,
        inlet: torch.Tensor | None,
        packs: bool,
    ) -> torch.Tensor:
        matmuls = LinearMatmuls(weight, recipe, state)
        rows = matmuls.round_straight_through(x)
        if recipe and recipe.straight_through and recipe.weights and recipe.weights.rounding == "stochastic":
            # Rounding again in the backward pass would draw other values, so these are kept.
            weight, recipe = matmuls.rounded_weight(), None
            matmuls = LinearMatmuls(weight)
        if packs:
            packed = matmuls.pack_input(rows)
            amax = None if state is None or state.history is None else rows.abs().amax()
            # In an empty tensor, since torch 2.5 cannot hand sizes that vary to a compiled backward pass.
            sizes = rows.new_empty(*packed.blocks_shape, packed.columns, 0)
            ctx.save_for_backward(amax, weight, packed.codes, packed.scales, packed.tensor_scale, sizes)
            ctx.format = packed.format
        else:
            ctx.save_for_backward(rows, weight)
        ctx.recipe, ctx.state, ctx.has_inlet = recipe, state, inlet is not None
        y = matmuls.fprop(rows)
        # Cast, or Inductor fuses a 16-bit bias into an fp32 matmul, which cannot take it.
        y = y if bias is None else y.add_(bias.to(y.dtype))
        return seen_as_differentiable(y.to(x.dtype), x, weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, *parts = ctx.saved_tensors
        x = wgrad_operand(x, grad)
        kept: Any = x
        if parts:
            codes, scales, tensor_scale, sizes = parts
            kept = QuantizedTensor(codes, scales, ctx.format, sizes.shape[:3], sizes.shape[3], tensor_scale)
        matmuls = LinearMatmuls(weight, ctx.recipe, ctx.state)
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_x, grad_weight = matmuls.backward(grad, kept, wants_x, wants_weight)
        history = None if ctx.state is None else ctx.state.history
        amaxes = None if history is None else history.measure(weight, x, grad)
        if history is not None and not ctx.has_inlet:
            history.record(amaxes)
            history.end_backward()
        return (
            grad_x.to(weight.dtype) if wants_x else None,
            grad_weight.to(weight.dtype) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
            None,
            None,
            amaxes if ctx.has_inlet else None,
            None,
        )


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    recipe: Recipe | None = None,
    state: LayerState | None = None,
) -> torch.Tensor:
    x = x.to(weight.dtype)
    if x.numel() == 0 or (recipe is None and is_native(weight.dtype, x.device.type)):
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    if is_fused(rows, weight, recipe, state):
        rows = FusedLinear.apply(rows, weight, bias, recipe, state)
    else:
        history = None if state is None else state.history
        inlet = history.inlet if history is not None and torch.compiler.is_compiling() else None
        needs_input = weight.requires_grad and torch.is_grad_enabled()
        packs = needs_input and recipe is not None and recipe.keeps_packed_input and not is_packing()
        rows = _Linear.apply(rows, weight, bias, recipe, state, inlet, packs)
    return rows.unflatten(0, x.shape[:-1]) if x.dim() > 1 else rows[0]


def embedding(
    ids: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    recipe: Recipe | None = None,
    state: LayerState | None = None,
) -> torch.Tensor:
    """A look-up has no matmul, so a recipe rounds the table, and the gradient goes straight through."""
    if recipe is not None and recipe.weights is not None and recipe.forward:
        matmuls, exact = LinearMatmuls(weight.detach(), recipe, state), embedding(ids, weight, padding_idx)
        rounded = F.embedding(ids, matmuls.rounded_weight())
        if exact.requires_grad and state is not None and state.history is not None:
            exact.register_hook(functools.partial(_record_table, state.history, weight))
        return rounded + (exact - exact.detach())
    if weight.dtype == torch.float32 or weight.is_cuda:
        return F.embedding(ids, weight, padding_idx)
    # The CPU kernel sums a repeated token's gradients in 16 bits, which loses most of a frequent token's.
    distinct, places = ids.unique(return_inverse=True)
    return F.embedding(places, F.embedding(distinct, weight, padding_idx).float()).to(weight.dtype)


def _record_table(history: AmaxHistory, weight: torch.Tensor, grad: torch.Tensor) -> None:
    none = weight.new_zeros(1)
    history.record(history.measure(weight, none, none))
    history.end_backward()


class Linear(nn.Linear):
    recipe: Recipe | None = None
    quant_state: LayerState | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias, self.recipe, self.quant_state)


class Embedding(nn.Embedding):
    recipe: Recipe | None = None
    quant_state: LayerState | None = None

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return embedding(ids, self.weight, self.padding_idx, self.recipe, self.quant_state)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.to(self.weight.dtype)
        if x.dtype == torch.float32 or x.is_cuda:
            return super().forward(x)
        # The CPU kernel sums the gains' gradients in 16 bits, which leaves them 10% off over 4096 tokens.
        weight, bias = self.weight.float(), self.bias.float()
        return F.layer_norm(x.float(), self.normalized_shape, weight, bias, self.eps).to(x.dtype)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, self.weight, self.eps)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: Any) -> torch.Tensor:
    """In fp32, and rounded once. torch 2.5's own would square in 16 bits."""
    exact = x.to(weight.dtype).float()
    return (exact * (exact.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()).to(weight.dtype)
