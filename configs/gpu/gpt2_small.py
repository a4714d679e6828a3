"""GPT-2 small in bf16 for one large GPU: 131,072 tokens a step, and 20 tokens a parameter in all.

With less memory, halve BATCH_SIZE and double gradient_accumulation.
"""

BATCH_SIZE = 32
SEQ_LENGTH = 1024
VOCAB_SIZE = 50304  # GPT-2's 50,257, padded to a multiple of 128 for the matmuls
MAX_STEPS = 19_000
WARMUP_RATIO = 0.04
EVAL_STEPS = 500
DECAY_VECTORS = False
COMPILE = True

model = dict(
    type="QuantGPT",
    hidden_size=768,
    depth=12,
    num_heads=12,
    vocab_size=VOCAB_SIZE,
    max_position_embeddings=SEQ_LENGTH,
    activation="gelu_tanh",
    dtype="bf16",
    dropout=0.0,
    embedding_dropout=0.0,
    attention_dropout=0.0,
)
optimizer = dict(type="AdamW", lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1)
gradient_accumulation = 4
clip_grad_norm = 1.0
