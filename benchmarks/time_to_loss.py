"""Tokens and seconds to one validation loss: configs/llama_muon.py against compiled transformers' GPT-2.

python -m benchmarks.time_to_loss [--data FILE]

The GPT-2 has the same width and depth, and trains with AdamW for a fixed length. Its best loss over three
learning rates is the target. Ours trains for more and more steps, at three rates too, until it is as good.
Both see the same batches, and decay their rate in the same way. The two winners then train again, one after
the other, to be timed. Compiling is not counted.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_report import peer
from llm_quant.cli.main import main as llm_quant
from llm_quant.config import load_config
from llm_quant.experiments.markdown import print_table
from llm_quant.run_setup.build.data import build_loaders, open_data
from llm_quant.run_setup.check.run import check_run
from llm_quant.runs.schedule import Schedule

CONFIG = Path(__file__).parents[1] / "configs/llama_muon.py"
PEER_STEPS, PEER_RATES = 1000, (2e-3, 4e-3, 8e-3)
OUR_STEPS, OUR_RATES = range(150, PEER_STEPS + 1, 50), (5e-3, 1e-2, 2e-2)
PEER_WARM_UP = 50
UNTIMED = 3  # steps, as in a run's summary


class Result(NamedTuple):
    loss: float
    rate: float
    steps: int
    seconds: float


def train_ours(data: str | None, steps: int, rate: float) -> Result:
    settings = [f"DATA={data}", f"MAX_STEPS={steps}", f"LEARNING_RATE={rate}", "DIAGNOSTICS_STEPS=0"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        argv = ["train", f"--config={CONFIG}", f"--out={folder}", *(f"--set={each}" for each in settings)]
        assert llm_quant(argv) == 0
        summary = json.loads(Path(folder, "summary.json").read_text())
    return reported(Result(summary["val_loss"], rate, steps, summary["step_time_s"] * steps))


def train_peer(data: str | None, rate: float) -> Result:
    config = load_config(CONFIG, [f"DATA={data}", f"MAX_STEPS={PEER_STEPS}", f"WARMUP_STEPS={PEER_WARM_UP}"])
    setup = check_run(config, 1)
    loader, validation = build_loaders(setup, open_data(setup), 0)
    torch.manual_seed(config.seed)
    model, schedule = peer.build(config.model), Schedule.of(config, loader.steps_per_epoch)
    for table in (model.transformer.wte, model.transformer.wpe):  # torch 2.5 miscompiles them for one thread
        table.forward = torch.compiler.disable(table.forward)
    compiled = torch.compile(model)
    matrices, vectors = (
        [each for each in model.parameters() if (each.dim() > 1) == kind] for kind in (True, False)
    )
    groups: list[Any] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, rate, (0.9, 0.95), weight_decay=0.1, fused=True)
    in_bf16 = functools.partial(torch.autocast, peer.DEVICE, torch.bfloat16)

    batches, times = itertools.chain.from_iterable(itertools.repeat(loader)), []
    for step in range(1, PEER_STEPS + 1):
        began, ids = time.perf_counter(), next(batches)[0].to(peer.DEVICE)
        for group in optimizer.param_groups:
            group["lr"] = rate * schedule.factor(step)
        with in_bf16():
            loss = compiled(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter() - began)
    with torch.no_grad(), in_bf16():
        scored = [
            (model(ids.to(peer.DEVICE), labels=labels.to(peer.DEVICE)).loss.item(), int((labels >= 0).sum()))
            for ids, labels in validation
        ]
    val_loss = statistics.fmean(*zip(*scored, strict=True))
    return reported(Result(val_loss, rate, PEER_STEPS, statistics.fmean(times[UNTIMED:]) * PEER_STEPS))


def reported(result: Result) -> Result:
    print(result, file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="a corpus (default: the built-in one)")
    data = parser.parse_args().data
    os.environ["WANDB_MODE"] = "disabled"
    theirs = min(train_peer(data, rate) for rate in PEER_RATES)
    for steps in OUR_STEPS:
        if (ours := min(train_ours(data, steps, rate) for rate in OUR_RATES)).loss <= theirs.loss:
            break
    theirs, ours = train_peer(data, theirs.rate), train_ours(data, ours.steps, ours.rate)
    config = load_config(CONFIG)
    rows = []
    for name, each in {"transformers' GPT-2, AdamW": theirs, "Llama-style, Muon": ours}.items():
        tokens = each.steps * config.batch_size * config.seq_length
        rows.append([name, f"{each.rate:g}", f"{each.loss:.3f}", f"{tokens:,}", f"{each.seconds:.1f}"])
    print_table(["trainer", "best rate", "validation loss", "tokens", "seconds"], rows)


if __name__ == "__main__":
    main()
