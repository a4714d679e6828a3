"""What a format cannot hold, found without a weight: at export, and before a run trains for it."""

from llm_quant.serving.formats import serving_format
from llm_quant.serving.tensors import Served


def refusal(served: Served, name: str) -> str | None:
    """Say why the format of this name cannot hold the model exactly; None if it can."""
    for key, entry in served.tensors.items():
        if (recipe := entry.recipe) is None:
            continue
        if recipe.forward_rotation is not None:
            return f"{recipe.name} rotates {key} before it rounds it, and a server would not."
        is_inexact = entry.factors is not None and bool((entry.factors.frexp().mantissa != 0.5).any())
        if is_inexact and recipe.server:
            return (
                f"μP's factor for {key} must be folded into its scales, which is exact only for a power of "
                "two. Choose model.mup_attention_multiplier or model.mup_embedding_multiplier to make it one."
            )
    return serving_format(name).refusal(served)
