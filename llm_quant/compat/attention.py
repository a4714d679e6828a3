"""Attention that keeps only its operands for the backward pass, in any model.

A fused kernel also keeps each row's normalizer. Beside rounded operands that would no longer make the row
sum to 1, and the error would be exponential. So the backward pass runs the kernel again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from llm_quant.precision.layers import saved

_FUSED = F.scaled_dot_product_attention
_MARK = "llm_quant.recomputed"


def _recomputed(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any
) -> Any:
    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return _FUSED(query, key, value, *rest, **options)

    output = checkpoint(attend, query, key, value, use_reentrant=False)
    if not torch.compiler.is_compiling() and output.grad_fn is not None:
        output.grad_fn.metadata[_MARK] = True
    return output


def is_from_unseen_attention(tensor: torch.Tensor) -> bool:
    """A model may have taken the function under a name of its own, before we replaced it."""
    node: Any = tensor.grad_fn
    return node is not None and node.name().startswith("ScaledDotProduct") and _MARK not in node.metadata


@contextlib.contextmanager
def recomputing_attention() -> Iterator[None]:
    with (
        mock.patch.object(F, "scaled_dot_product_attention", _recomputed),
        mock.patch.object(saved, "IS_PACKING", True),
    ):
        yield
