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
from llm_quant.experiments.markdown import print_table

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
    """Add seeds to each sweep until it is decided. Without a budget, the intervals are not sequential."""
    ends = []
    for gaps in sweeps:
        for count in LOOKS:
            if decides(gap := mean_interval(gaps[:count], CONFIDENCE, budget)):
                break
        ends.append((not gap.low <= truth <= gap.high, decides(gap), gap.pairs))
    return Rates(*map(statistics.fmean, zip(*ends, strict=True)))


def fixed_seeds(sweeps: list[list[float]], decided: float) -> int:
    """Return the fewest fixed seeds that decide the share `decided` of sweeps, to within half a point."""
    for count in LOOKS:
        if statistics.fmean(decides(mean_interval(s[:count], CONFIDENCE)) for s in sweeps) >= decided - 0.005:
            break
    return count


def draw(truth: float, trials: int) -> list[list[float]]:
    chance = random.Random(0)
    return [[chance.gauss(truth, NOISE) for _ in range(BUDGET)] for _ in range(trials)]


def row(truth: float, trials: int) -> list[object]:
    sweeps = draw(truth, trials)
    ours, plain = adaptive(sweeps, truth, BUDGET), adaptive(sweeps, truth, None)
    shares = [f"{each:.1%}" for each in (ours.missed, plain.missed, ours.decided)]
    return [f"{truth:g}", *shares, f"{ours.seeds:.1f}", fixed_seeds(sweeps, ours.decided)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=10_000)
    trials = parser.parse_args().trials
    titles = ["true gap", "errs", "with plain intervals", "decided", "seeds, on average", "a fixed design's"]
    print_table(titles, (row(truth, trials) for truth in GAPS), text_columns=())


if __name__ == "__main__":
    main()
