"""The plots with a line for each variant: loss by step, loss by time, and the gap by scale."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from llm_quant.experiments.compare.comparison import Comparison
from llm_quant.experiments.compare.history import Curve, History, mean_curve
from llm_quant.experiments.compare.results import Result
from llm_quant.experiments.compare.runs import SPEED, WHOLE
from llm_quant.experiments.compare.table import level
from llm_quant.experiments.compare.trends import COMPUTE, PARAMETERS, REACH, TOKENS, Trend, place_of
from llm_quant.experiments.compare.variants import grouped
from llm_quant.experiments.drawing import BAND, GREY, LINES, WIDTH, legend_text

_OTHER_AXIS = {PARAMETERS: TOKENS, TOKENS: PARAMETERS}
_SHOWN_SHARE = 0.2  # the steep start of a curve would flatten its end


def loss_by_step(results: list[Result], names: dict[str, str]) -> Figure | None:
    shown = [each for each in results if any(run.history.loss for run in each.variant.runs)]
    if not shown:
        return None
    histories = [run.history for result in shown for run in result.variant.runs]
    figure = Figure((WIDTH, 3.8), dpi=72)
    left, right = figure.subplots(1, 2, gridspec_kw=dict(left=0.07, right=1, bottom=0, top=1))
    lines = _draw_curves(left, shown, lambda history: history.loss)
    left.set(title="Training loss, mean over seeds", xlabel="step", ylabel="nats per token")
    if any(len(history.val_loss) > 1 for history in histories):
        _draw_curves(right, shown, lambda history: history.val_loss)
        right.set(title="Validation loss", xlabel="step")
    else:  # one point each makes no curve
        start = 0.75 * max(max(history.loss, default=0) for history in histories)
        _draw_curves(right, shown, lambda history: {k: v for k, v in history.loss.items() if k >= start})
        right.set(title="Its last quarter", xlabel="step")

    entries = [legend_text(names[result.label]) for result in shown[: len(LINES)]]
    if len(shown) > len(LINES):
        entries.append(f"{len(shown) - len(LINES):,} more")
    lines = lines[: len(entries)]
    if any(run.history.loss and run.state not in WHOLE for each in shown for run in each.variant.runs):
        entries.append("a seed that did not finish")
        lines.append(Line2D([], [], color="black", linestyle="--", linewidth=1))
    figure.legend(lines, entries, loc="upper left", bbox_to_anchor=(0.05, -0.14), ncols=4)
    return figure


def _draw_curves(axes: Axes, shown: list[Result], curve_of: Callable[[History], Curve]) -> list[Line2D]:
    """Draw the mean of each variant's finished seeds, and its other seeds one by one. Return the means."""
    lines: list[Line2D] = []
    values: list[float] = []
    for index, result in enumerate(shown):
        style: dict[str, Any] = dict(color=GREY, linewidth=0.7, zorder=1)
        if index < len(LINES):  # the first is wide, so that it shows from under a curve that equals it
            style = dict(color=LINES[index], linewidth=1.2 if index else 2.6, zorder=2)
        runs = result.variant.runs
        mean = mean_curve(curve_of(run.history) for run in runs if run.state in WHOLE)
        values += mean.values()
        lines += axes.plot(list(mean), list(mean.values()), marker="." if len(mean) < 10 else "", **style)
        for curve in (curve_of(run.history) for run in runs if run.state not in WHOLE):
            axes.plot(list(curve), list(curve.values()), linestyle="--", **style)
    # A run that blew up would flatten all the others.
    if values and (span := max(values) - min(values)) and axes.get_ylim()[1] > max(values) + span / 3:
        axes.set_ylim(min(values) - span / 20, max(values) + span / 3)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return lines


