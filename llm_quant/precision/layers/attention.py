"""Causal attention in the dtype of its inputs."""

import math
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention  # by name, so packing does not wrap it again

from llm_quant.precision.formats.dtypes import computable
from llm_quant.precision.layers.dropout import Mask

# Up to this length, a CPU's fused kernel is the slower one in 16 bits, and the weights take little memory.
_SHORT = 512


def packed_mask(position_ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return what to add to the scores, so that no token attends back beyond the last position 0.

    Its shape is (batch, 1, queries, keys). All layers share it: each would keep a copy of a boolean one.
    """
    index = torch.arange(position_ids.shape[1], device=position_ids.device)
    texts = (position_ids == 0).cumsum(1)[:, None]
    hidden = (index > index[:, None]) | (texts[..., None] != texts[..., None, :])
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def causal_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """Attend to all earlier tokens, or to those that a `packed_mask` leaves."""
    dtype = q.dtype
    q, k, v = computable(q), computable(k), computable(v)
    if q.device.type == "cpu" and holds_weights(q.dtype, q.shape[-2], dropout):
        keys = Mask.draw(q[..., :1].expand(*q.shape[:-1], k.shape[-2])) if dropout else (None, None)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return _Attention.apply(q, k, v, dropout, mask, *keys).to(dtype)
    if mask is not None:
        return scaled_dot_product_attention(q, k, v, mask.to(q.dtype), dropout_p=dropout).to(dtype)
    return scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True).to(dtype)


class KeyValues:
    """One layer's keys and values of the tokens so far, with room for `capacity` tokens."""

    def __init__(self, capacity: int) -> None:
        self.length, self._capacity = 0, capacity
        self._kept: list[torch.Tensor] = []

    def extend(self, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        """Add the keys and values of new tokens, and return those of all."""
        self._kept = self._kept or [x.new_empty(*x.shape[:2], self._capacity, x.shape[3]) for x in (k, v)]
        start, self.length = self.length, self.length + k.shape[2]
        for kept, new in zip(self._kept, (k, v), strict=True):
            kept[:, :, start : self.length] = new
        return [kept[:, :, : self.length] for kept in self._kept]


def attend_from_last(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Attend from one token to all. Heads that share keys count as queries of one head, so none is copied."""
    grouped = computable(q).reshape(*k.shape[:2], -1, q.shape[-1])
    return scaled_dot_product_attention(grouped, computable(k), computable(v)).reshape(q.shape).to(q.dtype)


def holds_weights(dtype: torch.dtype, length: int, dropout: float) -> bool:
    """Whether a CPU holds each head's length × length weights. It has no fused kernel with dropout."""
    return dropout > 0 or (dtype == torch.bfloat16 and length <= _SHORT)


class _Attention(torch.autograd.Function):
    """Unfused attention in the inputs' dtype. PyTorch's fallback multiplies in fp32, and saves fp32."""

    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *options: Any) -> torch.Tensor:
        dropout, packed, rows, columns = options
        positions = torch.arange(q.shape[-2], device=q.device)
        hidden = positions > positions[:, None] if packed is None else packed < 0
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
        weights = scores.masked_fill_(hidden, -math.inf).softmax(-1)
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
        return grad_scores @ k, grad_k, grad_v, None, None, None, None
