"""A comparison as one HTML file, which needs no script and no network."""

import base64
from importlib import resources
from typing import Any

import jinja2

from llm_quant import __version__
from llm_quant.errors import counted
from llm_quant.experiments.compare import diagnostics, table
from llm_quant.experiments.compare.comparison import Comparison
from llm_quant.experiments.compare.history import Curve, mean_curve
from llm_quant.experiments.compare.plots import draw_plots
from llm_quant.experiments.compare.results import Result
from llm_quant.experiments.compare.runs import visible
from llm_quant.experiments.compare.variants import differences

_CARD_WIDTH, _CARD_HEIGHT = 300, 90


def to_html(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["visible"] = visible
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    # As images, the plots keep their ids and styles to themselves.
    plots = {name: base64.b64encode(svg.encode()).decode() for name, svg in draw_plots(comparison).items()}
    return environment.from_string(source).render(
        comparison=comparison,
        counted=counted,
        runs=sum(len(result.variant.runs) for result in comparison.results),
        table=table,
        plots=plots,
        operands=diagnostics.ROLES,
        products=diagnostics.OPERANDS,
        measures=diagnostics.MEASURES.values(),
        diagnostics=[row for result in comparison.results for row in diagnostics.component_rows(result)],
        maps=[each for result in comparison.results for each in diagnostics.layer_maps(result)],
        cards=[_card(result, comparison.baseline) for result in comparison.results],
        version=__version__,
    )


def _card(result: Result, baseline: Result) -> dict[str, Any]:
    """Each seed's training loss less the baseline's. They saw the same batches, so most noise cancels."""
    theirs = {run.seed: run.history.loss for run in baseline.variant.runs}
    curves: list[Curve] = []
    if result is not baseline and result.is_comparable:
        for run in result.variant.runs:
            other = theirs.get(run.seed, {})
            curves.append(
                {step: loss - other[step] for step, loss in run.history.loss.items() if step in other}
            )
    curves = [curve for curve in curves if len(curve) > 1]
    card: dict[str, Any] = {"result": result, "settings": differences(result.variant, baseline.variant)}
    if not curves:
        return {**card, "plot": None}
    values = [0, *(value for curve in curves for value in curve.values())]
    low, high, last = min(values), max(values), max(1, *map(max, curves))

    def height(value: float) -> float:
        return round(_CARD_HEIGHT * ((high - value) / (high - low) if high > low else 0.5), 1)

    def points(curve: Curve) -> str:
        return " ".join(f"{_CARD_WIDTH * step / last:.0f},{height(value)}" for step, value in curve.items())

    lines = {"seeds": list(map(points, curves)), "mean": points(mean_curve(curves)), "zero": height(0)}
    return {**card, "plot": {**lines, "low": low, "high": high, "last": last}}
