"""Rotary position embeddings on the first part of each head, paired as GPT-NeoX pairs them."""

import torch

from llm_quant.models.gpt.spec import GPTSpec


def rotation_table(spec: GPTSpec, length: int, device: torch.device) -> torch.Tensor:
    """Cosines and sines by position and pair. In fp32: bf16 cannot tell position 257 from 256."""
    exponents = torch.arange(0, spec.rotary_size, 2, dtype=torch.float32, device=device) / spec.rotary_size
    positions = torch.arange(length, dtype=torch.float32, device=device)
    angles = positions[:, None] * (1 / spec.rotary_base**exponents)
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """`x` is (batch, heads, positions, head size). The first `pairs` dimensions pair with the next."""
    cos, sin, pairs = table[0], table[1], table.shape[-1]
    first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    first, second = first.float(), second.float()
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([*(half.to(x.dtype) for half in turned), rest], -1)
