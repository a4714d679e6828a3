"""Four narrow blocks on bytes, in bf16: small enough for a search or a scaling ladder on a laptop."""

TOKENIZER = "bytes"
BATCH_SIZE = 32
SEQ_LENGTH = 32
MAX_STEPS = 1000
WARMUP_RATIO = 0.05
LR_DECAY = "linear"
EVAL_STEPS = max(MAX_STEPS // 4, 1)
EVAL_BATCHES = 32
DIAGNOSTICS_STEPS = 0

model = dict(
    type="QuantGPT",
    hidden_size=64,
    depth=4,
    num_heads=2,
    vocab_size=256,
    max_position_embeddings=SEQ_LENGTH,
    dtype="bf16",
    dropout=0.0,
    embedding_dropout=0.0,
    attention_dropout=0.0,
)
optimizer = dict(type="AdamW", lr=4e-3, betas=(0.9, 0.95))
clip_grad_norm = 1.0
