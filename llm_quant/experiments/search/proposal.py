"""Which assignment to try next.

A layer's sensitivity says how its harm compares with the others', and the branches say what harm is worth in
nats: one factor for the forward matmuls, and one for the backward ones. Given those, finding the cheapest
assignment under a loss is a knapsack problem, which is solved greedily, in order of saving per nat.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llm_quant.experiments.search.assignment import BACKWARD, TINY, Assignment, Pick, knapsack
from llm_quant.experiments.search.costs import Costs

# By recipe, layer and matmul: forward in nats, and backward as the gradient's squared relative error.
Harms = dict[str, dict[str, dict[str, float]]]


@dataclass(frozen=True)
class Forecast:
    harms: Harms
    factors: tuple[float, float] = (1.0, 1.0)

    def parts(self, assignment: Assignment) -> tuple[float, float]:
        """Sum the harm of the forward matmuls, and that of the backward ones."""
        picks = [(self.harms[pick.recipe][layer], pick.matmuls) for layer, pick in assignment.items() if pick]
        forward = sum(harms["forward"] for harms, matmuls in picks if "forward" in matmuls)
        return forward, sum(harms[each] for harms, matmuls in picks for each in matmuls if each in BACKWARD)

    def gap(self, assignment: Assignment) -> float:
        return float(np.dot(self.parts(assignment), self.factors))

    def fitted(self, gaps: Sequence[tuple[Assignment, float]], least: float) -> "Forecast":
        """Fit the factors to measured gaps by least squares.

        No harm is free: by either factor alone, the most harmful assignment costs at least `least` nats.
        """
        parts = np.array([self.parts(assignment) for assignment, _ in gaps])
        measured = np.array([gap for _, gap in gaps])
        floors = least / np.maximum(parts.max(0), TINY)
        beyond = measured - parts @ floors
        fits = [np.zeros(2)]
        for free in ([0, 1], [0], [1]):
            fits.append(np.zeros(2))
            fits[-1][free] = np.linalg.lstsq(parts[:, free], beyond, rcond=None)[0]
        best = min(
            (fit for fit in fits if fit.min() >= 0), key=lambda fit: np.sum((parts @ fit - beyond) ** 2)
        )
        return Forecast(self.harms, tuple((floors + best).tolist()))


def cheapest(costs: Costs, forecast: Forecast, allowed: float) -> Assignment:
    """Pick the cheapest assignment whose predicted rise in loss is at most `allowed`."""
    options: dict[str, dict[Pick | None, tuple[float, float]]] = {
        layer: {None: (0.0, 0.0)}
        | {
            pick: (costs.saving(layer, pick), forecast.gap({layer: pick}))
            for pick in costs.options(layer, list(forecast.harms))
        }
        for layer in costs.layers
    }
    return knapsack(options, allowed)
