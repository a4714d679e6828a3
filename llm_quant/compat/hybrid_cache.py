"""transformers 4.51's `HybridCache` shifts a sliding window one token early, which changes Gemma's text."""

import contextlib
from typing import Any

import torch

from llm_quant.compat.patching import patched


def mended_hybrid_cache() -> contextlib.AbstractContextManager:
    import transformers

    if not transformers.__version__.startswith("4.51."):
        return contextlib.nullcontext()
    cache: Any = transformers.HybridCache
    stock = cache._sliding_update

    def update(
        self: Any, positions: Any, layer: int, k: Any, v: Any, keys: Any, values: Any, size: int
    ) -> Any:
        fills_window = positions[-1] == size - 1
        keys, values = (torch.where(fills_window, each.roll(1, 2), each) for each in (keys, values))
        return stock(self, positions, layer, k, v, keys, values, size)

    return patched(cache, "_sliding_update", update)
