"""`pack_activations`: `SAVED_ACTIVATIONS` for a loop that calls `backward` itself."""

import contextlib
import weakref
from typing import Any

import torch
from torch import nn

from llm_quant.compat import autograd
from llm_quant.errors import InputError
from llm_quant.precision.activations.packing import parse_saved_activations
from llm_quant.precision.activations.saved_activations import SavedActivations

_packing: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def pack_activations(model: nn.Module, saved_activations: Any) -> None:
    """Make a model keep its activations for the backward pass in few bits. Pass the module that you call."""
    quantizer = parse_saved_activations("saved_activations", saved_activations)
    if model in _packing:
        raise InputError("This model's activations are packed already. Call pack_activations once.")
    if quantizer is None:
        return
    _packing.add(model)
    activations, backward_pass = SavedActivations(model, quantizer), contextlib.ExitStack()

    def begin_backward(_: Any) -> None:
        backward_pass.close()
        backward_pass.enter_context(activations.running())
        autograd.after_backward(backward_pass.close)

    @torch.compiler.disable
    def follow_backward(module: nn.Module, inputs: Any, outputs: Any) -> None:
        backward_pass.close()  # after a backward pass that raised
        for tensor in autograd.differentiable_in(outputs):
            tensor.register_hook(begin_backward)

    activations.watch(model)
    model.register_forward_hook(follow_backward)
