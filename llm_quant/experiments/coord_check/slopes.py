"""How each layer scales with width, as a power of it, and whether that is what μP predicts."""

import math
from dataclasses import dataclass

import numpy as np

from llm_quant.experiments.coord_check.probe import ATTENTION_LOGITS, LOGITS
from llm_quant.experiments.coord_check.trials import Curves


@dataclass(frozen=True)
class Slope:
    layer: str
    measure: str
    value: float  # nan if the layer was zero or not finite in some trial
    allowed: tuple[float, float] | None  # None: shown, and not judged

    @property
    def excess(self) -> float:
        """How far the slope lies outside its allowed range."""
        if self.allowed is None:
            return 0.0
        return max(self.allowed[0] - self.value, self.value - self.allowed[1])

    @property
    def passes(self) -> bool:
        return self.excess <= 0


def seed_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean logarithm over the seeds, by width, step and layer."""
    return np.log(np.where(np.isfinite(values) & (values > 0), values, np.nan)).mean(1)


def fit_slopes(curves: Curves, tolerance: float) -> list[Slope]:
    """Fit log size to log width by least squares: for each layer's first output, and for its changes."""
    x = np.log(curves.widths) - np.log(curves.widths).mean()
    size, change = (np.tensordot(x / (x @ x), seed_mean(each), 1) for each in (curves.size, curves.change))
    by_measure = {"start": size[0], "first_update": change[1], "all_updates": change[1:].mean(0)}
    return [
        Slope(layer, measure, float(values[index]), _allowed(layer, measure, tolerance))
        for index, layer in enumerate(curves.layers)
        for measure, values in by_measure.items()
    ]


def _allowed(layer: str, measure: str, tolerance: float) -> tuple[float, float] | None:
    if not layer.endswith(LOGITS):
        # What other tokens' updates do to a token's output is noise that fades as 1 / sqrt(width).
        # It is most of a matrix's effect while a batch has more distinct tokens than the model is wide.
        fading = 0 if measure == "start" or layer == "embed" else 0.5
        return -fading - tolerance, tolerance
    # Both kinds of logits are sums over the width, divided by it. Until training aligns their terms,
    # they shrink as 1 / sqrt(width), and a part of each update does too.
    if measure == "start":
        return -0.5 - tolerance, -0.5 + tolerance
    # Queries and keys may align sooner in a wide model, which looks like growth. It cannot go on with width
    # if both keep their size and the scale is right, which the other slopes check.
    if measure == "all_updates" and layer.endswith(ATTENTION_LOGITS):
        return None
    return -math.inf, tolerance
