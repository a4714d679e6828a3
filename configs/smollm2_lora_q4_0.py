"""Adapters on SmolLM2-135M-Instruct, trained inside llama.cpp's `q4_0` rounding. See docs/adapters.md.

`llm-quant export RUN model.gguf --format gguf` then writes the very weights that the run multiplied by.
"""

from llm_quant.models import TransformersLM

INIT_FROM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 4
SEQ_LENGTH = 512
NUM_EPOCHS = 1
WARMUP_RATIO = 0.05

model = dict(type=TransformersLM, dtype="bf16")
lora = dict(rank=16, alpha=32)
quantization = dict(decoder="q4_0", embed="q8_0", head="q8_0")
optimizer = dict(type="AdamW", lr=1e-3, weight_decay=0.0)
clip_grad_norm = 1.0
