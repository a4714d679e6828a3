"""Recipes: which operands of a linear layer's three matmuls are quantized, and how.

    product              result          =  left                      @  right
    forward (fprop)      (tokens, out)      activations (tokens, in)     weights (in, out)
    grad_input (dgrad)   (tokens, in)       gradients (tokens, out)      weights (out, in)
    grad_weight (wgrad)  (out, in)          gradients (out, tokens)      activations (tokens, in)

So each role is an operand twice, and is quantized afresh each time, along the axis that is summed over.
"""

from dataclasses import dataclass
from typing import Any, Literal

from llm_quant.errors import InputError
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.rotation import Hadamard

ROLES = ("weights", "activations", "gradients")
PRODUCTS = {
    "forward": ("activations", "weights"),
    "grad_input": ("gradients", "weights"),
    "grad_weight": ("gradients", "activations"),
}
SECOND_USES = ("weights_for_grad_input", "activations_for_grad_weight", "gradients_for_grad_weight")
ROTATIONS = tuple(f"{product}_rotation" for product in PRODUCTS)
SERVERS = ("gguf", "compressed-tensors")


@dataclass(frozen=True)
class Recipe:
    """A quantizer for each of the six operands; None leaves one in the layer's dtype.

    A role's second use has the quantizer of its first, unless `ROLE_for_PRODUCT` gives it another.
    A product that is switched off runs in the layer's dtype. `PRODUCT_rotation` rotates both its operands.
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
    forward_rotation: Hadamard | None = None
    grad_input_rotation: Hadamard | None = None
    grad_weight_rotation: Hadamard | None = None
    reuse_forward: bool = False  # the backward products start from the values that the forward one rounded
    mask_clipped: bool = False  # a value that the forward product clipped gets no gradient
    version: int = 1  # of a built-in recipe's definition
    server: str | None = None  # the export format that must hold its weights exactly
    learn_scales: bool = False  # the weights' scales are trained, and not computed by their rule

    def __post_init__(self) -> None:
        self._check_types()
        if self.straight_through and not (self.forward and self.grad_input and self.grad_weight):
            self._refuse("quantizes no gradients, so it has no product to switch off")
        if self.straight_through and (
            self.grad_input_rotation or self.grad_weight_rotation or self.mask_clipped
        ):
            self._refuse("quantizes no gradients, so it takes no mask_clipped, and only a forward_rotation")
        if not any(self.operands(product) != (None, None) for product in PRODUCTS):
            self._refuse("quantizes nothing. Use None for no recipe")
        if (self.straight_through or self.retraces_forward) and self._rotates_at_random("forward"):
            self._refuse("repeats the forward rotation in the backward pass, so its signs cannot be random")
        if self.retraces_forward and not all(self.is_deterministic("forward", side) for side in (0, 1)):
            self._refuse("repeats the forward rounding in the backward pass, so that cannot be stochastic")
        if len({each.history for each in self.quantizers.values()} - {0}) > 1:
            self._refuse("has histories of several lengths. Give them one")
        if self.history and (self.reuse_forward or any(map(self.rotation, PRODUCTS))):
            self._refuse("has a history of its inputs' amaxes, so it takes no rotation and no reuse_forward")
        if self.server is not None and not self.straight_through:
            self._refuse("quantizes gradients, so its weights are on no server's grid. Add server=None")
        if self.learn_scales:
            self._check_learnable()

    def _check_learnable(self) -> None:
        weights = self.weights
        if not self.straight_through or weights is None or weights.scale_dtype is None:
            self._refuse("has no stored scales to learn. Use a serving recipe, such as q4_0")
        elif weights.rounding != "nearest" or self.forward_rotation or not weights.is_within_rows:
            self._refuse(
                "learns its scales, so it needs blocks within rows, nearest rounding and no rotation"
            )

    def _check_types(self) -> None:
        for key in (*ROLES, *SECOND_USES):
            value = getattr(self, key)
            if not isinstance(value, Quantizer | None) and (key in ROLES or value != "same"):
                raise InputError(f'Recipe {self.name!r}: {key} takes None or, say, Quantizer("int8").')
        for key in (*PRODUCTS, "reuse_forward", "mask_clipped", "learn_scales"):
            if not isinstance(getattr(self, key), bool):
                raise InputError(f"Recipe {self.name!r}: {key} takes True or False.")
        for key in ROTATIONS:
            if not isinstance(getattr(self, key), Hadamard | None):
                raise InputError(f"Recipe {self.name!r}: {key} takes None or, say, Hadamard(32).")
        if self.server not in (*SERVERS, None):
            raise InputError(f'Recipe {self.name!r}: server takes "gguf", "compressed-tensors" or None.')

    def _refuse(self, why: str) -> None:
        raise InputError(f"Recipe {self.name!r} {why}.")

    @property
    def quantizers(self) -> dict[str, Quantizer]:
        """The recipe's quantizers, by the name of their field."""
        given = {key: getattr(self, key) for key in (*ROLES, *SECOND_USES)}
        return {key: each for key, each in given.items() if isinstance(each, Quantizer)}

    @property
    def history(self) -> int:
        """The number of steps for which a layer keeps its amaxes."""
        return max(each.history for each in self.quantizers.values())

    @property
    def straight_through(self) -> bool:
        """Whether it is quantization-aware training, whose backward pass uses the forward pass's values."""
        return self.gradients is None and all(isinstance(getattr(self, key), str) for key in SECOND_USES)

    @property
    def retraces_forward(self) -> bool:
        """Whether the backward products need to know how the forward one rounded its operands."""
        return (self.reuse_forward or self.mask_clipped) and self.forward and not self.straight_through

    @property
    def keeps_packed_input(self) -> bool:
        """Whether wgrad would get the same values if the forward pass had quantized its input for it."""
        is_quantized = self.operands("grad_weight")[1] is not None
        return is_quantized and self.is_deterministic("grad_weight", 1) and not self.retraces_forward

    def operands(self, product: str) -> tuple[Quantizer | None, Quantizer | None]:
        """Return the quantizers of the product's left and right operand."""
        if not getattr(self, product) or (product != "forward" and self.straight_through):
            return None, None
        left, right = PRODUCTS[product]
        return self._quantizer(left, product), self._quantizer(right, product)

    def _quantizer(self, role: str, product: str) -> Quantizer | None:
        key = f"{role}_for_{product}"
        own: Any = getattr(self, key) if key in SECOND_USES else "same"
        return getattr(self, role) if isinstance(own, str) else own

    def rotation(self, product: str) -> Hadamard | None:
        left, right = self.operands(product)
        return None if left is None and right is None else getattr(self, f"{product}_rotation")

    def _rotates_at_random(self, product: str) -> bool:
        rotation = self.rotation(product)
        return rotation is not None and rotation.is_random

    def is_deterministic(self, product: str, side: int) -> bool:
        """Whether quantizing this operand again would give the same values."""
        quantizer = self.operands(product)[side]
        return (quantizer is None or quantizer.rounding == "nearest") and not self._rotates_at_random(product)
