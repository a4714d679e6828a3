"""Kill a run again and again at random moments, then compare it with an undisturbed one.

python benchmarks/kills.py [--kills N] [--ranks N] [--seed N]

The run has dropout, fp16 loss scaling and stochastic rounding. Every other kill waits for a save to begin.
"""

import argparse
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

from llm_quant.checkpoints.stored import Checkpoint, list_checkpoints
from llm_quant.cli.main import main as llm_quant
from logging_hooks import read_metrics

STEPS_PER_KILL = 8
SETTINGS = {
    "SEQ_LENGTH": 32,
    "BATCH_SIZE": 2,
    "SAVE_STEPS": 2,
    "EVAL_STEPS": 7,
    "EVAL_BATCHES": 1,
    "model.dtype": "bf16",
    "model.decoder_dtype": "fp16",
    "model.dropout": 0.1,
    "model.attention_dropout": 0.1,
    "fp16": dict(growth_interval=5),
}
TIMED = ("step_time_s", "samples_per_sec", "tokens_per_sec", "tflops", "mfu")
AFTER_A_START = ("resumed_from", "activation_bytes", "sent_bytes")  # DDP rebuilds its buckets

# Ranks fork from a process that has done the imports, which take longer than all the steps between two kills.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["llm_quant.run_setup.run", "llm_quant.cli.train_report", "wandb"])


def rank_main(arguments: list[str], log: Path) -> None:
    os.environ["WANDB_MODE"] = "disabled"
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(llm_quant(arguments))


def start(out: Path, steps: int, ranks: int) -> list:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    overrides = [f"--set={key}={value}" for key, value in {**SETTINGS, "MAX_STEPS": steps}.items()]
    common = [
        "train",
        f"--out={out}",
        *overrides,
        "--host=127.0.0.1",
        f"--port={port}",
        f"--world_size={ranks}",
    ]
    processes = [
        context.Process(target=rank_main, args=([*common, f"--rank={rank}"], out.with_suffix(".log")))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    return processes


def finish(out: Path, steps: int, ranks: int) -> tuple[list, dict]:
    """Train to the end. Return the metrics that depend on no clock, and the last checkpoint's checksums."""
    for process in start(out, steps, ranks):
        process.join()
        assert process.exitcode == 0, out.with_suffix(".log").read_text()
    rows = [
        {
            name: repr(value)
            for name, value in row.items()
            if name not in TIMED + AFTER_A_START and "memory" not in name
        }
        for row in read_metrics(out / "metrics.jsonl")
    ]
    return rows, Checkpoint(list_checkpoints(out / "checkpoints")[0]).manifest["files"]


def wait_for(condition, processes: list) -> None:
    while not condition() and all(process.is_alive() for process in processes):
        time.sleep(0.0005)


def kill_once(out: Path, steps: int, ranks: int, chance: random.Random, in_save: bool) -> bool:
    """Start or resume the run and kill it. Return whether the kill cut a save short."""

    def last_step() -> int:
        return len(read_metrics(out / "metrics.jsonl"))

    left_over = set(out.glob("checkpoints/partial*"))

    def is_saving() -> bool:
        return bool(set(out.glob("checkpoints/partial*")) - left_over)

    target = last_step() + chance.randint(1, STEPS_PER_KILL // 2)
    processes = start(out, steps, ranks)
    if not in_save and chance.random() < 0.25:
        time.sleep(chance.uniform(0, 0.5))  # while it starts, or loads its checkpoint
    else:
        wait_for(lambda: last_step() >= target, processes)
        wait_for(lambda: not in_save or is_saving(), processes)
        time.sleep(chance.uniform(0, 0.005 if in_save else 0.02))
    assert all(process.is_alive() for process in processes), out.with_suffix(".log").read_text()
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
    return is_saving()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    steps, ranks, chance = (
        (arguments.kills + 4) * STEPS_PER_KILL,
        arguments.ranks,
        random.Random(arguments.seed),
    )
    with tempfile.TemporaryDirectory() as folder:
        killed = Path(folder, "killed")
        in_saves = sum(
            kill_once(killed, steps, ranks, chance, kill % 2 == 1) for kill in range(arguments.kills)
        )
        results = finish(killed, steps, ranks), finish(Path(folder, "undisturbed"), steps, ranks)
    verdict = "the same" if results[0] == results[1] else "NOT the same"
    print(f"{arguments.kills} kills of {ranks} rank(s), {in_saves} of them with a save unfinished.")
    print(f"Metrics of {steps} steps, weights and optimizer state are {verdict} as with no kill.")
    return int(results[0] != results[1])


if __name__ == "__main__":
    sys.exit(main())
