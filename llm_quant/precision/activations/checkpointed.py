"""Which inputs of an uncompiled `checkpoint` may be rounded. No node of the graph shows what uses them.

A block bears a rounded hidden state, and our own functions say what they bear. Any other function may divide
by an input, or take its logarithm, so its inputs stay exact.
"""

import functools
import traceback
from collections.abc import Callable, Collection

import torch
from torch import nn

# Where FSDP, `checkpoint_wrapper` and `torch.compile` keep the module that they wrap.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_CALLS = ("__call__", "_wrapped_call_impl", "forward")


def blocks_of(model: nn.Module) -> set[nn.Module]:
    """Return the modules with weights that stand in a list of the model's."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    return {_unwrapped(member) for each in lists for member in each.children() if list(member.parameters())}


def checkpoint_may_round(tensor: torch.Tensor, blocks: Collection[nn.Module]) -> bool | None:
    """From a hook for saved tensors: return None, unless `checkpoint` is saving an input."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_checkpoint_without_reentrant_generator":
            function = frame.f_locals["fn"]
            positions = (
                (0,) if _module_called(function) in blocks else getattr(function, "rounded_inputs", ())
            )
            own = [index for index, each in enumerate(frame.f_locals["args"]) if each is tensor]
            return bool(own) and all(index in positions for index in own)
    return None


def _module_called(function: Callable) -> nn.Module | None:
    """transformers checkpoints a block's `__call__`, in a partial that holds its keywords."""
    while isinstance(function, functools.partial) and not function.args:
        function = function.func
    if getattr(function, "__name__", None) in _CALLS:
        function = getattr(function, "__self__", function)
    return _unwrapped(function) if isinstance(function, nn.Module) else None


def _unwrapped(module: nn.Module) -> nn.Module:
    return next((_unwrapped(child) for name, child in module.named_children() if name in _WRAPPED), module)
