"""Keep large biases from drowning attention, whose queries and keys llama.cpp rounds to fp16.

Where positions do not rotate it, a key's bias adds the same to all of a query's scores, so softmax ignores
it. Nothing holds it back in training either, and Pythia's grows until fp16 can hardly tell two keys apart.
"""

import logging

import torch

from llm_quant.errors import counted
from llm_quant.serving.gguf.architectures import Architecture
from llm_quant.serving.tensors import Entry

logger = logging.getLogger(__name__)

# Of the biases' terms in a score, which fp16 then moves by about 0.01. GPT-2 has 0.5, and Pythia-14M 140.
_LARGEST_NORM = 16


def without_idle_key_biases(entries: dict[str, Entry], architecture: Architecture) -> dict[str, Entry]:
    """Zero the unrotated part of each key bias that is too large for fp16, and warn of any that still is."""
    cleared: dict[str, Entry] = {}
    too_large = 0
    for block in range(architecture.depth):
        fused, *apart = (f"blk.{block}.attn_{part}.bias" for part in ("qkv", "q", "k"))
        if fused in entries:
            bias, order = entries[fused].read_wide().clone(), architecture.row_order(fused)
            query_rows, key_rows, _ = (torch.arange(len(bias)) if order is None else order).view(3, -1)
            idle = key_rows.view(architecture.heads, -1)[:, architecture.rotated :]
            if idle.numel() and _is_too_large(bias[query_rows], bias[key_rows], architecture):
                bias[idle] = 0
                cleared[fused] = entries[fused]._replace(read=bias.clone)
            too_large += _is_too_large(bias[query_rows], bias[key_rows], architecture)
        elif apart[0] in entries:
            query, key = (entries[name].read_wide() for name in apart)
            too_large += _is_too_large(query, key, architecture)
    if cleared:
        logger.warning(
            f"In {counted(len(cleared), 'block')}, the keys' bias is too large for llama.cpp's fp16 "
            "attention, so the part that softmax ignores is written as 0. The model computes the same."
        )
    if too_large:
        logger.warning(
            f"In {counted(too_large, 'block')}, the biases of queries and keys are so large that llama.cpp's "
            "fp16 attention may change predictions. Give it -ctk f32 -ctv f32 -fa off."
        )
    return entries | cleared


def _is_too_large(query: torch.Tensor, key: torch.Tensor, architecture: Architecture) -> bool:
    by_key = (architecture.kv_heads, -1, architecture.head_size)
    terms = query.float().view(by_key) * key.float().view(by_key) / architecture.head_size**0.5
    return bool(terms.norm(dim=-1).max() > _LARGEST_NORM)
