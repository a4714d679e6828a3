"""Will it hold at scale? nvfp4 against bf16, at two widths and two lengths. It downloads nothing.

llm-quant sweep configs/sweeps/ladder.py --set DATA=corpus.jsonl --out runs/ladder
llm-quant compare runs/ladder --html ladder.html

For your own model, change `base` and the two scales. Each scale needs the baseline. Keep the runs long
enough to settle: at 500 steps, this model's gaps are all noise.
"""

base = "../gpt_tiny.py"
settings = {"model.depth": 2}

axes = {
    "precision": {"bf16": {}, "nvfp4": {"quantization": "nvfp4"}},
    "model.hidden_size": {"narrow": 32, "wide": 64},
    "MAX_STEPS": {"long": 1000, "longer": 3000},
    "SEED": [1, 2, 3],
}
