"""Whether a variant's gap grows with the model or with training.

Each seed's gaps get a straight line of their own, over the logarithms of the scales. Seeds are independent
though the runs of one seed are not, so Student's interval holds for the lines' slopes and values.
"""

import math
from dataclasses import dataclass

from llm_quant.experiments.compare.intervals import Gap, mean_interval
from llm_quant.experiments.compare.results import Result
from llm_quant.experiments.compare.variants import differences, grouped

PARAMETERS, TOKENS, COMPUTE = "parameters", "tokens", "compute"
GROWS, SHRINKS, FLAT = "grows", "shrinks", "no trend shown"
REACH = 4  # an extrapolation goes to so many times the largest scale
_INSEPARABLE = 0.9  # a correlation between size and length beyond which their effects cannot be told apart


@dataclass(frozen=True)
class Trend:
    name: str
    axis: str
    results: list[Result]
    lines: list[tuple[float, float]]  # a seed's gap at the largest scale, and its slope for a doubling
    confidence: float
    seed_budget: int | None

    @property
    def slope(self) -> Gap:
        return mean_interval([slope for _, slope in self.lines], self.confidence, self.seed_budget)

    @property
    def verdict(self) -> str:
        low, high = self.slope.low or 0, self.slope.high or 0
        return GROWS if low > 0 else SHRINKS if high < 0 else FLAT

    @property
    def largest(self) -> float:
        return max(place_of(each, self.axis) for each in self.results)

    def at(self, place: float) -> Gap:
        """Return the fitted gap at a place on this axis, with the other axis, if any, at its largest."""
        doublings = math.log2(place / self.largest)
        gaps = [gap + slope * doublings for gap, slope in self.lines]
        return mean_interval(gaps, self.confidence, self.seed_budget)


def place_of(result: Result, axis: str) -> float:
    params, tokens = result.variant.scale
    return {PARAMETERS: params, TOKENS: tokens, COMPUTE: 6 * params * tokens}[axis]


def find_trends(results: list[Result], confidence: float) -> list[Trend]:
    """Fit the gap over scale for each series: the variants that differ from their baselines in one way.

    One that diverged at some scale has no trend: a line through its other points would flatter it.
    """
    paired = [each for each in results if each.variant is not each.baseline and not each.unlike]
    paired = [each for each in paired if (0, 0) != each.variant.scale == each.baseline.scale]
    series = {}
    for change, group in grouped(paired, lambda r: ", ".join(differences(r.variant, r.baseline))).items():
        measured = [each for each in group if each.gap and all(each.variant.scale)]
        if len({r.variant.scale for r in measured}) > 1 and not any(r.variant.diverged for r in group):
            series[change] = measured
    names = [_shared_words(group) for group in series.values()]
    return [
        trend
        for name, (change, group) in zip(names, series.items(), strict=True)
        for trend in _fit(name if name and names.count(name) == 1 else change, group, confidence)
    ]


def _shared_words(series: list[Result]) -> str:
    first, *others = (each.label.split("-") for each in series)
    return "-".join(word for word in first if all(word in words for words in others))


def _fit(name: str, series: list[Result], confidence: float) -> list[Trend]:
    import numpy as np  # here, so that every command starts without it

    seeds = sorted(set.intersection(*(each.variant.losses.keys() & each.baseline.losses for each in series)))
    if not seeds:
        return []
    places = {
        axis: np.log2([place_of(each, axis) for each in series]) for axis in (PARAMETERS, TOKENS, COMPUTE)
    }
    axes = [axis for axis in (PARAMETERS, TOKENS) if np.ptp(places[axis])]
    if len(axes) == 2 and abs(np.corrcoef(places[PARAMETERS], places[TOKENS])[0, 1]) > _INSEPARABLE:
        axes = [COMPUTE] if np.ptp(places[COMPUTE]) >= 1 else [PARAMETERS]
    design = np.column_stack([np.ones(len(series)), *(places[axis] - places[axis].max() for axis in axes)])
    gaps = [[each.variant.losses[seed] - each.baseline.losses[seed] for seed in seeds] for each in series]
    at_largest, *slopes = np.linalg.lstsq(design, np.array(gaps), rcond=None)[0].tolist()
    budget = max(each.seed_budget or 0 for each in series) or None
    trends = (
        Trend(name, axis, series, list(zip(at_largest, own, strict=True)), confidence, budget)
        for axis, own in zip(axes, slopes, strict=True)
    )
    return [trend for trend in trends if trend.slope.low is not None]
