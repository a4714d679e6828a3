"""Whether a long run slows or grows: the figures in docs/data.md.

python benchmarks/long_run.py [--steps 100000]

Trains a tiny model, so that a step is mostly the trainer's own work, with the default hooks, W&B offline,
validation and checkpoints. Then it resumes the run for one more step.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from llm_quant.experiments.markdown import print_table

PARTS = 5
TINY = ("BATCH_SIZE=1", "SEQ_LENGTH=16", "model.hidden_size=16", "model.depth=1", "model.num_heads=1")
OFTEN = ("WARMUP_STEPS=10", "EVAL_STEPS=1000", "EVAL_BATCHES=2", "SAVE_STEPS=1000")


def train(folder: Path, steps: int) -> psutil.Popen:
    settings = (f"--set={each}" for each in (*TINY, *OFTEN, f"MAX_STEPS={steps}"))
    command = [sys.executable, "-m", "llm_quant", "train", f"--out={folder}", *settings]
    env = {**os.environ, "WANDB_MODE": "offline", "OMP_NUM_THREADS": "1"}
    return psutil.Popen(command, env=env, stdout=sys.stderr)


def succeed(process: psutil.Popen) -> None:
    if code := process.wait():
        sys.exit(f"`train` exited with code {code}.")


def watch(process: psutil.Popen, metrics: Path, parts: list[range]) -> list[tuple[float, float]]:
    """Return the resident MiB of the trainer and of W&B's process, as last seen in each part of the run."""
    seen: dict[range, tuple[float, float]] = {}
    steps = offset = 0
    while process.poll() is None:
        time.sleep(0.5)
        try:
            with metrics.open("rb") as file:
                file.seek(offset)
                steps, offset = steps + file.read().count(b"\n"), file.tell()
            ours = process.memory_info().rss
            theirs = sum(child.memory_info().rss for child in process.children(recursive=True))
        except (FileNotFoundError, psutil.NoSuchProcess):  # not started yet, or ending
            continue
        seen.update({part: (ours / 2**20, theirs / 2**20) for part in parts if steps in part})
    succeed(process)
    return [seen[part] for part in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000, help="5,000 or more")
    steps = parser.parse_args().steps
    if steps < 5000:
        parser.error("a part of the run must last long enough to be seen: give --steps 5000 or more")
    parts = [range(steps * index // PARTS, steps * (index + 1) // PARTS) for index in range(PARTS)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        memory = watch(train(folder, steps), folder / "metrics.jsonl", parts)
        with (folder / "metrics.jsonl").open() as file:
            seconds = [json.loads(line)["step_time_s"] for line in file]
        # A busy host moves the median. Work that grows with the steps would slow the fastest ones too.
        rows = []
        for part, resident in zip(parts, memory, strict=True):
            ms = [1000 * each for each in statistics.quantiles(seconds[part.start : part.stop], n=100)]
            sizes = [f"{each:.0f} MiB" for each in resident]
            rows.append([f"to {part.stop:,}", f"{ms[49]:.1f} ms", f"{ms[0]:.1f} ms", *sizes])
        print_table(["steps", "median step", "fastest 1%", "trainer", "W&B"], rows)
        began = time.perf_counter()
        succeed(train(folder, steps + 1))
        took, summary = time.perf_counter() - began, json.loads((folder / "summary.json").read_text())
        print(f"\nA resume for one step: {took:.1f} s, peak {summary['peak_memory_bytes'] / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