def loss_by_time(comparison: Comparison, results: list[Result], names: dict[str, str]) -> Figure | None:
    timed = [each for each in results if each.val_loss is not None and each.is_comparable]
    timed = [each for each in timed if each.costs[SPEED] and each.variant.example.tokens]
    kind = "val_loss" if all(len(_curve(each, "val_loss")) > 2 for each in timed) else "loss"
    if not (shown := [each for each in timed if len(_curve(each, kind)) > 1]):
        return None
    figure = Figure((WIDTH - 0.8, 3.4), dpi=72)
    axes = figure.add_axes((0, 0, 1, 1))
    for index, result in enumerate(shown):
        curve = _curve(result, kind)
        a_step = (result.variant.example.tokens or 0) / (result.cost(SPEED) or 1) / max(curve)
        steps = [step for step in curve if step >= _SHOWN_SHARE * max(curve)]
        is_ranked, is_named = result.has_own_speed and not result.is_elsewhere, index < len(LINES)
        axes.plot(
            [step * a_step for step in steps],
            [curve[step] for step in steps],
            "-o" if is_ranked else "--o",
            color=LINES[index] if is_named else GREY,
            linewidth=1.4 if is_named else 0.7,
            markersize=5 if is_named else 2,
            markevery=[-1],
            zorder=2 + is_named,
            label=legend_text(names[result.label]) if is_named else None,
        )
        if result is comparison.baseline:
            axes.axhline(curve[max(curve)], color="#555555", linewidth=0.8, linestyle=":")
    what = "validation" if kind == "val_loss" else "training"
    axes.set(xlabel="seconds of training steps", ylabel=f"{what} loss (nats per token)", xlim=(0, None))
    notes = ["dotted: the baseline's last loss"]
    if not all(each.has_own_speed and not each.is_elsewhere for each in shown):
        notes.append("dashed: not the format's speed here")
    notes += [f"{len(shown) - len(LINES):,} unnamed"] * (len(shown) > len(LINES))
    axes.set_title(f"Loss against time ({'; '.join(notes)})")
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.14), ncols=4)
    return figure


def _curve(result: Result, kind: str) -> Curve:
    return mean_curve(getattr(run.history, kind) for run in result.variant.runs if run.val_loss is not None)


def gap_by_scale(comparison: Comparison) -> Figure | None:
    steepest_first = sorted(comparison.trends, key=lambda each: -abs(each.slope.mean))
    names = list(dict.fromkeys(each.name for each in steepest_first))
    colours = dict(zip(names, LINES[1:], strict=False))
    if not (panels := grouped((t for t in comparison.trends if t.name in colours), lambda each: each.axis)):
        return None
    figure = Figure((WIDTH - 0.3, 3.5), dpi=72)
    placing = dict(left=0.07, right=1, bottom=0, top=0.92, wspace=0.06)
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False, gridspec_kw=placing)[0]
    for axes, (axis, trends) in zip(row, panels.items(), strict=True):
        axes.axhspan(0, comparison.tolerance, color=BAND, zorder=0)
        axes.axhline(0, color="#555555", linewidth=0.8)
        for trend in trends:
            _draw_trend(axes, trend, colours[trend.name])
        axes.set(xscale="log", xlabel="FLOPs (6 × parameters × tokens)" if axis == COMPUTE else axis)
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    row[0].set_ylabel("gap to the baseline of that scale (nats)")
    lines = [row[0].plot([], [], "-o", color=colour, markersize=5)[0] for colour in colours.values()]
    lines += row[0].plot([], [], "--", color="#555555")
    entries = [*map(legend_text, colours), "extrapolation"]
    if len(panels) > 1:
        lines += row[0].plot([], [], "o", color="#555555", markerfacecolor="white", markersize=4)
        entries.append("smaller on the other axis")
    figure.legend(lines, entries, loc="upper left", bbox_to_anchor=(0.05, -0.13), ncols=5)
    left_out = f"; {len(names) - len(colours):,} left out" if len(names) > len(colours) else ""
    title = f"The gap over scale, with {level(comparison)} intervals (green: the tolerance{left_out})"
    figure.suptitle(title, x=0.07, y=1, ha="left", fontsize=10.5)
    return figure


def _draw_trend(axes: Axes, trend: Trend, colour: str) -> None:
    smallest = min(place_of(each, trend.axis) for each in trend.results)
    stretches = {"-": (smallest, trend.largest), "--": (trend.largest, REACH * trend.largest)}
    for style, ends in stretches.items():
        places = np.geomspace(*ends, 12)
        gaps = [trend.at(place) for place in places]
        axes.plot(places, [gap.mean for gap in gaps], style, color=colour, linewidth=1.3)
        lows, highs = np.array([(gap.low, gap.high) for gap in gaps]).T
        axes.fill_between(
            places, lows, highs, color=colour, alpha=0.14 if style == "-" else 0.06, linewidth=0
        )
    other = _OTHER_AXIS.get(trend.axis)
    for result in trend.results:
        assert result.gap is not None
        place, gap = place_of(result, trend.axis), result.gap
        is_on_line = not other or all(place_of(result, other) >= place_of(r, other) for r in trend.results)
        face = colour if is_on_line else "white"
        axes.plot(
            place, gap.mean, "o", color=colour, markerfacecolor=face, markersize=4 + is_on_line, zorder=3
        )
        if gap.low is not None and gap.high is not None:
            axes.plot([place, place], [gap.low, gap.high], color=colour, linewidth=0.9, alpha=0.6)
