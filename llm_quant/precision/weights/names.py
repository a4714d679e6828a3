"""What runs, reports and exports call the grid of stored weights."""

from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.recipes.built_in import RECIPES
from llm_quant.precision.recipes.recipe import Recipe
from llm_quant.precision.weights.grid import NAMED_GRIDS


def grid_name(quantizer: Quantizer) -> str | None:
    """Return the name that `STORED_WEIGHTS` has for a quantizer; None for one of the user's own."""
    named = {**NAMED_GRIDS, **{name: each.weights for name, each in RECIPES.items() if each.server}}
    return next((name for name, each in named.items() if each == quantizer), None)


def as_recipe(quantizer: Quantizer) -> Recipe:
    """Return the recipe whose export holds these codes. It rounds no activations, as storing does not."""
    name = grid_name(quantizer) or str(quantizer)
    return Recipe(name, quantizer, server=RECIPES[name].server if name in RECIPES else None)
