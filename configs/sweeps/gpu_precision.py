"""Which precision should I use on a GPU? GPT-2 small in four precisions, on three seeds of 262M tokens.

llm-quant sweep configs/sweeps/gpu_precision.py --set DATA=corpus.jsonl --out runs/gpu
llm-quant compare runs/gpu

It downloads GPT-2's tokenizer. fp8 is native from Ada on (L40S, H100), and emulated on older GPUs.
"""

base = "../gpu/gpt2_small.py"
settings = {"MAX_STEPS": 2000}

axes = {
    "precision": {
        "bf16": {},
        "int8": {"quantization.decoder": "int8"},
        "fp8": {"quantization.decoder": "fp8"},
        "fp8_rowwise": {"quantization.decoder": "fp8_rowwise"},
    },
    "SEED": [1, 2, 3],
}
