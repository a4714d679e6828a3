"""Functions of PyTorch and transformers that the backward pass runs again while activations are packed.

A fused attention kernel keeps each row's normalizer and its output, which a rounded V would no longer match.
A GELU that is written out keeps four tensors, one of them a tanh whose derivative does not survive rounding.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import activations

from llm_quant.precision.activations.mode import bears_rounding

_FUSED = F.scaled_dot_product_attention
_WRITTEN_OUT = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "QuickGELUActivation")


@bears_rounding(2)
def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any) -> Any:
    return _FUSED(query, key, value, *rest, **options)


def _recomputed_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any
) -> Any:
    return checkpoint(_attend, query, key, value, *rest, use_reentrant=False, **options)


@functools.cache  # compiled code would take a new function for a change
def _recomputed_gelu(forward: Callable) -> Callable:
    marked = bears_rounding(1)(functools.partial(forward))

    def recomputed(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():  # the compiler does so by itself
            return forward(module, x)
        return checkpoint(marked, module, x, use_reentrant=False, preserve_rng_state=False)

    return recomputed


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", _recomputed_attention))
        for kind in (getattr(activations, name) for name in _WRITTEN_OUT):
            stack.enter_context(mock.patch.object(kind, "forward", _recomputed_gelu(kind.forward)))
        yield
