"""Prepare weights once for several passes, during which none of them changes."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.compat.patching import patched
from llm_quant.precision.anatomy import as_matrix
from llm_quant.precision.layers.adapters import has_adapter, rounds_merged
from llm_quant.precision.layers.apply import QuantizableLayers, compute_dtype, is_embedding
from llm_quant.precision.layers.experts import Projection
from llm_quant.precision.layers.learnt_scales import codes_of, learns_scales
from llm_quant.precision.layers.modules import Linear
from llm_quant.precision.linear.matmuls import LayerState, LinearMatmuls
from llm_quant.precision.recipes.recipe import Recipe
from llm_quant.precision.weights.tensor import dense, is_stored

_SMALL_MODEL = 500_000_000  # parameters. A larger model's stored weights are not widened for decoding


def reusable(weight: torch.Tensor, recipe: Recipe, state: LayerState, is_table: bool) -> dict[str, Any]:
    return LinearMatmuls(weight, recipe, state).reusable_weights(is_table)


@contextlib.contextmanager
def quantized_once(layers: Iterable[Any], convert: Callable = reusable) -> Iterator[None]:
    """Quantize the weights of these layers, which have recipes. `convert` may be `reusable`, compiled."""
    # Not those of another stage of a pipeline, nor a weight that a hook computes for each pass.
    held = [
        each
        for each in layers
        if isinstance(each, Projection) or "weight" in dict(each.named_parameters(recurse=False))
    ]
    try:
        for module in (each for each in held if not is_stored(each.weight)):  # those stay in few bytes
            if has_adapter(module) and rounds_merged(module.recipe):  # each pass merges anew
                continue
            if learns_scales(module):  # each pass multiplies them by the scales, for the gains' gradient
                if not is_embedding(module):
                    module.quant_state.step_weights = {"codes": codes_of(module)}
                continue
            state, weight = module.quant_state, module.weight.detach().to(compute_dtype(module))
            prepare, matrix = convert if state.probe is None else reusable, as_matrix(module, weight)
            state.step_weights = {
                str(weight.dtype): prepare(matrix, module.recipe, state, is_embedding(module))
            }
        yield
    finally:
        for module in held:
            module.quant_state.step_weights = {}


@contextlib.contextmanager
def for_decoding(model: nn.Module) -> Iterator[None]:
    """Prepare a model for passes of one token, in which any work on a weight would rival its matmul."""
    layers: list[Any] = list(QuantizableLayers(model).modules.values())
    is_fp32 = all(param.dtype == torch.float32 for param in model.parameters())  # so no input needs a cast
    is_small = sum(param.numel() for param in model.parameters()) <= _SMALL_MODEL
    with contextlib.ExitStack() as stack:
        stack.enter_context(quantized_once(each for each in layers if getattr(each, "recipe", None)))
        for layer in (each for each in layers if is_fp32 and isinstance(each, Linear)):
            is_plain = not (layer.recipe or has_adapter(layer) or getattr(layer, "group", None))
            if is_plain and (is_small or not is_stored(layer.weight)):
                direct = functools.partial(F.linear, weight=dense(layer.weight), bias=layer.bias)
                stack.enter_context(patched(layer, "forward", direct))
        yield
