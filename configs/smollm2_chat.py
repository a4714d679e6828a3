"""Teach SmolLM2-135M-Instruct eight made-up facts from chats, in a few minutes on a CPU.

It validates on other wordings of the same questions. For your own chats, set DATA, and VAL_DATA or None.
"""

from pathlib import Path

_EXAMPLES = Path(__file__).resolve().parents[1] / "examples"

INIT_FROM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = str(_EXAMPLES / "facts.jsonl")
VAL_DATA = str(_EXAMPLES / "facts_reworded.jsonl")
BATCH_SIZE = 1
SEQ_LENGTH = 256
NUM_EPOCHS = 6
LEARNING_RATE = 3e-4
WARMUP_RATIO = 0.1
LR_DECAY = "linear"

model = dict(type="TransformersLM", dtype="bf16")
optimizer = dict(type="AdamW", lr=LEARNING_RATE, weight_decay=0.0)
clip_grad_norm = 1.0
