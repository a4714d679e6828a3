"""What differs between transformers 4 and 5 in building a model, and in the layout of its files.

5 fuses a mixture's experts and renames some layers, but reads and writes the files of 4.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

Readers = dict[str, Callable[[], torch.Tensor]]  # by the name of each tensor, what reads it


def is_transformers_5() -> bool:
    from transformers import __version__

    return int(__version__.partition(".")[0]) >= 5


def construction_options() -> dict[str, Any]:
    """Arguments of `from_config` for fp32, and for a loop over the experts, which takes any dtype."""
    if is_transformers_5():
        return dict(dtype=torch.float32, experts_implementation="eager")
    return dict(torch_dtype=torch.float32)


def eager_forward(module: Any) -> Callable:
    """A module's own `forward`, whichever kernel the config has chosen for the experts interface."""
    forward = type(module).forward
    return getattr(forward, "__wrapped__", forward) if hasattr(module, "has_gate") else forward


def in_file_layout(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A model's weights as `save_pretrained` would write them."""
    if not is_transformers_5():
        return weights
    from transformers.core_model_loading import revert_weight_conversion

    return {name: value.contiguous() for name, value in revert_weight_conversion(model, weights).items()}


def in_model_layout(model: Any, stored: Readers) -> Readers:
    """A folder's tensors as `from_pretrained` would load them, but one at a time, and only when read."""
    if not is_transformers_5():
        return stored
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    parts: dict[str, list[tuple[str, str]]] = {}

    def convert(converter: Any, first: str, name: str) -> torch.Tensor:
        converter = copy.deepcopy(converter)  # it collects the tensors in itself
        for key, pattern in parts[first]:
            converter.add_tensor(first, key, pattern, stored[key]())
        value = converter.convert(first, model=model, config=model.config)[name]
        return value[0] if isinstance(value, list) else value

    readers = {}
    for key in sorted(stored, key=loading.dot_natural_key):  # expert 2 before expert 10
        first, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, wanted
        )
        if pattern is None or key in wanted:
            readers[key if key in wanted and first not in wanted else first] = stored[key]
            continue
        parts.setdefault(first, []).append((key, pattern))
        converter = next(each for each in converters if pattern in each.source_patterns)
        for target in converter.target_patterns:
            name = first.replace(converter.target_patterns[0], target)
            readers[name] = functools.partial(convert, converter, first, name)
    return readers
