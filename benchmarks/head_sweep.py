"""What an int8 head costs in loss. A byte vocabulary would hide it, so this uses GPT-2's.

llm-quant sweep benchmarks/head_sweep.py --out runs/head
llm-quant compare runs/head --baseline bf16
"""

base = "../configs/gpt2_small_bf16.py"

_small = {
    "DATA": None,
    "SEQ_LENGTH": 128,
    "MAX_STEPS": 400,
    "WARMUP_STEPS": 40,
    "DIAGNOSTICS_STEPS": 0,
    "optimizer.type": "AdamW",
    "optimizer.lr": 2e-3,
    "model.depth": 2,
    "model.hidden_size": 128,
    "model.num_heads": 4,
}
axes = {
    "head": {
        "bf16": _small,
        "int8": {**_small, "quantization.head": "int8"},
    },
    "SEED": [1, 2],
}
