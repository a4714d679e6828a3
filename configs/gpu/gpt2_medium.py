"""GPT-2 medium, with OpenAI's 16 heads. Tokens a step and tokens a parameter are gpt2_small.py's."""

from .gpt2_small import *

BATCH_SIZE = 16
MAX_STEPS = 54_000

model = dict(model, hidden_size=1024, depth=24, num_heads=16)
optimizer = dict(optimizer, lr=3e-4)
gradient_accumulation = 8
