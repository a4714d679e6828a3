"""Whole optimizer steps of GPT-2 small (4 × 256 tokens), beside transformers, torchao and titans.

python benchmarks/speed.py [--only NAME]... [--steps N] [--dropout P]...

Each contender has a process of its own, and takes turns with our bf16 and our int8, one step at a time.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field

import torch
import turns
from contenders import WARMUP_STEPS, environment, train_command, warmed_up
from matmul_peak import MatmulPeak
from workload import BATCH_SIZE, KEEP_MEMORY, PEERS, SEQ_LENGTH

from llm_quant.experiments.compare.intervals import paired_gap
from llm_quant.experiments.markdown import print_table

TOKENS = BATCH_SIZE * SEQ_LENGTH
OURS = ("ours bf16", "ours int8")
OTHERS = ("ours int8_head", "ours fp32", *PEERS)
EXTRAS = ("overhead", "ranks", "help")
ON_CPU = not torch.cuda.is_available()
QUIETLY: dict = dict(check=True, stdout=subprocess.DEVNULL)


@dataclass
class Row:
    """One contender's step times. `beside` has the times of each of `OURS` in the same rounds."""

    name: str
    seconds: list[float]
    state: dict
    beside: dict[str, list[float]] = field(default_factory=dict)

    def cells(self, peak: MatmulPeak) -> list[str]:
        rates = [TOKENS / each for each in self.seconds]
        median, share = statistics.median(rates), peak.share(self.name, statistics.median(rates))
        return [
            self.name + " (emulated)" * (not self.state["native"]),
            f"{median:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})",
            "" if share is None else f"{share:.0%}",
            f"{self.state['peak_memory_bytes'] / 2**30:.2f} GiB",
            *(speed_up(self.beside[name], self.seconds) if name in self.beside else "" for name in OURS),
        ]


def speed_up(seconds: list[float], other_seconds: list[float]) -> str:
    """Format the speed-up as a geometric mean over pairs of neighbouring steps, with its 95% interval."""
    gap = paired_gap(*(dict(enumerate(map(math.log, each))) for each in (other_seconds, seconds)))
    assert gap is not None and gap.low is not None and gap.high is not None
    return f"{math.exp(gap.mean):.2f} × ({math.exp(gap.low):.2f} to {math.exp(gap.high):.2f})"


def take_turns(contenders: list[turns.Contender], steps: int, peak: MatmulPeak) -> list[list[float]]:
    """Time each contender's steps. Every other round is in reverse order, so that drift favours nobody."""
    seconds: dict[turns.Contender, list[float]] = {each: [] for each in contenders}
    for index in range(steps):
        for each in contenders[:: -1 if index % 2 else 1]:
            seconds[each].append(each.step())
        peak.sample()
    return list(seconds.values())


def race(names: list[str], dropout: float, steps: int, peak: MatmulPeak) -> list[Row]:
    rows = []
    with warmed_up(OURS[0], dropout) as bf16, warmed_up(OURS[1], dropout) as int8:
        for name in names:
            with warmed_up(name, dropout) as other:
                for suffix in ("", ", our allocator") if name in PEERS and ON_CPU else ("",):
                    if suffix:
                        other.step(KEEP_MEMORY)  # not timed: the heap grows in it
                    first, seconds, second = take_turns([bf16, other, int8], steps, peak)
                    beside = dict(zip(OURS, (first, second), strict=True))
                    rows.append(Row(name + suffix, seconds, other.state, beside))
                    print(*rows[-1].cells(peak), sep="  ", file=sys.stderr)
    first, second = ([each for row in rows for each in row.beside[name]] for name in OURS)
    return [Row(OURS[1], second, int8.state), Row(OURS[0], first, bf16.state, {OURS[1]: second}), *rows]


def print_race(rows: list[Row], dropout: float, peak: MatmulPeak) -> None:
    titles = [f"dropout {dropout:g}", "tokens/s (range)", "of peak", "peak memory"]
    titles += [f"{name} against it (95% interval)" for name in OURS]
    print_table(titles, (row.cells(peak) for row in rows))
    print(flush=True)


def overhead(dropout: float, steps: int) -> str:
    with train_command("bf16", dropout) as (train, out):
        settings = ["--set=hooks=['PhaseHook']", f"--set=MAX_STEPS={WARMUP_STEPS + steps + 1}"]
        # The last step would bring diagnostics, which a long run has once in 200: see diagnostics.py.
        subprocess.run([*train, *settings, "--set=DIAGNOSTICS_STEPS=0"], **QUIETLY, env=environment())
        phases = json.loads((out / "summary.json").read_text())["phases"]
    seconds = ", ".join(f"{name} {value:.3f}" for name, value in phases["seconds"].items())
    return f"Trainer, default hooks and W&B: {phases['overhead']:.2%} of our bf16 step. Seconds: {seconds}."


def ranks(dropout: float, steps: int, peak: MatmulPeak) -> str:
    if torch.cuda.device_count() == 1:
        return "Two ranks need two GPUs."
    with warmed_up(OURS[0], dropout, 1, threads=1) as one, warmed_up(OURS[0], dropout, 2, threads=1) as two:
        alone, together = take_turns([one, two], steps, peak)
    ratio = speed_up([each / 2 for each in together], alone)  # each rank has a batch of its own
    return f"Tokens/s of 2 ranks against 1, each with {'1 thread' if ON_CPU else 'a GPU'}: {ratio}."


def help_time() -> str:
    seconds = []
    for _ in range(9):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "llm_quant", "--help"], **QUIETLY)
        seconds.append(time.perf_counter() - began)
    return f"`llm-quant --help`: {statistics.median(seconds):.3f} s."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = (*OTHERS, *EXTRAS)
    parser.add_argument("--only", action="append", choices=names, metavar="NAME", help="\n".join(names))
    parser.add_argument("--steps", type=int, default=6, help=f"timed rounds, after {WARMUP_STEPS} steps")
    parser.add_argument("--dropout", action="append", type=float, metavar="P", help="default: 0 and 0.1")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("an interval takes 2 steps or more")
    chosen, dropouts, steps = arguments.only or names, arguments.dropout or [0.0, 0.1], arguments.steps
    peak = MatmulPeak()
    others = [name for name in OTHERS if name in chosen]
    tables = {dropout: race(others, dropout, steps, peak) for dropout in dropouts if others}
    for dropout, rows in tables.items():  # at the end, so that all are held against one peak
        print_race(rows, dropout, peak)
    if tables:
        print(peak, flush=True)
    if "overhead" in chosen:
        print(overhead(dropouts[-1], steps), flush=True)
    if "ranks" in chosen:
        print(ranks(dropouts[-1], steps, peak), flush=True)
    if "help" in chosen:
        print(help_time())


if __name__ == "__main__":
    main()
