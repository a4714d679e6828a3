"""The recipes of a distributed model: changing them, and what their layers keep within and between steps."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from llm_quant.colossal.world import is_alone
from llm_quant.errors import InputError
from llm_quant.precision.formats.scaling import BY_EXTREMES
from llm_quant.precision.layers.apply import (
    QuantizableLayers,
    check_same_learnt,
    set_recipe,
)
from llm_quant.precision.layers.fixed_weights import quantized_once, reusable
from llm_quant.precision.patterns import Named
from llm_quant.precision.recipes.recipe import Recipe

_CUT_ALONG_INPUTS = ("attn.dense", "mlp.linear_2")  # by tensor parallelism, which cuts the others' rows


def check_layout(
    recipes: dict[Named, Recipe | None], tensor: int, pipeline: int, zero: int, layers: QuantizableLayers
) -> None:
    """Refuse learnt scales where a rank lacks whole weights, and a cut that would change stored scales."""
    for layer, recipe in recipes.items():
        if recipe and recipe.learn_scales and (tensor > 1 or pipeline > 1 or zero == 3):
            raise InputError(
                f"{recipe.name} learns its scales, which needs the whole model on each rank. Use data "
                "parallelism, with ZeRO's stage 1 or 2 at most."
            )
        if recipe is None or recipe.server is None or recipe.weights is None or tensor == 1:
            continue
        columns, is_cut = layers.columns[layer], layer.name.endswith(_CUT_ALONG_INPUTS)
        splits_block = is_cut and not all(
            columns // tensor % each.block_size == 0
            if each.block_size
            else each.scaling in BY_EXTREMES and recipe.forward_rotation is None
            for each in recipe.quantizers.values()
        )
        if splits_block or not recipe.weights.is_within_rows:
            raise InputError(
                f"Tensor parallelism over {tensor} ranks cuts through values of {layer.name} that share a "
                f"scale in {recipe.name}, so an export would not hold the trained weights. Use ZeRO, a "
                f"pipeline or a recipe whose blocks divide {columns // tensor}, or add server=None."
            )


class Recipes:
    """A model's recipes. It is made from the whole model, so every rank has every layer's amax history."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        layout: tuple[int, int, int] = (1, 1, 0),
        tensor_group: dist.ProcessGroup | None = None,
    ) -> None:
        """`layout` has the tensor-parallel ranks, the pipeline's stages and ZeRO's stage."""
        self._layers, self._device, self._layout = QuantizableLayers(model), device, layout
        self._tensor_group = tensor_group if layout[0] > 1 else None
        check_layout(self._layers.recipes(), *layout, self._layers)
        self._convert = reusable
        self.switches = 0
        self._set(self._layers.recipes())

    def compile(self, options: dict[str, Any]) -> None:
        """Compile the quantizing of shared weights, once for each shape and recipe."""
        self._convert = torch.compile(reusable, dynamic=False, options=options)

    def switch(self, quantization: Any) -> None:
        """Switch recipes between two steps, on every rank. Layers that `quantization` omits lose theirs."""
        chosen = self._layers.choose(quantization)
        check_same_learnt(self._layers.recipes(), chosen, "A switch of recipes")
        check_layout(chosen, *self._layout, self._layers)
        self._set(chosen)
        self.switches += 1

    def _set(self, chosen: dict[Any, Recipe | None]) -> None:
        for layer, module in self._layers.modules.items():
            if chosen.get(layer) or getattr(module, "recipe", None):
                set_recipe(module, chosen.get(layer), self._device)
            if (recipe := chosen.get(layer)) and recipe.server and layer.name.endswith(_CUT_ALONG_INPUTS):
                module.quant_state.row_group = self._tensor_group  # a server has one scale for a whole row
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

    def weights_quantized_once(self) -> contextlib.AbstractContextManager:
        """Quantize the weights once for all micro-batches of the step inside, in which none changes."""
        return quantized_once(self._with_recipe, self._convert)
