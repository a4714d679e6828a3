"""What layers and models do differently while their saved activations are packed."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from llm_quant.precision.formats.quantizer import Quantizer

_Function = TypeVar("_Function", bound=Callable)

# All threads share it, since a GPU's backward pass has its own. Compiled code guards an instance's attribute,
# and would miss a change to a class's.
running_pass = SimpleNamespace(quantizer=None)


class PackingMode:
    """The context in which a pass packs its saved activations with `quantizer`. It may be entered again."""

    def __init__(self, quantizer: Quantizer | None) -> None:
        self._quantizer = quantizer

    def __enter__(self) -> None:
        self._outer, running_pass.quantizer = running_pass.quantizer, self._quantizer

    def __exit__(self, *_: Any) -> None:
        running_pass.quantizer = self._outer


def is_packing() -> bool:
    """Whether this pass packs what is saved. A layer then saves its input as it got it, and not quantized."""
    return running_pass.quantizer is not None


def bears_rounding(*positions: int) -> Callable[[_Function], _Function]:
    """Mark a function that is checkpointed: its inputs at these positions may be packed, and no others."""

    def mark(function: _Function) -> _Function:
        vars(function)["rounded_inputs"] = positions
        return function

    return mark


def recomputed(function: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
    """Call `function`. While activations are packed, keep only its inputs, and go backward from those."""
    if not is_packing():
        return function(*inputs)
    if torch.compiler.is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False)
    contexts = (contextlib.nullcontext(), PackingMode(running_pass.quantizer))  # both runs must save alike
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=lambda: contexts)


def as_weight_gradient(gradient: torch.Tensor) -> torch.Tensor:
    """Mark a weight's gradient that a forward pass computes and saves, so that it counts as no activation."""
    vars(gradient)["is_weight_gradient"] = True
    return gradient


def wgrad_operand(x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """Tell compiled packing that a backward pass only multiplies `x` by `grad`, however it quantizes it."""
    return torch.ops.llm_quant.wgrad_operand(x, grad) if is_packing() and torch.compiler.is_compiling() else x


@torch.library.custom_op("llm_quant::wgrad_operand", mutates_args=())
def _marked(x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    return x.clone()  # the partitioner takes it out of the graph


_marked.register_fake(lambda x, grad: torch.empty_like(x))
