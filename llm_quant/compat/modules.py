"""Changes to modules that others have built."""

import functools
from typing import Any

from torch import nn

from llm_quant.precision.layers import modules as ours


def recast(module: nn.Module, kind: type[nn.Module]) -> None:
    """In place, as PyTorch's own wrappers do it: a new module would lose the hooks and the references."""
    module.__class__ = kind


def compute_with_ours(module: nn.Module) -> None:
    """For a layer of transformers. Ours take recipes, and emulate the dtypes that a device lacks."""
    kind: Any = type(module)
    if kind is nn.Linear or kind.__name__ == "FalconLinear":
        recast(module, ours.Linear)
    elif kind is nn.LayerNorm and module.bias is not None:
        recast(module, ours.LayerNorm)
    elif kind is nn.Embedding:
        recast(module, ours.Embedding)
    elif isinstance(module, nn.Embedding) and "forward" in kind.forward.__code__.co_names:
        recast(module, _looking_up_with_ours(kind))


@functools.cache
def _looking_up_with_ours(kind: type) -> type[nn.Module]:
    """A subclass, such as OPT's positions, whose `super().forward` is then ours."""
    return type(kind.__name__, (kind, ours.Embedding), {})


def share_contents(wrapper: nn.Module, wrapped: nn.Module) -> None:
    """Both have the same children from now on, so that parameters keep their names under the wrapper."""
    for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(wrapper)[registry] = vars(wrapped)[registry]
