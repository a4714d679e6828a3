"""NVIDIA's whole NVFP4 set-up (arXiv 2509.25149), at GPT-2 small's size.

The embedding, the head and the last 15% of the blocks stay in bf16, and the optimizer works in fp32. For
the last 15% of the steps, everything runs in bf16.
"""

from .gpt2_small_bf16 import *

model = dict(model, depth=12)
_in_bf16 = range(round(0.85 * model["depth"]), model["depth"])

WEIGHT_UPDATE = "master"
quantization = {"decoder": "nvfp4", **{f"blocks.{block}": None for block in _in_bf16}}
quantization_schedule = {0.85: None}
