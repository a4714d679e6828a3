"""How often `sweep --until-decided` errs, and the seeds that it saves: the table in docs/sweeps.md.

python benchmarks/stopping.py [--trials N]

It trains nothing. A seed's gap is drawn from a normal distribution.
"""

import argparse
import random
import statistics
from typing import NamedTuple

from llm_quant.experiments.compare.comparison import CONFIDENCE, TOLERANCE
from llm_quant.experiments.compare.intervals import FIRST_LOOK, Gap, mean_interval
from llm_quant.experiments.compare.results import is_decided

NOISE, BUDGET = 0.007, 10
GAPS = (0.0, 0.01, 0.015, 0.02, 0.03, 0.05)
LOOKS = range(FIRST_LOOK, BUDGET + 1)


class Rates(NamedTuple):
    missed: float  # the share of sweeps whose last interval does not hold the true gap
    decided: float
    seeds: float


def decides(gap: Gap) -> bool:
    return is_decided(TOLERANCE, gap.low, gap.high)


def adaptive(sweeps: list[list[float]], truth: float, budget: int | None) -> Rates:
    """Without a budget, it looks at plain intervals."""
    ends = []
    for gaps in sweeps:
        for count in LOOKS:
            if decides(gap := mean_interval(gaps[:count], CONFIDENCE, budget)):
                break
        ends.append((not gap.low <= truth <= gap.high, decides(gap), gap.pairs))
    return Rates(*map(statistics.fmean, zip(*ends, strict=True)))


def fixed_seeds(sweeps: list[list[float]], decided: float) -> int:
    """The fewest that decide as often, to within half a point."""
    for count in LOOKS:
        if statistics.fmean(decides(mean_interval(s[:count], CONFIDENCE)) for s in sweeps) >= decided - 0.005:
            break
    return count


def draw(truth: float, trials: int) -> list[list[float]]:
    chance = random.Random(0)
    return [[chance.gauss(truth, NOISE) for _ in range(BUDGET)] for _ in range(trials)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=10_000)
    trials = parser.parse_args().trials
    print("| true gap | errs | with plain intervals | decided | seeds, on average | a fixed design's |")
    print("|--:|--:|--:|--:|--:|--:|")
    for truth in GAPS:
        sweeps = draw(truth, trials)
        ours, plain = adaptive(sweeps, truth, BUDGET), adaptive(sweeps, truth, None)
        fixed = fixed_seeds(sweeps, ours.decided)
        cells = f"{ours.missed:.1%} | {plain.missed:.1%} | {ours.decided:.1%} | {ours.seeds:.1f} | {fixed}"
        print(f"| {truth:g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
