"""The mean of paired differences, with Student's interval.

Whoever looks after every seed and stops at a verdict errs more often than one interval says. So a sweep that
does gets repeated confidence intervals (Jennison and Turnbull, 1989): the error is shared out among the
looks, and all their intervals hold the true gap together.
"""

import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

FIRST_LOOK = 3  # seeds
MOST_ADDED = 100
_RESERVE = 0.1  # of the error, for looks beyond the budget
_SIMULATED, _FEWEST_CROSSING = 200_000, 50  # sweeps


@dataclass(frozen=True)
class Gap:
    """A variant's loss less the baseline's. One pair gives no interval."""

    mean: float
    pairs: int
    low: float | None = None
    high: float | None = None
    spread: float | None = field(default=None, compare=False)  # the differences' standard deviation


def paired_gap(
    losses: Mapping[int, float],
    baseline: Mapping[int, float],
    confidence: float = 0.95,
    seed_budget: int | None = None,
) -> Gap | None:
    """Return the gap over the seeds that both have, or None if they share none. Both map seeds to losses."""
    gaps = [loss - baseline[seed] for seed, loss in losses.items() if seed in baseline]
    return mean_interval(gaps, confidence, seed_budget) if gaps else None


def mean_interval(values: Sequence[float], confidence: float, seed_budget: int | None = None) -> Gap:
    """Return the mean and its interval. With a `seed_budget`, that is valid wherever the sweep stopped."""
    mean, count = statistics.fmean(values), len(values)
    spread = statistics.stdev(values) if count > 1 else None
    if spread is None or (seed_budget and count < FIRST_LOOK):
        return Gap(mean, count, spread=spread)
    half = spread * margin(count, confidence, seed_budget)
    return Gap(mean, count, mean - half, mean + half, spread)


def margin(pairs: int, confidence: float, seed_budget: int | None) -> float:
    """Return half of an interval's width, in standard deviations of one pair."""
    if seed_budget is None:
        return critical_t(confidence, pairs - 1) / math.sqrt(pairs)
    if pairs <= seed_budget:
        return _boundary(confidence, seed_budget)[pairs] / math.sqrt(pairs)
    return _alone(pairs, confidence, seed_budget) / math.sqrt(pairs)


def seeds_to_add(
    gap: Gap, is_decided: Callable[[float, float], bool], confidence: float, seed_budget: int | None
) -> int | None:
    """Return how many more seeds would decide at today's mean and spread, or None if that is too many."""
    if gap.spread is None:
        return None
    for added in range(1, MOST_ADDED + 1):
        half = gap.spread * margin(gap.pairs + added, confidence, seed_budget)
        if is_decided(gap.mean - half, gap.mean + half):
            return added
    return None


def _spent(pairs: int, confidence: float, budget: int) -> float:
    """Return the error allowed up to this look. Most is kept for late ones, where close verdicts fall."""
    if pairs > budget:
        return (1 - confidence) * (1 - _RESERVE * budget / pairs)
    return (1 - confidence) * (1 - _RESERVE) * ((pairs - FIRST_LOOK + 1) / (budget - FIRST_LOOK + 1)) ** 2


def _alone(pairs: int, confidence: float, budget: int) -> float:
    """Return the critical t of one look by a union bound with the earlier ones, which is a little wide."""
    return critical_t(
        1 - _spent(pairs, confidence, budget) + _spent(pairs - 1, confidence, budget), pairs - 1
    )


@functools.cache
def _boundary(confidence: float, budget: int) -> dict[int, float]:
    """Simulate the critical t of each look. It depends on neither the gap nor the noise, so once serves."""
    import numpy as np  # here, so that every command starts without it

    random = np.random.RandomState(0)  # whose stream NumPy never changes
    sums, squares, boundary = np.zeros(_SIMULATED), np.zeros(_SIMULATED), {}
    for pairs in range(1, budget + 1):
        drawn = random.standard_normal(len(sums))
        sums, squares = sums + drawn, squares + drawn**2
        if pairs < FIRST_LOOK:
            continue
        t = np.abs(sums) / np.sqrt((pairs * squares - sums**2) / (pairs - 1))
        boundary[pairs] = _alone(pairs, confidence, budget)
        crossing = int(_SIMULATED * _spent(pairs, confidence, budget)) - (_SIMULATED - len(t))
        if crossing >= _FEWEST_CROSSING:
            boundary[pairs] = min(boundary[pairs], float(np.partition(t, -crossing)[-crossing]))
        sums, squares = sums[t < boundary[pairs]], squares[t < boundary[pairs]]
    return boundary


# Not SciPy's: wherever that is installed, transformers loads it into every training process.
@functools.cache
def critical_t(confidence: float, freedom: int) -> float:
    """Return the t for which P(|T| < t) is `confidence`."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_mass(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(angle)


def _central_mass(angle: float, freedom: int) -> float:
    """Return P(|T| < √freedom · tan(angle)), a finite series of cosines for whole degrees of freedom."""
    is_odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, cosine**is_odd
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if is_odd else total
