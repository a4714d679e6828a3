"""Small functions that `torch.compile` turns into one pass over memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# Inductor would write a value that is used twice out to memory, in fp32.
_KEEP_IN_REGISTERS = dict.fromkeys(
    ("realize_reads_threshold", "realize_acc_reads_threshold", "realize_opcount_threshold"), 1000
)


@functools.cache
def fused(function: Callable[..., Any], is_cheap: bool = True) -> Callable[..., Any]:
    """Compiled once for all sizes. Pass numbers that change in a tensor, or each value compiles it again.

    If it `is_cheap`, a value that several loops need is computed in each.
    """
    # Otherwise the first call's size and threads decide how many every later one uses, in later runs too.
    options: Any = {"cpp.dynamic_threads": True, **(_KEEP_IN_REGISTERS if is_cheap else {})}
    return torch.compile(function, dynamic=True, options=options)


@functools.cache
def fused_for_format(function: Callable[..., Any], is_cheap: bool = True) -> Callable[..., Any]:
    """As `fused`, but compiled anew for each number that it is given, as shifts by a format's bits need."""
    import torch._dynamo

    dynamo: Any = torch._dynamo.config
    return dynamo.patch(specialize_int=True, specialize_float=True)(fused(function, is_cheap))


def seen_as_differentiable(y: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """For the result of an autograd function's `forward`, which may have come through integers alone.

    torch 2.5's compiler then takes it to need no gradient, and silently leaves out the next function's
    backward pass. The copy ties it to the inputs, and is optimized away.
    """
    if not torch.compiler.is_compiling() or y.requires_grad:
        return y
    return (x[:1, :1] * weight[:1, :1]).expand(y.shape).contiguous().copy_(y)
