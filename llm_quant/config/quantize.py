"""How `llm-quant quantize` distils. It adds the model, the text and the length, and then your --set."""

LEARNING_RATE = 2.5e-4  # of the scales, as a share of their size. It is halved for each bit above 4
WARMUP_RATIO = 0.05
LR_DECAY = "linear"
FREEZE = ["matrices", "embed", "head", "layernorm"]
EVAL_BATCHES = 2
SAVE_STEPS = 100
KEEP_CHECKPOINTS = 1
DIAGNOSTICS_STEPS = 0

optimizer = dict(type="AdamW", lr=LEARNING_RATE, weight_decay=0.0)
