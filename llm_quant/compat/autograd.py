"""Autograd's private names: what a node is and has saved, and who is saving a tensor."""

import functools
import re
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils._pytree import tree_leaves

from llm_quant.compat.patching import still_has

# Where FSDP, `checkpoint_wrapper` and `torch.compile` keep the module that they wrap.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_CHECKPOINTING = "_checkpoint_without_reentrant_generator"  # in torch 2.14, its frame ends in `_impl`


def operator_of(node: Any) -> str:
    """Name a node's operator: "to_copy" for `ToCopyBackward0`, and "module.Class" for a custom function."""
    if (function := getattr(node, "_forward_cls", None)) is not None:
        return f"{function.__module__}.{function.__name__}"
    return _snake_case(node.name().rpartition("Backward")[0])


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"\B(?=[A-Z])", "_", name).lower()


def saved_by(node: Any, name: str, *default: Any) -> Any:
    """Return what a node has saved under this name. Without a `default`, the name must exist."""
    return getattr(node, f"_saved_{name}", *default)


def sequence_number(node: Any = None) -> int:
    """Return a node's place in the order in which nodes were made. By default it is the newest node's."""
    return torch._C._autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def differentiable_in(outputs: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(outputs) if torch.is_tensor(each) and each.requires_grad]


def after_backward(callback: Callable[[], Any]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def checkpoint_call() -> tuple[Callable, tuple] | None:
    """From a hook for saved tensors, return the function and the arguments that `checkpoint` is saving."""
    if not still_has(torch.utils.checkpoint, _CHECKPOINTING, "any input of a checkpoint may get packed"):
        return None
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name.startswith(_CHECKPOINTING):
            return frame.f_locals["fn"], frame.f_locals["args"]
    return None


def module_called(function: Callable) -> nn.Module | None:
    """Return the unwrapped module that `function` calls. transformers puts a `__call__` in a partial."""
    while isinstance(function, functools.partial) and not function.args:
        function = function.func
    if getattr(function, "__name__", None) in ("__call__", "_wrapped_call_impl", "forward"):
        function = getattr(function, "__self__", function)
    if not isinstance(function, nn.Module):
        return None
    return next(
        (module_called(each) for name, each in function.named_children() if name in _WRAPPED), function
    )


def keep_gradient_hooks(params: Iterable[torch.Tensor], outputs: Any) -> None:
    """Protect the gradient hooks of `params`, after a forward pass under saved-tensor hooks or `checkpoint`.

    A custom function then gets a stand-in for a weight that it saved. When torch 2.5 frees that, it silently
    removes the weight's own gradient hooks. So each node that takes such a weight puts them back.
    """
    if not (hooked := {param for param in params if param._backward_hooks}):
        return

    def put_back(param: torch.Tensor, *_: Any) -> None:
        param._backward_hooks = param._backward_hooks

    waiting: list[Any] = [getattr(each, "grad_fn", None) for each in tree_leaves(outputs)]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            for earlier, _ in node.next_functions:
                waiting.append(earlier)
                if getattr(earlier, "variable", None) in hooked:
                    node.register_hook(functools.partial(put_back, earlier.variable))
