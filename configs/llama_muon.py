"""A Llama-style model with Muon, sized for a CPU. It exports as a Qwen3, which is a Llama with QK-norm."""

TOKENIZER = "bytes"
BATCH_SIZE = 16
SEQ_LENGTH = 128
MAX_STEPS = 300
LEARNING_RATE = 5e-3
WARMUP_STEPS = 10
LR_DECAY = "wsd"
DECAY_RATIO = 0.5
DECAY_VECTORS = False
EVAL_BATCHES = 16
COMPILE = True

model = dict(
    type="QuantGPT",
    hidden_size=128,
    depth=2,
    num_heads=4,
    vocab_size=256,
    max_position_embeddings=SEQ_LENGTH,
    norm="rms",
    gated_mlp=True,
    activation="silu",
    mlp_ratio=2.75,  # with its three matrices, about as many weights as GPT-2's two
    num_kv_heads=2,
    qk_norm=True,
    rotary_pct=1.0,
    bias=False,
    dtype="bf16",
    dropout=0.0,
    embedding_dropout=0.0,
    attention_dropout=0.0,
)
optimizer = dict(type="Muon", lr=LEARNING_RATE, weight_decay=0.1)
clip_grad_norm = 1.0
