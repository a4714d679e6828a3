"""Shapes by name: titans' GPT-2s, and published Llamas.

Some of titans' differ from OpenAI's: medium has 8 heads, large is 1536 wide, xl has 16 heads.
"""

from collections.abc import Callable
from typing import Any

from llm_quant.models.gpt.model import QuantGPT

SIZES: dict[str, dict[str, int]] = {}  # titans', by its names
NAMED: dict[str, dict[str, Any]] = {}  # the arguments of each, by its name in `model.type`
_LLAMA_BLOCK = dict(
    norm="rms",
    gated_mlp=True,
    activation="silu",
    rotary_pct=1.0,
    bias=False,
    dropout=0.0,
    embedding_dropout=0.0,
    attention_dropout=0.0,
)


def _named(name: str, **own: Any) -> Callable[..., QuantGPT]:
    def factory(**arguments: Any) -> QuantGPT:
        return QuantGPT(**{**own, **arguments})

    factory.__name__ = factory.__qualname__ = f"quant_{name}"
    factory.__doc__ = "A QuantGPT {hidden_size} wide, with {depth} layers and {num_heads} heads.".format(
        **own
    )
    NAMED[factory.__name__] = own
    return factory


def _size(name: str, hidden_size: int, depth: int, num_heads: int) -> Callable[..., QuantGPT]:
    SIZES[name] = dict(hidden_size=hidden_size, depth=depth, num_heads=num_heads)
    return _named(name, **SIZES[name])


def _llama(
    name: str, width: int, depth: int, heads: int, kv_heads: int | None, mlp_size: int, **family: Any
) -> Callable[..., QuantGPT]:
    shape = dict(hidden_size=width, depth=depth, num_heads=heads, num_kv_heads=kv_heads)
    return _named(f"llama_{name}", **shape, mlp_ratio=mlp_size / width, **_LLAMA_BLOCK, **family)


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

_SMOLLM2 = dict(vocab_size=49152, max_position_embeddings=8192, rotary_base=100_000.0)
_LLAMA_2 = dict(vocab_size=32000, max_position_embeddings=4096)
_LLAMA_3 = dict(vocab_size=128256, max_position_embeddings=8192, rotary_base=500_000.0)

quant_llama_135M = _llama("135M", 576, 30, 9, 3, 1536, **_SMOLLM2)
quant_llama_360M = _llama("360M", 960, 32, 15, 5, 2560, **_SMOLLM2)
# These two are Llama 3.2's shapes, without the rotary scaling that gives it longer sequences.
quant_llama_1B = _llama("1B", 2048, 16, 32, 8, 8192, **_LLAMA_3)
quant_llama_3B = _llama("3B", 3072, 28, 24, 8, 8192, **_LLAMA_3)
quant_llama_7B = _llama("7B", 4096, 32, 32, None, 11008, **_LLAMA_2, tie_embeddings=False)
quant_llama_8B = _llama("8B", 4096, 32, 32, 8, 14336, **_LLAMA_3, tie_embeddings=False)
