"""Find where a forward or backward pass first stops being finite."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from llm_quant.compat.compiler import uncompiled
from llm_quant.precision.layers.apply import layer_names


class Finding(NamedTuple):
    in_backward: bool
    what: str


@contextlib.contextmanager
def first_non_finite(model: nn.Module) -> Iterator[list[Finding]]:
    """Watch every module. The yielded list gets the first output or gradient that is not finite, if any."""
    found: list[Finding] = []
    names = layer_names(model)

    def check(in_backward: bool, what: str, tensor: torch.Tensor) -> None:
        # Detached, or the check would save tensors, which a checkpointed block's second run does not match.
        if not found and not tensor.detach().isfinite().all():
            found.append(Finding(in_backward, what))

    def after_forward(name: str, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in output if isinstance(output, tuple) else (output,):
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                check(False, f"the output of {name}", tensor)
                if tensor.requires_grad:
                    tensor.register_hook(functools.partial(check, True, f"the gradient of {name}'s output"))

    with contextlib.ExitStack() as stack:
        stack.enter_context(uncompiled(model))
        for path, module in model.named_modules():
            hook = functools.partial(after_forward, names[path] or "the model")
            stack.enter_context(module.register_forward_hook(hook))
        for key, param in model.named_parameters():
            if param.requires_grad:
                path, _, own = key.rpartition(".")
                what = f"the gradient of {names[path]}.{own}" if names[path] else f"the gradient of {own}"
                stack.enter_context(param.register_hook(functools.partial(check, True, what)))
        yield found
