"""Recipes: which operands of a linear layer's three matmuls are quantized, and how.

    product              result          =  left                      @  right
    forward (fprop)      (tokens, out)      activations (tokens, in)     weights (in, out)
    grad_input (dgrad)   (tokens, in)       gradients (tokens, out)      weights (out, in)
    grad_weight (wgrad)  (out, in)          gradients (out, tokens)      activations (tokens, in)

So each role is an operand twice, and is quantized afresh each time, along the axis that is summed over.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from llm_quant.errors import InputError, did_you_mean
from llm_quant.precision.formats.format import E2M1, E4M3, E5M2, INT4, INT8, TERNARY
from llm_quant.precision.formats.quantizer import Quantizer

PRODUCTS = {
    "forward": ("activations", "weights"),
    "grad_input": ("gradients", "weights"),
    "grad_weight": ("gradients", "activations"),
}
_SECOND_USES = ("weights_for_grad_input", "activations_for_grad_weight", "gradients_for_grad_weight")


@dataclass(frozen=True)
class Recipe:
    """A quantizer for each of the six operands; None leaves one in the layer's dtype.

    A role's second use has the quantizer of its first, unless `ROLE_for_PRODUCT` gives it another.
    A product that is switched off runs in the layer's dtype.
    """

    name: str
    weights: Quantizer | None = None
    activations: Quantizer | None = None
    gradients: Quantizer | None = None
    forward: bool = True
    grad_input: bool = True
    grad_weight: bool = True
    weights_for_grad_input: Quantizer | Literal["same"] | None = "same"
    activations_for_grad_weight: Quantizer | Literal["same"] | None = "same"
    gradients_for_grad_weight: Quantizer | Literal["same"] | None = "same"

    def __post_init__(self) -> None:
        given = [key for key in _SECOND_USES if getattr(self, key) != "same"]
        for key in ("weights", "activations", "gradients", *given):
            if not isinstance(getattr(self, key), Quantizer | None):
                raise InputError(f'Recipe {self.name!r}: {key} takes None or, say, Quantizer("int8").')
        for product in PRODUCTS:
            if not isinstance(getattr(self, product), bool):
                raise InputError(f"Recipe {self.name!r}: {product} takes True or False.")
        if self.straight_through and not (self.forward and self.grad_input and self.grad_weight):
            raise InputError(
                f"Recipe {self.name!r} quantizes no gradients, so it has no product to switch off."
            )
        if not any(self.operands(product) != (None, None) for product in PRODUCTS):
            raise InputError(f"Recipe {self.name!r} quantizes nothing. Use None for no recipe.")

    @property
    def straight_through(self) -> bool:
        """Quantization-aware training: the backward pass uses the values that the forward pass saw."""
        return self.gradients is None and all(isinstance(getattr(self, key), str) for key in _SECOND_USES)

    def operands(self, product: str) -> tuple[Quantizer | None, Quantizer | None]:
        """The quantizers of the product's left and right operand."""
        if not getattr(self, product) or (product != "forward" and self.straight_through):
            return None, None
        left, right = PRODUCTS[product]
        return self._quantizer(left, product), self._quantizer(right, product)

    def _quantizer(self, role: str, product: str) -> Quantizer | None:
        key = f"{role}_for_{product}"
        own: Any = getattr(self, key) if key in _SECOND_USES else "same"
        return getattr(self, role) if isinstance(own, str) else own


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
