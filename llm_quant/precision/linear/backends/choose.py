"""The choice of a back end for each matmul. Layers, the head, the start-up table and `plan` all ask here."""

import torch

from llm_quant.precision.linear.backends.backend import Backend
from llm_quant.precision.linear.backends.emulated import Emulated
from llm_quant.precision.linear.backends.torch_8bit import Torch8Bit
from llm_quant.precision.linear.backends.torch_blocks import TorchBlocks
from llm_quant.precision.linear.backends.triton_8bit import take_over
from llm_quant.precision.recipes.recipe import PRODUCTS, Recipe

# The first that accepts two quantized operands multiplies them. Every other matmul is emulated.
BACKENDS: list[type[Backend]] = [Torch8Bit, TorchBlocks]


def choose_backends(
    recipe: Recipe | None, dtype: torch.dtype, device_type: str, may_fuse: bool = False, width: int = 0
) -> dict[str, Backend]:
    """Return the back end of each product of a layer. `width` is the longer side of its weight.

    If it `may_fuse`, our Triton kernels take over from PyTorch's where they can, in the same precision.
    """
    chosen = {product: _choose(recipe, product, dtype, device_type) for product in PRODUCTS}
    return take_over(chosen, width) if may_fuse else chosen


def _choose(recipe: Recipe | None, product: str, dtype: torch.dtype, device_type: str) -> Backend:
    # Quantization-aware training rounds before the matmuls, which then are plain ones.
    left, right = (None, None) if recipe is None or recipe.straight_through else recipe.operands(product)
    for kind in () if left is None or right is None else BACKENDS:
        if (backend := kind(product, left, right, dtype, device_type)).accepts():
            return backend
    return Emulated(product, left, right, dtype, device_type)
