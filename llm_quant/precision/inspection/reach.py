"""A warning about weights that no recipe reaches, since they are not in linear or embedding layers."""

import logging
from collections import defaultdict
from typing import Any

from torch import nn

from llm_quant.precision.inspection.names import brief
from llm_quant.precision.layers.apply import QuantizableLayers, named_layers
from llm_quant.precision.recipes.choices import choose_layers, parse_quantization
from llm_quant.precision.recipes.recipe import Recipe

logger = logging.getLogger(__name__)


def warn_of_unreached_weights(model: nn.Module, quantization: Any) -> None:
    """Give a notice for each recipe that misses matrices which its key names, such as fused experts."""
    choices = parse_quantization(quantization)
    sizes = {
        layer: size
        for layer, module in named_layers(model).items()
        if layer.component != "layernorm"
        and (size := sum(each.numel() for each in module.parameters(recurse=False) if each.dim() > 1))
    }
    reachable, named = QuantizableLayers(model).modules, defaultdict(list)
    for layer, key in choose_layers(choices, list(sizes)).items():
        named[key].append(layer)
    for key, layers in named.items():
        missed = [layer for layer in layers if layer not in reachable]
        if missed and isinstance(recipe := choices[key], Recipe):
            share = 1 - sum(map(sizes.__getitem__, missed)) / sum(map(sizes.__getitem__, layers))
            where = brief([layer.name for layer in missed], [layer.name for layer in reachable])
            logger.warning(
                f"{recipe.name} reaches only {share:.1%} of the weights that quantization[{key!r}] "
                f"names. The rest are not in linear layers, and keep their dtype: {where}."
            )
