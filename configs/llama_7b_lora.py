"""Adapters on Llama 2 7B's shape, whose frozen weights are stored in 4 bits, in 5 GiB: see docs/adapters.md.

As it stands, its base is random. To tune the real weights on their own tokens, add

    --set INIT_FROM=meta-llama/Llama-2-7b-hf --set TOKENIZER=None --set DATA=chats.jsonl
"""

from .llama_7b import *

STORED_WEIGHTS = "int4"
STEP_IN_BACKWARD = False  # the adapters' gradients are small

lora = dict(rank=16, alpha=32)
optimizer = dict(optimizer, type="AdamW", lr=2e-4)
clip_grad_norm = 1.0
