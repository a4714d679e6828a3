"""Decode with transformers' `generate`, which knows the cache of each family, while we choose the tokens."""

from typing import Any

import torch

from llm_quant.compat.patching import patched
from llm_quant.models.protocol import Chooser


def decode(model: Any, input_ids: torch.Tensor, count: int, choose: Chooser) -> None:
    from transformers import GenerationConfig, LogitsProcessorList

    def leave_chosen(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits).scatter_(1, choose(logits)[:, None], 1)

    # Not the model's own settings, which may penalize or force tokens, or stop.
    settings = GenerationConfig(max_new_tokens=count, use_cache=True, disable_compile=True)
    settings.cache_implementation = model.generation_config.cache_implementation
    with patched(model, "generation_config", settings):
        model.generate(
            input_ids,
            settings,
            LogitsProcessorList([leave_chosen]),  # type: ignore[list-item]
            attention_mask=torch.ones_like(input_ids),
        )
