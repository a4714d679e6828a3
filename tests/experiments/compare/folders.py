"""Run folders written by hand, with known losses. test_trained.py holds them to what training writes."""

import json
import math
import random
from pathlib import Path

from llm_quant.cli.main import main

PARAMS = 1000
SEEDS = (1, 2, 3)
# What each seed does to every variant's loss. It is larger than most gaps, as in real runs.
LUCK = {1: 0.0, 2: 0.1, 3: -0.1}


def config(seed=1, dtype="fp32", recipe=None, native=True, device="Chip", steps=50, data="d1", lr=0.01):
    dtypes = {f"model.{part}_dtype": dtype for part in ("embed", "decoder", "layernorm", "head")}
    return {
        "run_folder_format": 2,
        "settings": {},
        "validation": {"windows": 80, "length": 16},
        "earlier_stages": [],
        "model": {"checkpoint": False},
        "params": PARAMS,
        "precision": [
            {"component": "embed", "stored": dtype, "recipe": None, "native": True},
            {"component": "decoder", "stored": dtype, "recipe": recipe, "native": native},
        ],
        "seq_length": 16,
        "global_batch": 4,
        "schedule": {"steps": steps, "warmup_steps": 0},
        "layout": {"summary": "one process", "world_size": 1},
        "compile": False,
        "data": {"source": f"{data}.txt", "tokenizer": "bytes"},
        "devices": [{"type": "cuda", "name": device}],
        "identity": {
            **dtypes,
            "quantization": {"decoder": {"name": recipe}} if recipe else {},
            "optimizer.lr": lr,
            "SEED": seed,
            "SEQ_LENGTH": 16,
            "the global batch": 4,
            "TOKENIZER": "t1",
            "DATA": data,
        },
    }


def write_run(path, loss=2.0, status="finished", speed=1000, memory=2**30, state=16, **settings):
    path, record = Path(path), config(**settings)
    path.mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(record))
    planned = record["schedule"]["steps"]
    steps = planned if status == "finished" else planned // 2
    noise = random.Random(record["identity"]["SEED"])
    rows = [
        {"step": step, "loss": loss + 3 * math.exp(-6 * step / planned) + noise.gauss(0, 0.05)}
        for step in range(1, steps + 1)
    ]
    rows[-1]["val_loss"] = loss
    if settings.get("recipe"):
        rows[-1] |= {"diagnostics/decoder/weights_snr_db": 38.25, "diagnostics/embed/updates_lost": 0.5}
    if status == "diverged":
        rows[-2]["loss"], rows[-1]["loss"] = 1e4, "nan"
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if status is not None:
        costs = dict(tokens_per_sec=speed, tflops=speed / 1e4, peak_memory_bytes=memory)
        summary = dict(status=status, steps=steps, val_loss=loss, state_bytes=state * PARAMS, **costs)
        (path / "summary.json").write_text(json.dumps(summary))
    return path


def write_variant(root, name, gaps=(0, 0, 0), **options):
    """One run for each gap, with seeds from 1."""
    return [
        write_run(Path(root, f"{name}-seed{seed}"), 2 + LUCK[seed] + gap, seed=seed, **options)
        for seed, gap in enumerate(gaps, 1)
    ]


def write_sweep(root):
    write_variant(root, "fp32")
    write_variant(root, "bf16", (0.001, -0.001, 0.0), dtype="bf16", speed=2000, memory=2**29, state=8)
    write_variant(root, "int8", (0.01, 0.011, 0.012), dtype="bf16", recipe="int8", speed=3000, state=8)
    write_variant(root, "fp4", (0.1, 0.11, 0.12), dtype="bf16", recipe="mxfp4", native=False, speed=9000)
    return root


def edit(path, **changes):
    """Change keys of a JSON file. None removes one."""
    content = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def command(*arguments):
    return main(["compare", *map(str, arguments)])
