"""The model of precision.py: small enough that a laptop trains it for as long as a verdict takes."""

TOKENIZER = "bytes"
BATCH_SIZE = 16
SEQ_LENGTH = 64
MAX_STEPS = 1000
WARMUP_STEPS = MAX_STEPS // 10
LR_DECAY = "linear"
EVAL_STEPS = max(MAX_STEPS // 4, 1)
EVAL_BATCHES = 32
DIAGNOSTICS_STEPS = EVAL_STEPS

model = dict(
    type="QuantGPT",
    hidden_size=128,
    depth=2,
    num_heads=4,
    vocab_size=256,
    max_position_embeddings=SEQ_LENGTH,
    dropout=0.0,
    embedding_dropout=0.0,
    attention_dropout=0.0,
)
optimizer = dict(type="AdamW", lr=3e-3, betas=(0.9, 0.95))
clip_grad_norm = 1.0
