"""The operators by which layers read a stored weight. `StoredWeight` answers them, also while it is traced.

`after` is a tensor that the result must wait for. Given a gradient, it keeps the compiler from sharing the
forward pass's result with the backward pass, which would hold every layer's decoded weight at once.
"""

from typing import Any

import torch


@torch.library.custom_op("llm_quant::decode", mutates_args=())
def decode(weight: torch.Tensor, after: torch.Tensor | None) -> torch.Tensor:
    """Return the values in the weight's dtype, with each stored row contiguous."""
    raise NotImplementedError


@torch.library.custom_op("llm_quant::stored_parts", mutates_args=())
def stored_parts(weight: torch.Tensor, after: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the codes and the scales."""
    raise NotImplementedError


@torch.library.custom_op("llm_quant::decoding_to", mutates_args=())
def decoding_to(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a weight that shares these codes, and decodes them to another dtype."""
    raise NotImplementedError


def _pass_gradient(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
    return grad, None  # autograd casts it to the weight's dtype


decode.register_autograd(_pass_gradient)
decoding_to.register_autograd(_pass_gradient)


def as_bytes(part: torch.Tensor) -> torch.Tensor:
    """Return fp8 values as bytes, which more operators take, and any others as they are."""
    return part.view(torch.uint8) if part.is_floating_point() and part.element_size() == 1 else part


def waiting_for(after: torch.Tensor | None, part: torch.Tensor) -> torch.Tensor:
    """Return `part`. In a traced graph it depends on `after`, by a choice between equals."""
    if after is None or type(part) is torch.Tensor:
        return part
    bits = as_bytes(part)
    return torch.where(after[(0,) * after.dim()] > 0, bits, bits).view(part.dtype)
