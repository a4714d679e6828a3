"""`llm-quant plan` against the peak memory of real runs, of 3 steps each.

python benchmarks/memory.py [--only WORDS]...

On a CPU the peak is the resident set, so the error is also given without the part that an idle run takes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from llm_quant.config import load_config
from llm_quant.experiments.markdown import print_table
from llm_quant.experiments.plan.estimate import Planner, check_without_data
from llm_quant.launcher.ports import reserved_port

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
SHORT = "DATA=None TOKENIZER=bytes MAX_STEPS=3 EVAL_BATCHES=1"
NO_DROPOUT = "model.dropout=0.0 model.attention_dropout=0.0 model.embedding_dropout=0.0"
# WIDE's memory is mostly state, and LONG's mostly activations.
WIDE = "model.depth=4 SEQ_LENGTH=64 model.checkpoint=False"
LONG = "model.depth=6 model.hidden_size=256 model.num_heads=4 VOCAB_SIZE=512 model.checkpoint=False"
LLAMA = "model.type=quant_llama_135M model.depth=8 SEQ_LENGTH=1024"
WIDE_LLAMA = "model.type=quant_llama_1B model.depth=2 model.vocab_size=32000 SEQ_LENGTH=1024"
UNSAVED = "STORED_WEIGHTS=None STEP_IN_BACKWARD=False optimizer.type=AdamW model.checkpoint=False"


class Case(NamedTuple):
    name: str
    overrides: str
    config: str = "megatron_gpt"
    ranks: int = 1
    was_fitted: bool = False  # whether the estimate's constants were chosen with this run in view


IDLE = Case("idle", "model.depth=1 model.hidden_size=64 VOCAB_SIZE=256 SEQ_LENGTH=32")
CASES = (
    Case("wide, fp32", WIDE, was_fitted=True),
    Case("wide, ZeRO 3", f"{WIDE} zero.stage=3", ranks=2, was_fitted=True),
    Case("wide, tensor 2", f"{WIDE} parallel.tensor=2", ranks=2),
    Case("long, fp32", f"{LONG} SEQ_LENGTH=256 BATCH_SIZE=16 {NO_DROPOUT}", was_fitted=True),
    Case("long, bf16, int8, dropout", f"{LONG} BATCH_SIZE=8 model.dtype=bf16 quantization=int8"),
    Case(
        "wide, bf16, master weights, accumulation 2",
        f"{WIDE} model.depth=2 model.dtype=bf16 WEIGHT_UPDATE=master gradient_accumulation=2",
    ),
    Case("Megatron GPT, full size", ""),
    Case("GPT-2 small, bf16, compiled", "", "gpt2_small_bf16"),
    Case("GPT-2 small, int8, compiled", "", "gpt2_small_int8"),
    Case(
        "GPT-2 small, fp16, batch 1", "BATCH_SIZE=1 COMPILE=False fp16.initial_scale=256", "gpt2_small_fp16"
    ),
    Case(
        "GPT-2 small, bf16, 8-bit Adam, accumulation 2",
        "BATCH_SIZE=2 gradient_accumulation=2 optimizer.type=AdamW8bit COMPILE=False",
        "gpt2_small_bf16",
    ),
    Case(
        "GPT-2 small, bf16, pipeline 2",
        "parallel.pipeline=2 NUM_MICRO_BATCHES=4 COMPILE=False",
        "gpt2_small_bf16",
        ranks=2,
    ),
    Case(
        "GPT-2 small, bf16, ZeRO 2",
        "zero.stage=2 BATCH_SIZE=1 COMPILE=False",
        "gpt2_small_bf16",
        ranks=2,
        was_fitted=True,
    ),
    Case("OPT-125M, batch 1", "BATCH_SIZE=1 gradient_accumulation=1", "opt_125m"),
    Case(
        "GPT-NeoX, batch 2", "BATCH_SIZE=2 COMPILE=False fp16.initial_scale=256", "neox_mup", was_fitted=True
    ),
    Case("Llama, bf16", f"{LLAMA} {UNSAVED}", "llama_7b"),
    Case("Llama, int8 weights, Muon in backward", f"{LLAMA} optimizer.type=Muon4bit", "llama_7b"),
    Case("Llama, wide, int8 weights", WIDE_LLAMA, "llama_7b"),
    Case("Llama, wide, adapters on 4 bits", WIDE_LLAMA, "llama_7b_lora", was_fitted=True),
)


def measure(config: Path, overrides: list[str], ranks: int) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as log,
        reserved_port() as port,
    ):
        command = [sys.executable, "-m", "llm_quant", "train", f"--config={config}", f"--out={folder}/run"]
        command += [
            f"--port={port}",
            f"--world_size={ranks}",
            *(f"--set={each}" for each in overrides),
        ]
        options: dict[str, Any] = dict(env={**os.environ, "WANDB_MODE": "offline"}, stdout=log, stderr=log)
        processes = [subprocess.Popen([*command, f"--rank={rank}"], **options) for rank in range(ranks)]
        if set(map(subprocess.Popen.wait, processes)) != {0}:
            log.seek(0)
            sys.exit(log.read())
        return json.loads(Path(folder, "run", "summary.json").read_text())


def compare(case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
    """Plan the case and train it. Return the plan and the run's summary."""
    config, overrides = CONFIGS / f"{case.config}.py", f"{SHORT} {case.overrides}".split()
    setup = check_without_data(load_config(config, overrides), case.ranks)
    return Planner(setup).summary(), measure(config, overrides, case.ranks)


def row(case: Case, idle_bytes: int) -> list[str]:
    plan, summary = compare(case)
    planned, measured = plan["peak_memory_bytes"], summary["peak_memory_bytes"]
    state = f"{summary['state_bytes'] / 2**20:,.0f}"
    if abs(plan["state_bytes"] / summary["state_bytes"] - 1) > 1e-3:
        state += f" (planned {plan['state_bytes'] / 2**20:,.0f})"
    sizes = [f"{each / 2**20:,.0f}" for each in (measured, planned)]
    errors = [f"{(planned - measured) / each:+.1%}" for each in (measured, measured - idle_bytes)]
    return [case.name, "yes" if case.was_fitted else "no", state, *sizes, *errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", action="append", metavar="WORDS", help="run the cases with these in the name"
    )
    only = parser.parse_args().only or [""]
    if not (cases := [case for case in CASES if any(words in case.name for words in only)]):
        parser.error(f"the cases are: {'; '.join(case.name for case in CASES)}")
    idle = compare(IDLE)[1]["peak_memory_bytes"]
    print(f"An idle run takes {idle / 2**20:,.0f} MiB.\n")
    titles = ["run", "fitted", "state, MiB", "measured peak, MiB", "planned, MiB"]
    titles += ["error", "without the idle part"]
    print_table(titles, (row(case, idle) for case in cases), text_columns=(0, 1))


if __name__ == "__main__":
    main()
