"""Finds the repeated blocks of any model."""

from torch import nn


def blocks_of(model: nn.Module, in_any_list: bool = False) -> set[nn.Module]:
    """Return the modules with weights in `model.blocks`, or else those in every `nn.ModuleList`.

    With `in_any_list`, return those of every list and `nn.Sequential`, which may be single layers.
    """
    lists: list = [getattr(model, "blocks", None)]
    if in_any_list or not isinstance(lists[0], nn.ModuleList | nn.Sequential | list):
        kinds = (nn.ModuleList, nn.Sequential) if in_any_list else nn.ModuleList
        lists = [each for each in model.modules() if isinstance(each, kinds)]
    return {block for each in lists for block in each if block is not None and list(block.parameters())}
