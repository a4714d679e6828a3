"""What the plots and the report take from a run's metrics.jsonl. The tables never open it."""

import contextlib
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from logging_hooks.jsonl import iter_metrics

Curve = dict[int, float]  # by step
_POINTS = 80
_LARGEST = 1e30  # a loss beyond it is as good as infinite, and would overflow an axis


class Measure(NamedTuple):
    phase: int
    place: str  # a component, or with a matmul, a layer
    matmul: str
    name: str


@dataclass
class History:
    loss: Curve = field(default_factory=dict)  # means over stretches of steps, each at its stretch's end
    val_loss: Curve = field(default_factory=dict)
    # Medians: at the last step the rate is near 0, and its updates say little.
    diagnostics: dict[Measure, float] = field(default_factory=dict)


def read_history(path: Path, planned_steps: float | None) -> History:
    history = History()
    losses: Curve = {}
    measured = defaultdict(list)
    with contextlib.suppress(OSError):
        for row in iter_metrics(path):
            for name, curve in (("loss", losses), ("val_loss", history.val_loss)):
                if type(row.get(name)) in (int, float) and abs(row[name]) < _LARGEST:
                    curve[row["step"]] = row[name]
            for name, value in row.items():
                if name.startswith("diagnostics/") and type(value) in (int, float) and not math.isnan(value):
                    where, _, what = name.removeprefix("diagnostics/").rpartition("/")
                    place, _, matmul = where.partition("/")
                    phase = row["stage"] if type(row.get("stage")) is int and row["stage"] > 0 else 0
                    measured[Measure(phase, place, matmul, what)].append(value)
    history.diagnostics = {key: statistics.median(values) for key, values in measured.items()}
    # From the plan, so that a run that ended early has the same stretches as the other seeds.
    width = max(1, math.ceil((planned_steps or max(losses, default=1)) / _POINTS))
    for _, stretch in itertools.groupby(sorted(losses), lambda step: (step - 1) // width):
        steps = list(stretch)
        history.loss[steps[-1]] = statistics.fmean(losses[step] for step in steps)
    return history


def mean_curve(curves: Iterable[Curve]) -> Curve:
    """Average the curves over the steps that all of them have, leaving out the empty ones."""
    curves = [curve for curve in curves if curve]
    steps = sorted(set(curves[0]).intersection(*curves)) if curves else []
    return {step: statistics.fmean([curve[step] for curve in curves]) for step in steps}
