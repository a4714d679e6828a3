"""A small GPT in fp32, under DDP. PEER names one of the hooks in peers.py."""

from benchmarks.traffic.peers import PeerHook

TOKENIZER = "bytes"
DATA = None
PEER = None
SEQ_LENGTH = 32
BATCH_SIZE = 16
MAX_STEPS = 500
WARMUP_STEPS = 50
LR_DECAY = "linear"
EVAL_BATCHES = 64
DIAGNOSTICS_STEPS = 0

model = dict(
    type="QuantGPT",
    hidden_size=64,
    depth=2,
    num_heads=2,
    vocab_size=256,
    max_position_embeddings=SEQ_LENGTH,
    dropout=0.0,
    embedding_dropout=0.0,
    attention_dropout=0.0,
)
optimizer = dict(type="AdamW", lr=2e-3, betas=(0.9, 0.95), weight_decay=0.1)
clip_grad_norm = 1.0
hooks = [PeerHook(PEER)] if PEER else []
