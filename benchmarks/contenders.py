"""Starts the benchmark's contenders. Ours is `llm-quant train` on a shipped config, with W&B offline."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import turns

from llm_quant.launcher.ports import reserved_port

HERE = Path(__file__).resolve().parent
WARMUP_STEPS = 3

CONFIG = """
from pacing import TakeTurns

from .gpt2_small_{precision} import *

MAX_STEPS, WARMUP_STEPS, DATA, TOKENIZER, SPLIT = 10**6, 0, None, "bytes", "1,0"
model = dict(model, dropout={dropout}, embedding_dropout={dropout}, attention_dropout={dropout})
hooks = [TakeTurns({out!r})]
"""


def environment(threads: int | None = None) -> dict[str, str]:
    return {**os.environ, "WANDB_MODE": "offline", **({"OMP_NUM_THREADS": str(threads)} if threads else {})}


@contextlib.contextmanager
def train_command(precision: str, dropout: float) -> Iterator[tuple[list[str], Path]]:
    """Yield the `llm-quant train` command for one precision, and the run folder that it will write."""
    with tempfile.TemporaryDirectory() as folder:
        config, out = Path(folder, "benchmark.py"), Path(folder, "run")
        for source in [*HERE.parent.glob("configs/gpt2_small_*.py"), HERE / "pacing.py", HERE / "turns.py"]:
            shutil.copy(source, folder)  # a config imports what lies beside it
        config.write_text(CONFIG.format(precision=precision, dropout=dropout, out=str(out)))
        yield [sys.executable, "-m", "llm_quant", "train", f"--config={config}", f"--out={out}"], out


@contextlib.contextmanager
def warmed_up(
    name: str, dropout: float, ranks: int = 1, threads: int | None = None, overrides: Sequence[str] = ()
) -> Iterator[turns.Contender]:
    with contextlib.ExitStack() as stack:
        commands = [[sys.executable, str(HERE / "peers.py"), name, f"--dropout={dropout}"]]
        if name.startswith("ours"):
            train, _ = stack.enter_context(train_command(name.split()[1], dropout))
            train += [f"--set={each}" for each in overrides]
            rendezvous = [
                f"--world_size={ranks}",
                "--host=127.0.0.1",
                f"--port={stack.enter_context(reserved_port())}",
            ]
            commands = [
                [*train, *rendezvous, f"--rank={rank}", f"--local_rank={rank}"] for rank in range(ranks)
            ]
        contender = stack.enter_context(turns.start(commands, environment(threads)))
        for _ in range(WARMUP_STEPS):
            contender.step()
        yield contender
