"""What runs, reports and exports call the grid of stored weights."""

from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.recipes.built_in import RECIPES
from llm_quant.precision.recipes.recipe import Recipe
from llm_quant.precision.weights.grid import every_named_grid


def grid_name(quantizer: Quantizer) -> str | None:
    """Return the name that `STORED_WEIGHTS` has for a quantizer; None for one of the user's own."""
    return next((name for name, each in every_named_grid().items() if each == quantizer), None)


def as_recipe(quantizer: Quantizer) -> Recipe:
    """Return the recipe whose export holds these codes. It rounds no activations, as storing does not."""
    name = grid_name(quantizer) or str(quantizer)
    return Recipe(name, quantizer, server=RECIPES[name].server if name in RECIPES else None)
