"""The recipes of a distributed model: changing them, and what their layers keep within and between steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from llm_quant.colossal.world import is_alone
from llm_quant.precision.layers.apply import (
    QuantizableLayers,
    compute_dtype,
    is_embedding,
    is_transposed,
    set_recipe,
)
from llm_quant.precision.linear.matmuls import LayerState, LinearMatmuls
from llm_quant.precision.recipes.recipe import Recipe


class Recipes:
    """A model's recipes. It is made from the whole model, so every rank has every layer's amax history."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._layers, self._device = QuantizableLayers(model), device
        self._convert = _reusable
        self.switches = 0
        self._set({layer: getattr(module, "recipe", None) for layer, module in self._layers.modules.items()})

    def compile(self, options: dict[str, Any]) -> None:
        """Compile the quantizing of shared weights, once for each shape and recipe."""
        self._convert = torch.compile(_reusable, dynamic=False, options=options)

    def switch(self, quantization: Any) -> None:
        """Switch recipes between two steps, on every rank. Layers that `quantization` omits lose theirs."""
        self._set(self._layers.choose(quantization))
        self.switches += 1

    def _set(self, chosen: dict[Any, Recipe | None]) -> None:
        for layer, module in self._layers.modules.items():
            if chosen.get(layer) or getattr(module, "recipe", None):
                set_recipe(module, chosen.get(layer), self._device)
        self._with_recipe = [each for each in self._layers.modules.values() if getattr(each, "recipe", None)]
        self.histories = self._layers.histories()
        for history in self.histories.values():
            history.is_stepped = True

    def end_step(self) -> None:
        """Add the step's amaxes, the largest over all ranks, to the histories."""
        if not self.histories:
            return
        seen = torch.stack([history.seen for history in self.histories.values()])
        if not is_alone():
            dist.all_reduce(seen, dist.ReduceOp.MAX)
        for history, row in zip(self.histories.values(), seen, strict=True):
            history.advance(row)

    def follow_loss_scale(self, factor: float) -> None:
        for history in self.histories.values() if factor != 1 else ():
            history.rescale_gradients(factor)

    @contextlib.contextmanager
    def weights_quantized_once(self) -> Iterator[None]:
        """Quantize the weights once for all micro-batches of the step inside, in which none changes."""
        # Not those of another stage of a pipeline, nor a weight that a hook computes for each pass.
        held = [each for each in self._with_recipe if "weight" in dict(each.named_parameters(recurse=False))]
        try:
            for module in held:
                state, weight = module.quant_state, module.weight.detach().to(compute_dtype(module))
                convert = self._convert if state.probe is None else _reusable
                matrix = weight.T if is_transposed(module) else weight
                state.step_weights = {
                    str(weight.dtype): convert(matrix, module.recipe, state, is_embedding(module))
                }
            yield
        finally:
            for module in held:
                module.quant_state.step_weights = {}


def _reusable(weight: torch.Tensor, recipe: Recipe, state: LayerState, is_table: bool) -> dict[str, Any]:
    return LinearMatmuls(weight, recipe, state).reusable_weights(is_table)
