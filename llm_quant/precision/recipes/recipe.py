"""Recipes: which operands of a linear layer's three matmuls are quantized, and how."""

from dataclasses import dataclass, fields, replace
from typing import Any

from llm_quant.errors import InputError, did_you_mean
from llm_quant.precision.formats.format import E2M1, E4M3, E5M2, INT4, INT8, TERNARY
from llm_quant.precision.formats.quantizer import Quantizer

PRODUCTS = ("forward", "grad_input", "grad_weight")


@dataclass(frozen=True)
class Recipe:
    """Quantizers for a linear layer's operands; None leaves one in the layer's dtype.

    With `gradients`, each of the three products quantizes both its operands along the axis it sums over,
    and one that is switched off runs in the layer's dtype. Without, this is quantization-aware training:
    the backward pass goes straight through the rounding, and uses the values the forward pass saw.
    """

    name: str
    weights: Quantizer | None = None
    activations: Quantizer | None = None
    gradients: Quantizer | None = None
    forward: bool = True
    grad_input: bool = True
    grad_weight: bool = True

    def __post_init__(self) -> None:
        for role in ("weights", "activations", "gradients"):
            if not isinstance(getattr(self, role), Quantizer | None):
                raise InputError(f'Recipe {self.name!r}: {role} takes None or, say, Quantizer("int8").')
        for product in PRODUCTS:
            if not isinstance(getattr(self, product), bool):
                raise InputError(f"Recipe {self.name!r}: {product} takes True or False.")
        if self.gradients is None and not (self.forward and self.grad_input and self.grad_weight):
            raise InputError(
                f"Recipe {self.name!r} quantizes no gradients, so it has no product to switch off."
            )
        if not any(self.operands(product) != (None, None) for product in PRODUCTS):
            raise InputError(f"Recipe {self.name!r} quantizes nothing. Use None for no recipe.")

    def operands(self, product: str) -> tuple[Quantizer | None, Quantizer | None]:
        """The quantizers of the product's left and right operand."""
        if not getattr(self, product) or (product != "forward" and self.gradients is None):
            return None, None
        if product == "forward":
            return self.activations, self.weights
        return self.gradients, self.weights if product == "grad_input" else self.activations


def _scaled(name: str, operands: Quantizer, **for_gradients: Any) -> Recipe:
    return Recipe(name, operands, operands, replace(operands, **for_gradients))


RECIPES = {
    each.name: each
    for each in (
        _scaled("int8", Quantizer(INT8, "row")),
        _scaled("fp8", Quantizer(E4M3, "tensor"), format=E5M2),
        _scaled("fp8_rowwise", Quantizer(E4M3, "row"), format=E5M2),
        _scaled("mxfp8", Quantizer(E4M3, 32, "mx")),
        # Four bits are too few to round gradients to the nearest value: the bias adds up over steps.
        _scaled("mxfp4", Quantizer(E2M1, 32, "mx"), rounding="stochastic"),
        _scaled("nvfp4", Quantizer(E2M1, 16, "nv"), rounding="stochastic"),
        Recipe("int8_qat", weights=Quantizer(INT8, "row")),
        Recipe("int4_qat", weights=Quantizer(INT4, 32)),
        Recipe("ternary", weights=Quantizer(TERNARY, "tensor", "absmean")),
    )
}


def recipe(name: str, **changes: Any) -> Recipe:
    """A built-in recipe with some fields changed. `group_size` sets the block of its weights."""
    if not isinstance(name, str) or name.lower() not in RECIPES:
        hint = did_you_mean(str(name), RECIPES)
        raise InputError(f"There is no recipe {name!r}.{hint} The recipes are {', '.join(RECIPES)}.")
    base = RECIPES[name.lower()]
    options = [*(field.name for field in fields(Recipe) if field.name != "name"), "group_size"]
    for key in changes.keys() - options:
        raise InputError(f"A recipe has no option {key!r}.{did_you_mean(key, options)}")
    if not changes:
        return base
    label = f"{base.name}({', '.join(f'{key}={value}' for key, value in changes.items())})"
    changed = replace(base, name=label, **{key: changes[key] for key in changes.keys() - {"group_size"}})
    if "group_size" not in changes:
        return changed
    if changed.weights is None:
        raise InputError(f"Recipe {label!r} does not quantize weights, so it takes no group_size.")
    return replace(changed, weights=replace(changed.weights, block=changes["group_size"]))
