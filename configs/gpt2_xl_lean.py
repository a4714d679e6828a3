"""GPT-2 XL (1.6 billion parameters) on one small GPU, with all memory-saving settings: see docs/memory.md."""

from .gpu.gpt2_small import *

BATCH_SIZE = 4
SAVED_ACTIVATIONS = "int8"
STEP_IN_BACKWARD = True

model = dict(model, hidden_size=1600, depth=48, num_heads=25, checkpoint=True)
optimizer = dict(optimizer, type="AdamW4bit", lr=1e-4)
gradient_accumulation = 1
clip_grad_norm = 0  # with clipping, STEP_IN_BACKWARD would need two backward passes
