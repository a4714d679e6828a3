"""Causal attention in the dtype of its inputs."""

import math
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention  # by name, so packing does not wrap it again

from llm_quant.precision.formats.dtypes import computable
from llm_quant.precision.layers.dropout import Mask

# Up to this length, a CPU's fused kernel is the slower one in 16 bits, and the weights take little memory.
_SHORT = 512


def causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float) -> torch.Tensor:
    dtype = q.dtype
    q, k, v = computable(q), computable(k), computable(v)
    if q.device.type == "cpu" and holds_weights(q.dtype, q.shape[-2], dropout):
        keys = Mask.draw(q[..., :1].expand(*q.shape[:-1], k.shape[-2])) if dropout else (None, None)
        return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), dropout, *keys).to(dtype)
    return scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True).to(dtype)


def holds_weights(dtype: torch.dtype, length: int, dropout: float) -> bool:
    """Whether a CPU holds each head's length × length weights. It has no fused kernel with dropout."""
    return dropout > 0 or (dtype == torch.bfloat16 and length <= _SHORT)


class _Attention(torch.autograd.Function):
    """Unfused attention in the inputs' dtype. PyTorch's fallback multiplies in fp32, and saves fp32."""

    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, rows: Any, columns: Any
    ) -> torch.Tensor:
        positions = torch.arange(q.shape[-2], device=q.device)
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
        weights = scores.masked_fill_(positions > positions[:, None], -math.inf).softmax(-1)
        mask = Mask(rows, columns) if dropout else None
        ctx.save_for_backward(q, k, v, weights, *(mask or ()))
        ctx.dropout = dropout
        return (weights if mask is None else mask.drop(weights, dropout)) @ v

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, weights, *keys = ctx.saved_tensors
        dropped = Mask(*keys).drop(weights, ctx.dropout) if keys else weights
        weighted = (grad @ v.transpose(-1, -2)).float() * dropped
        grad_scores = weighted - weights * weighted.sum(-1, keepdim=True)
        grad_scores = (grad_scores * q.shape[-1] ** -0.5).to(q.dtype)
        grad_k, grad_v = grad_scores.transpose(-1, -2) @ q, dropped.transpose(-1, -2) @ grad
        return grad_scores @ k, grad_k, grad_v, None, None, None
