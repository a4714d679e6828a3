"""The weights of a run with `STORED_WEIGHTS`, as `eval`, `export` and later runs see them."""

from collections.abc import Callable
from dataclasses import replace

from llm_quant.models.protocol import Model
from llm_quant.precision import Quantizer, Recipe
from llm_quant.precision.layers.apply import QuantizableLayers, compute_dtype
from llm_quant.precision.layers.expert_weights import ExpertWeights
from llm_quant.precision.recipes.choices import Choice
from llm_quant.precision.weights.grid import holds
from llm_quant.precision.weights.names import as_recipe
from llm_quant.precision.weights.tensor import StoredWeight
from llm_quant.serving.tensors import Coded


def served_recipes(model: Model, quantization: dict[str, Choice], stored: Quantizer) -> dict[str, Choice]:
    """Return, by layer, the grid that it is served on: that of quantization-aware training, or else `stored`.

    `model` is a skeleton whose weights are stored.
    """
    layers, own = QuantizableLayers(model), as_recipe(stored)
    trained = layers.choose(quantization)
    chosen: dict[str, Choice] = {}
    for layer, module in layers.modules.items():
        if (recipe := trained.get(layer)) and recipe.weights and recipe.straight_through:
            chosen[layer.path] = recipe
        elif isinstance(module.weight, StoredWeight):
            # A server's recipe refuses a tied head of another dtype, though stored codes suit any.
            is_cast = compute_dtype(module) != module.weight.dtype
            chosen[layer.path] = replace(own, server=None) if is_cast else own
    return chosen


def codes_reader(
    model: Model, recipes: dict[str, Choice], read: Callable[[str], StoredWeight | None]
) -> Callable[[str], Coded | None]:
    """Return what reads a matrix's stored codes, if its entry in `served_recipes` takes them as they are."""
    (head, stored_as), read = model.head_names(), ExpertWeights(model).reader(read)

    def codes(name: str) -> Coded | None:
        recipe = recipes.get(name.removesuffix(".weight"))
        if not isinstance(recipe, Recipe) or recipe.weights is None or recipe.forward_rotation:
            return None
        weight = read(stored_as if name == head else name)
        if not isinstance(weight, StoredWeight) or not holds(weight.quantizer, recipe.weights):
            return None
        return Coded(recipe.weights, weight.rounded())

    return codes
