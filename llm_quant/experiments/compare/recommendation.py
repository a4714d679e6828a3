"""The fastest and the smallest variant among those shown to be within the loss tolerance."""

import math
from dataclasses import dataclass

from llm_quant.experiments.compare.results import Result
from llm_quant.experiments.compare.runs import MEMORY, SPEED, UNKNOWN

_SAME_PEAK = 0.02


@dataclass(frozen=True)
class Recommendation:
    within: list[Result]
    undecided: list[Result]  # more seeds could show these to be within the tolerance
    fastest: Result | None
    as_fast: list[Result]  # others whose speeds, from seed to seed, overlap the fastest's
    smallest: Result | None
    as_small: list[Result]


def recommend(results: list[Result], baseline: Result) -> Recommendation:
    within = [each for each in results if each.is_within]
    undecided = [each for each in results if each.is_within is None and each.gap and not each.unlike]
    ranked = [each for each in within if each.hardware == baseline.hardware != UNKNOWN]
    fast = _leaders([each for each in ranked if each.native], SPEED, sign=-1)
    # A small model's peak is mostly the process's own, and varies. The size of its state does not.
    small = _leaders(ranked, MEMORY, sign=1, slack=_SAME_PEAK)
    small.sort(key=lambda each: each.cost("state_bytes") or math.inf)
    return Recommendation(
        within, undecided, next(iter(fast), None), fast[1:], next(iter(small), None), small[1:]
    )


def _leaders(results: list[Result], cost: str, sign: int, slack: float = 0) -> list[Result]:
    """The one with the least `sign` × cost, then those whose range over seeds comes within `slack` of its."""
    measured = [each for each in results if each.costs[cost]]
    measured.sort(key=lambda each: sign * (each.cost(cost) or 0))
    if not measured:
        return []
    reach = max((sign + slack) * value for value in measured[0].costs[cost])
    return [each for each in measured if min(sign * value for value in each.costs[cost]) <= reach]
