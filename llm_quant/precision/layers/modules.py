"""Layers that compute in the dtype of their weights, natively or emulated, and take a recipe."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.precision.layers.adapters import adapted_linear, has_adapter
from llm_quant.precision.layers.learnt_scales import learns_scales, served_rows, served_weight
from llm_quant.precision.linear.function import linear
from llm_quant.precision.linear.history import AmaxHistory
from llm_quant.precision.linear.matmuls import LayerState, LinearMatmuls, is_rounded, rounds_rows_alone
from llm_quant.precision.recipes.recipe import Recipe


def embedding(
    ids: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    recipe: Recipe | None = None,
    state: LayerState | None = None,
) -> torch.Tensor:
    """Look up `ids`. There is no matmul, so a recipe rounds the table, and gradients go straight through."""
    if (
        recipe is not None
        and recipe.weights is not None
        and recipe.forward
        and not is_rounded(weight, recipe)
    ):
        exact, is_probed = embedding(ids, weight, padding_idx), state is not None and state.probe is not None
        if rounds_rows_alone(recipe) and 0 < ids.numel() < len(weight) and not is_probed:
            rows = exact.detach().reshape(-1, weight.shape[1])
            rounded = LinearMatmuls(rows, recipe).rounded_weight().reshape(exact.shape)
        else:
            rounded = F.embedding(ids, LinearMatmuls(weight.detach(), recipe, state).rounded_weight())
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


class Linear(nn.Linear):
    recipe: Recipe | None = None
    quant_state: LayerState | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if has_adapter(self):
            return adapted_linear(self, x, self.weight, self.bias)
        return linear(x, served_weight(self), self.bias, self.recipe, self.quant_state)


class Embedding(nn.Embedding):
    recipe: Recipe | None = None
    quant_state: LayerState | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if learns_scales(self):
            return served_rows(self, input, embedding(input, self.weight, self.padding_idx))
        return embedding(input, self.weight, self.padding_idx, self.recipe, self.quant_state)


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
    """Compute RMSNorm in fp32, and round it once. torch 2.5's own would square in 16 bits."""
    exact = x.to(weight.dtype).float()
    return (exact * (exact.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()).to(weight.dtype)
