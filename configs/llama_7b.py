"""Llama 2 7B's shape with all weights trained, in 16 GiB and with no offloading: see docs/stored-weights.md.

As it stands, it starts from the seed and reads bytes. To tune the real weights on their own tokens, add

    --set INIT_FROM=meta-llama/Llama-2-7b-hf --set TOKENIZER=None --set DATA=corpus.jsonl
"""

TOKENIZER = "bytes"
BATCH_SIZE = 1
SEQ_LENGTH = 2048
MAX_STEPS = 1000
WARMUP_RATIO = 0.03
EVAL_BATCHES = 4

STORED_WEIGHTS = "int8"
STEP_IN_BACKWARD = True

model = dict(type="quant_llama_7B", dtype="bf16", checkpoint=True)
optimizer = dict(type="AdamW4bit", lr=2e-5, betas=(0.9, 0.95), weight_decay=0.0)
clip_grad_norm = 0  # with clipping, STEP_IN_BACKWARD would need two backward passes
