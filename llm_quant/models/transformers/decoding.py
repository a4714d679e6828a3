"""Decode with transformers' `generate`, which knows the cache of each family, while we choose the tokens."""

from typing import Any

import torch

from llm_quant.compat.hybrid_cache import mended_hybrid_cache
from llm_quant.compat.patching import patched
from llm_quant.models.protocol import Chooser


def decode(model: Any, input_ids: torch.Tensor, count: int, choose: Chooser) -> None:
    # In transformers 4, Mamba's cache is wrong after a prompt that is shorter than its convolution.
    while count and input_ids.shape[1] < getattr(model.config, "conv_kernel", 0):
        input_ids, count = _generate(model, input_ids, 1, choose), count - 1
    if count:
        _generate(model, input_ids, count, choose)


def _generate(model: Any, input_ids: torch.Tensor, count: int, choose: Chooser) -> torch.Tensor:
    from transformers import GenerationConfig, LogitsProcessorList

    def leave_chosen(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits).scatter_(1, choose(logits)[:, None], 1)

    # Not the model's own settings, which may penalize or force tokens, or stop.
    settings = GenerationConfig(max_new_tokens=count, use_cache=True, disable_compile=True)
    settings.cache_implementation = model.generation_config.cache_implementation
    processors = LogitsProcessorList([leave_chosen])
    with patched(model, "generation_config", settings), mended_hybrid_cache():
        return model.generate(input_ids, settings, processors, attention_mask=torch.ones_like(input_ids))
