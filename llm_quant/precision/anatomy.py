"""Tell what each module of any model is, from its class and its name, and find its repeated blocks."""

from collections.abc import Iterator

import torch
from torch import nn

_HEAD_NAMES = {"head", "lm_head", "embed_out"}
# By name, since this package imports neither transformers nor ColossalAI. True: the weight is (in, out).
OTHER_LINEARS = {"Conv1D": True, "VanillaLinear": False, "VanillaClassifier": False}


def weighted_modules(model: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """Yield the component, path and module of everything that holds parameters of its own."""
    for name, module in model.named_modules():
        if next(module.parameters(recurse=False), None) is None:
            continue
        if "Norm" in type(module).__name__:
            yield "layernorm", name, module
        elif isinstance(module, nn.Embedding):
            yield "embed", name, module
        else:
            is_head = getattr(module, "is_head", False) or _HEAD_NAMES & set(name.split("."))
            yield "head" if is_head else "decoder", name, module


def is_transposed(module: nn.Module) -> bool:
    """Whether a layer stores its weight as (in, out). A recipe rounds it as (out, in) all the same."""
    return OTHER_LINEARS.get(type(module).__name__, False)


def as_matrix(module: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """Return a layer's weight as (out, in), or such a matrix as the layer stores it."""
    return weight.T if is_transposed(module) else weight


def blocks_of(model: nn.Module, in_any_list: bool = False) -> set[nn.Module]:
    """Return the modules with weights in `model.blocks`, or else those in every `nn.ModuleList`.

    With `in_any_list`, return those of every list and `nn.Sequential`, which may be single layers.
    """
    lists: list = [getattr(model, "blocks", None)]
    if in_any_list or not isinstance(lists[0], nn.ModuleList | nn.Sequential | list):
        kinds = (nn.ModuleList, nn.Sequential) if in_any_list else nn.ModuleList
        lists = [each for each in model.modules() if isinstance(each, kinds)]
    return {block for each in lists for block in each if block is not None and list(block.parameters())}
