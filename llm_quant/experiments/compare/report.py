"""A comparison as one HTML file, which needs no script and no network."""

from typing import Any

from llm_quant.experiments.compare import diagnostics, table
from llm_quant.experiments.compare.advice import advice, answer
from llm_quant.experiments.compare.comparison import Comparison
from llm_quant.experiments.compare.history import Curve, mean_curve
from llm_quant.experiments.compare.plots import draw_plots
from llm_quant.experiments.compare.results import Result
from llm_quant.experiments.compare.runs import visible
from llm_quant.experiments.compare.variants import differences
from llm_quant.experiments.pages import render

_CARD_WIDTH, _CARD_HEIGHT = 300, 90


def to_html(comparison: Comparison) -> str:
    return render(
        "compare/report.html",
        comparison=comparison,
        answer=answer(comparison),
        advice=advice(comparison),
        visible=visible,
        runs=sum(len(result.variant.runs) for result in comparison.results),
        table=table,
        plots=draw_plots(comparison),
        operands=diagnostics.ROLES,
        matmuls=diagnostics.OPERANDS,
        measures=diagnostics.MEASURES.values(),
        diagnostics=[row for result in comparison.results for row in diagnostics.component_rows(result)],
        maps=[each for result in comparison.results for each in diagnostics.layer_maps(result)],
        cards=[_card(result) for result in comparison.results],
    )


def _card(result: Result) -> dict[str, Any]:
    """Build a variant's card, with each seed's training loss less the baseline's on the same batches."""
    theirs = {run.seed: run.history.loss for run in result.baseline.runs}
    curves: list[Curve] = []
    if result.variant is not result.baseline and result.is_comparable:
        for run in result.variant.runs:
            other = theirs.get(run.seed, {})
            curves.append(
                {step: loss - other[step] for step, loss in run.history.loss.items() if step in other}
            )
    curves = [curve for curve in curves if len(curve) > 1]
    card: dict[str, Any] = {"result": result, "settings": differences(result.variant, result.baseline)}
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
