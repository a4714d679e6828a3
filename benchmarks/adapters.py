"""Adapters merged into a `q4_0` GGUF file, scored by llama.cpp: the table in docs/adapters.md.

python benchmarks/adapters.py --data FILE --out DIR [--rows ...] [--set KEY=VALUE ...]

It needs `llama-perplexity` on PATH, and plain text, whose last twentieth is held out. Each row is kept in DIR
and made only once. The table has every row that is there.
"""

import argparse
import dataclasses
import json
import math
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from llm_quant.checkpoints.export import export
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.source import Pretrained
from llm_quant.config import load_config
from llm_quant.experiments.markdown import print_table
from llm_quant.inference.load import load_model
from llm_quant.runs.folder import write_json

CONFIG = Path(__file__).parents[1] / "configs/smollm2_lora_q4_0.py"
# Each row's overrides. A run that had no recipe is rounded when it is exported, as PEFT's users must.
ROWS = {
    "inside": [],
    "afterwards": ["quantization=None"],
    "stored": ["quantization=q4_0", "STORED_WEIGHTS=q4_0"],
}


def measure(row: str, arguments: argparse.Namespace) -> dict[str, float]:
    out, run = arguments.out, arguments.out / row
    settings = [f"DATA={out / 'train.txt'}", f"VAL_DATA={out / 'held_out.txt'}", *arguments.set, *ROWS[row]]
    train = [sys.executable, "-m", "llm_quant", "train", f"--config={CONFIG}", f"--out={run}"]
    subprocess.run([*train, *(f"--set={each}" for each in settings)], check=True, stdout=sys.stderr)
    source, file = open_pretrained(str(run)), out / f"{row}.gguf"
    assert source.adapted is not None
    recipes = source.quantization or load_config(CONFIG).quantization
    file.unlink(missing_ok=True)
    export(dataclasses.replace(source, quantization=recipes), file, format="gguf")
    text = out / "held_out.txt"
    return {
        "before": our_loss(source.adapted.base, text, arguments.chunks),
        "trained": our_loss(source, text, arguments.chunks),
        "served": their_loss(file, text, source.window, arguments.chunks),
    }


@torch.no_grad()
def our_loss(source: Pretrained, text: Path, chunks: int) -> float:
    """Score the model as it trained, on the tokens that llama.cpp scores: each chunk's second half."""
    model, tokenizer, half = load_model(source, as_trained=True), source.tokenizer(), source.window // 2
    ids = torch.tensor([*tokenizer.start_ids, *tokenizer.encode(text.read_text("utf-8"))])
    ids = ids[: chunks * source.window].view(chunks, -1).to(next(model.parameters()).device)
    ids[:, : len(tokenizer.start_ids)] = ids.new_tensor(tokenizer.start_ids)
    logits = model(ids)[:, half:-1]
    return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, half + 1 :].flatten()).item()


def their_loss(file: Path, text: Path, window: int, chunks: int) -> float:
    options = ["-c", window, "-b", window, "--chunks", chunks, "-t", torch.get_num_threads(), "--no-escape"]
    command = [str(word) for word in ("llama-perplexity", "-m", file, "-f", text, *options)]
    for _ in range(3):  # on a busy core, it may exit before it has printed its last lines
        output = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if found := re.search(r"Final estimate: PPL = (\S+) ", output.stdout + output.stderr):
            return math.log(float(found[1]))
    sys.exit(f"{output.stderr[-2000:]}\nllama-perplexity gave no result.")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--chunks", type=int, default=8, help="of held-out text, each SEQ_LENGTH long")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args(words)
    arguments.out.mkdir(parents=True, exist_ok=True)
    text = arguments.data.read_text("utf-8")
    cut = len(text) * 19 // 20
    for name, part in (("train.txt", text[:cut]), ("held_out.txt", text[cut:])):
        (arguments.out / name).write_text(part, "utf-8")
    table: list[list[Any]] = []
    for row in ROWS:
        if not (file := arguments.out / f"{row}.json").exists() and row in arguments.rows:
            write_json(file, measure(row, arguments))
        if file.exists():
            before, trained, served = json.loads(file.read_bytes()).values()
            table.append(
                [row, f"{before:.4f}", f"{trained:.4f}", f"{served:.4f}", f"{served - trained:+.4f}"]
            )
    print_table(["rounding", "before tuning", "as trained", "llama.cpp", "difference"], table)


if __name__ == "__main__":
    main()
