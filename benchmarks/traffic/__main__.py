"""Bytes, time and loss for each way to send gradients, between network namespaces. It needs root.

python -m benchmarks.traffic [--out DIR] [--only link|loss]

Running it again trains only the losses that are unfinished.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from llm_quant.experiments.compare.intervals import paired_gap
from llm_quant.experiments.markdown import print_table
from logging_hooks import read_metrics
from tests.network import can_make_networks, run_on_network, train_and_count

PLAIN, FEEDBACK = "fp32", "int4 with error feedback"
CONTENDERS = {
    PLAIN: [],
    **{name: [f"communication.gradients={name}"] for name in ("bf16", "fp8", "int8", "int4")},
    "PyTorch's bf16 hook": ["PEER=bf16"],
    "PyTorch's PowerSGD hook": ["PEER=powersgd"],
    FEEDBACK: ["PEER=feedback"],
}
# The contenders whose loss is measured, by number of ranks. Rounding harms most with few ranks to average.
TRAINED = {2: [name for name in CONTENDERS if name not in ("bf16", "fp8")], 4: [PLAIN, "int8", "int4"]}
GLOBAL_BATCH, SEEDS = 32, 5
TIMED = ["model.hidden_size=256", "model.depth=4", "SEQ_LENGTH=128", "BATCH_SIZE=8", "EVAL_BATCHES=1"]
WARM_UP, TIMED_STEPS = 3, 7
EXCHANGE_SHARE = 0.8


def train(
    out: Path, ranks: int, settings: list[str], bits_per_second: float | None = None
) -> list[list[int]]:
    argv = ["train", f"--config={Path(__file__).with_name('config.py')}", f"--out={out}"]
    argv += [f"--set={each}" for each in settings]
    return run_on_network(train_and_count, ranks, argv, bits_per_second=bits_per_second)


def time_steps(name: str, bits_per_second: float | None) -> tuple[float, float]:
    """Return the median seconds of a step, and the median bytes that the first rank's interface sent."""
    with tempfile.TemporaryDirectory() as folder:
        length = [f"MAX_STEPS={WARM_UP + TIMED_STEPS + 1}", "WARMUP_STEPS=0"]  # the last one validates
        counts = train(Path(folder), 2, [*TIMED, *length, *CONTENDERS[name]], bits_per_second)[0]
        seconds = [row["step_time_s"] for row in read_metrics(Path(folder, "metrics.jsonl"))]
    return statistics.median(seconds[WARM_UP:-1]), statistics.median(counts[WARM_UP:-1])


def print_link_table() -> None:
    unthrottled, size = time_steps(PLAIN, None)
    rate = 8 * size / (unthrottled * EXCHANGE_SHARE / (1 - EXCHANGE_SHARE))
    found = {name: time_steps(name, rate) for name in CONTENDERS if name != FEEDBACK}
    plain_seconds, plain_size = found[PLAIN]
    share = 1 - unthrottled / plain_seconds
    print(
        f"fp32 sends {plain_size / 2**20:.1f} MiB a step. A step takes {unthrottled:.2f} s unthrottled and "
        f"{plain_seconds:.2f} s at {rate / 1e6:.0f} Mbit/s, so the link is {share:.0%}.\n"
    )
    rows = (
        [name, f"{size / plain_size:.3f}", f"{plain_seconds / seconds:.2f} ×"]
        for name, (seconds, size) in found.items()
    )
    print_table(["gradients", "bytes", "speed"], rows)
    print(flush=True)


def losses(out: Path, name: str, ranks: int) -> dict[int, float]:
    found = {}
    for seed in range(1, SEEDS + 1):
        folder = out / f"{ranks}-ranks" / f"{name}-seed{seed}"
        train(folder, ranks, [*CONTENDERS[name], f"BATCH_SIZE={GLOBAL_BATCH // ranks}", f"SEED={seed}"])
        found[seed] = json.loads((folder / "summary.json").read_text())["val_loss"]
        print(f"{folder}: {found[seed]:.4f}", file=sys.stderr, flush=True)
    return found


def print_loss_table(out: Path) -> None:
    rows = []
    for ranks, names in TRAINED.items():
        baseline = losses(out, PLAIN, ranks)
        for name in names[1:]:
            gap = paired_gap(losses(out, name, ranks), baseline)
            assert gap is not None
            rows.append([name, ranks, f"{gap.mean:+.4f}", f"{gap.low:+.4f} to {gap.high:+.4f}"])
    print_table(["gradients", "ranks", "gap to fp32", "its 95% interval"], rows, text_columns=(0, 3))
    print(f"\nfp32 ends at {statistics.fmean(baseline.values()):.3f}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        f"python -m {__package__}", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("runs/traffic"))
    parser.add_argument("--only", choices=("link", "loss"))
    arguments = parser.parse_args()
    if not can_make_networks():
        parser.exit(2, "A network namespace cannot be made here. Run this as root, with iproute2.\n")
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    if arguments.only != "loss":
        print_link_table()
    if arguments.only != "link":
        print_loss_table(arguments.out)


if __name__ == "__main__":
    main()
