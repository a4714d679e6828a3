"""What stored weights cost in loss against bf16 weights, over paired seeds, for docs/stored-weights.md.

python -m benchmarks.stored_loss [--out DIR] [--task NAME]... [--weights NAME]... [--seeds N]
    [--set KEY=VALUE]...

Every run has 4-bit Adam and steps in backward, on the built-in corpus. The tuning downloads SmolLM2-135M.
It takes about 30 minutes of one core. Running it again does only what is unfinished.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from llm_quant.cli.arguments import add_overrides
from llm_quant.cli.main import main as llm_quant
from llm_quant.errors import Diverged
from llm_quant.experiments.compare import compare
from llm_quant.experiments.markdown import print_table

CONFIG = Path(__file__).parents[1] / "configs/gpt_tiny.py"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAN = "DATA=None optimizer.type=AdamW4bit STEP_IN_BACKWARD=True COMPILE=True EVAL_STEPS=0"
TASKS = {
    "scratch": ["model.depth=2", "EVAL_BATCHES=128"],
    "tuning": [
        "model=dict(type='quant_llama_135M', dtype='bf16')",
        *f"INIT_FROM={SMOLLM2} TOKENIZER={SMOLLM2} BATCH_SIZE=2 SEQ_LENGTH=128 EVAL_BATCHES=32".split(),
        *("MAX_STEPS=60", "optimizer.lr=2e-4", "optimizer.betas=(0.9,0.99)", "clip_grad_norm=0"),
    ],
}
SEEDS = {"scratch": 6, "tuning": 3}  # the first is cheaper, and varies more
WEIGHTS = ("int8", "int4")
TITLES = ["task", "weights", "seeds", "loss", "gap to bf16", "its 95% interval"]


def train(folder: Path, overrides: list[str]) -> None:
    torch.compiler.reset()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "train.log").open("a") as log, contextlib.redirect_stdout(log):
        code = llm_quant(
            ["train", f"--config={CONFIG}", f"--out={folder}", *(f"--set={each}" for each in overrides)]
        )
    print(f"{folder}: exit code {code}", file=sys.stderr, flush=True)
    if code not in (0, Diverged.exit_code):  # a divergence is a result
        sys.exit(code)


def rows(
    out: Path,
    tasks: Sequence[str] = tuple(TASKS),
    weights: Sequence[str] = WEIGHTS,
    seeds: int | None = None,
    overrides: Sequence[str] = (),
) -> Iterator[list[object]]:
    """Train what is missing under `out`, and yield the table's rows, which have the columns of `TITLES`."""
    for task in tasks:
        for seed in range(1, (seeds or SEEDS[task]) + 1):
            for name in ("bf16", *weights):
                own = [f"SEED={seed}", f"STORED_WEIGHTS={None if name == 'bf16' else name}"]
                train(out / task / f"{name}-seed{seed}", [*LEAN.split(), *TASKS[task], *own, *overrides])
        comparison = compare(out / task, baseline="bf16")
        for name in ("bf16", *weights):
            result = comparison[name]
            gap = result.gap if name != "bf16" else None
            interval = f"{gap.low:+.3f} to {gap.high:+.3f}" if gap and gap.pairs > 1 else ""
            loss = "" if result.val_loss is None else f"{result.val_loss:.3f}"
            yield [
                task,
                name,
                len(result.variant.losses),
                loss,
                f"{gap.mean:+.3f}" if gap else result.verdict,
                interval,
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/stored_loss"))
    parser.add_argument("--task", action="append", choices=TASKS)
    parser.add_argument("--weights", action="append", metavar="NAME", help="a value of STORED_WEIGHTS")
    parser.add_argument("--seeds", type=int)
    add_overrides(parser)
    given = parser.parse_args()
    found = rows(
        given.out, given.task or tuple(TASKS), given.weights or WEIGHTS, given.seeds, given.overrides
    )
    print_table(TITLES, found, text_columns=(0, 1, 5))


if __name__ == "__main__":
    main()
