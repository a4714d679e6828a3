"""Will it hold at scale? Three precisions, at two widths and three lengths. It downloads nothing.

llm-quant sweep configs/sweeps/ladder.py --set DATA=corpus.jsonl --out runs/ladder
llm-quant compare runs/ladder --html ladder.html

For your own model, change `base` and the two scales. Each scale needs the baseline.
"""

base = "../gpt_tiny.py"
settings = {"model.depth": 2}

axes = {
    "precision": {"bf16": {}, "fp8": {"quantization": "fp8"}, "nvfp4": {"quantization": "nvfp4"}},
    "model.hidden_size": {"narrow": 32, "wide": 64},
    "MAX_STEPS": {"short": 250, "medium": 500, "long": 1000},
    "SEED": [1, 2, 3],
}
