"""titans' sizes. Some differ from OpenAI's: medium has 8 heads, large is 1536 wide, xl has 16 heads."""

from collections.abc import Callable
from typing import Any

from llm_quant.models.gpt.model import QuantGPT

SIZES: dict[str, dict[str, int]] = {}


def _size(name: str, hidden_size: int, depth: int, num_heads: int) -> Callable[..., QuantGPT]:
    SIZES[name] = dict(hidden_size=hidden_size, depth=depth, num_heads=num_heads)

    def factory(**arguments: Any) -> QuantGPT:
        return QuantGPT(**{**SIZES[name], **arguments})

    factory.__name__ = factory.__qualname__ = f"quant_{name}"
    factory.__doc__ = f"A QuantGPT {hidden_size} wide, with {depth} layers and {num_heads} heads."
    return factory


quant_gpt2_micro = _size("gpt2_micro", 768, 4, 4)
quant_gpt2_small = _size("gpt2_small", 768, 12, 12)
quant_gpt2_medium = _size("gpt2_medium", 1024, 24, 8)
quant_gpt2_large = _size("gpt2_large", 1536, 36, 12)
quant_gpt2_xl = _size("gpt2_xl", 1600, 48, 16)
quant_gpt2_2B = _size("gpt2_2B", 2048, 40, 16)
quant_gpt2_3B = _size("gpt2_3B", 2304, 48, 16)
quant_gpt2_4B = _size("gpt2_4B", 2304, 64, 16)
quant_gpt2_6B = _size("gpt2_6B", 4096, 30, 16)
quant_gpt2_8B = _size("gpt2_8B", 3072, 72, 24)
quant_gpt2_12B = _size("gpt2_12B", 4096, 60, 16)
quant_gpt2_15B = _size("gpt2_15B", 4096, 78, 16)
quant_gpt2_18B = _size("gpt2_18B", 4096, 90, 16)
quant_gpt2_20B = _size("gpt2_20B", 8192, 25, 16)
quant_gpt2_24B = _size("gpt2_24B", 8192, 30, 16)
quant_gpt2_28B = _size("gpt2_28B", 8192, 35, 16)
quant_gpt2_32B = _size("gpt2_32B", 8192, 40, 16)
quant_gpt2_36B = _size("gpt2_36B", 8192, 45, 16)
quant_gpt2_40B = _size("gpt2_40B", 8192, 50, 16)
quant_gpt3 = _size("gpt3", 12288, 96, 96)
