"""The plots of a comparison, each a standalone SVG on a white ground."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from llm_quant.experiments.compare.comparison import Comparison
from llm_quant.experiments.compare.history import Curve, History, mean_curve
from llm_quant.experiments.compare.results import Result, memory_measure
from llm_quant.experiments.compare.runs import MEMORY, MODEL_MEMORY, SPEED, TRAFFIC, WHOLE
from llm_quant.experiments.compare.table import level
from llm_quant.experiments.compare.trend_plots import gap_by_scale, loss_by_time
from llm_quant.experiments.drawing import (
    BLUE,
    GREEN,
    GREY,
    LINES,
    MOST_NAMED,
    ORANGE,
    WIDTH,
    add_heading,
    gap_axis,
    label_points,
    legend_text,
    to_svgs,
)

_COSTS = {  # a plot's title, and its axis
    SPEED: ("speed: lower right", "{}"),
    MEMORY: ("memory: lower left", "peak memory ({})"),
    MODEL_MEMORY: ("memory: lower left", "model memory: state and activations ({})"),
    TRAFFIC: ("traffic: lower left", "sent by a rank in a step ({})"),
}
_LONGEST_NAME = 36


def draw_plots(comparison: Comparison) -> dict[str, str]:
    return to_svgs(
        lambda: {
            "time": loss_by_time(
                comparison, _by_interest(comparison, comparison.at_own_scale), _names(comparison)
            ),
            "memory": _loss_against(comparison, memory_measure(comparison.results)),
            "traffic": _loss_against(comparison, TRAFFIC),
            "trend": gap_by_scale(comparison),
            "gaps": _gaps(comparison),
            "speed": _loss_against(comparison, SPEED),
            "curves": _curves(comparison),
        }
    )


def _names(comparison: Comparison) -> dict[str, str]:
    """Return each label's name in a plot. A long one loses its middle, unless only that tells it apart."""
    half = _LONGEST_NAME // 2
    short = {
        label: label if len(label) <= _LONGEST_NAME else f"{label[:half]}…{label[1 - half :]}"
        for label in (result.label for result in comparison.results)
    }
    counts = Counter(short.values())
    return {label: name if counts[name] == 1 else label for label, name in short.items()}


def _by_interest(comparison: Comparison, rest: Iterable[Result]) -> list[Result]:
    """Order results for plots that cannot name all: the baseline, the recommended and the diverged first."""
    chosen = comparison.recommendation
    diverged = [result for result in comparison.results if result.variant.diverged][:2]
    first = [comparison.baseline, chosen.fastest, chosen.smallest, *comparison.by_time[:1], *diverged]
    return list({each.label: each for each in (*first, *rest) if each}.values())


def _ends(results: Iterable[Result]) -> list[float]:
    gaps = [result.gap for result in results if result.gap]
    return [value for gap in gaps for value in (gap.low, gap.mean, gap.high) if value is not None]


def _gaps(comparison: Comparison) -> Figure | None:
    others = [each for each in comparison.results if each.variant is not each.baseline]
    if not any(result.gap for result in others):
        return None
    shown, names = others[:MOST_NAMED], _names(comparison)
    figure = Figure((WIDTH - 1.5, 0.5 + 0.24 * len(shown)), dpi=72)
    axes = figure.add_axes((0, 0, 1, 1))
    unit = gap_axis(axes, "x", _ends(shown), comparison.tolerance)
    for row, result in enumerate(shown):
        if (gap := result.gap) is None:
            axes.text(0.01, row, result.verdict, transform=axes.get_yaxis_transform(), va="center")
            continue
        colour, kind = (GREEN, "shown") if result.is_within else ("#444444", "not shown")
        axes.plot(gap.mean, row, "o", color=colour, markersize=5, label=f"{kind} to be within it")
        if gap.low is not None and gap.high is not None:
            axes.plot([gap.low, gap.high], [row, row], color=colour, linewidth=1.6)
    axes.set_yticks(range(len(shown)), [names[result.label] for result in shown])
    axes.set_ylim(len(shown) - 0.3, -0.7)
    axes.set_xlabel(f"validation loss less the baseline's ({unit})")
    against = "the baseline of each scale" if comparison.has_scales else names[comparison.baseline.label]
    title = f"Gap to {against}"
    if any(each.gap and each.gap.pairs > 1 for each in shown):
        title += f", with {level(comparison)} intervals"
    add_heading(
        axes, f"{title} (the first {len(shown)} of {len(others):,})" if others[len(shown) :] else title
    )
    return figure


def _loss_against(comparison: Comparison, cost: str) -> Figure | None:
    losses = comparison.baseline.variant.losses.values()
    shown = [
        result
        for result in _by_interest(comparison, comparison.at_own_scale)
        if losses and result.val_loss is not None and result.costs[cost] and result.is_comparable
    ]
    if not shown:
        return None
    largest = max(result.cost(cost) or 0 for result in shown)
    scale, unit = (1, "tokens/s") if cost == SPEED else (2**30, "GiB") if largest > 2**31 else (2**20, "MiB")
    figure = Figure((WIDTH - 0.8, 3.2 if len(shown) < 6 else 4.6), dpi=72)
    axes = figure.add_axes((0, 0, 1, 1))
    points, names = [], _names(comparison)
    has_bytes = cost not in (SPEED, TRAFFIC) and len(shown) <= MOST_NAMED / 2
    for result in shown:
        gap, x = result.gap, (result.cost(cost) or 0) / scale
        y = gap.mean if gap else (result.val_loss or 0) - statistics.fmean(losses)
        kind, style = _marker(result, cost)
        if gap and gap.low is not None and gap.high is not None:
            axes.plot([x, x], [gap.low, gap.high], color=style["color"], linewidth=0.9, alpha=0.45)
        axes.plot(x, y, linestyle="none", markersize=6, label=kind, zorder=3, **style)
        state = result.bytes_per_param if has_bytes else None
        points.append((x, y, names[result.label] + (f" · {state:.1f} B" if state else "")))
    gap_unit = gap_axis(axes, "y", [*_ends(shown), *(y for _, y, _ in points)], comparison.tolerance)
    axes.margins(0.12, 0.1)
    left, right = axes.get_xlim()
    # At least a fifth of the largest value, or peaks that are all but equal would lie far apart.
    left, right = min(left, 0.85 * largest / scale), max(right, 1.05 * largest / scale)
    axes.set_xlim(0 if cost in (SPEED, TRAFFIC) else max(0, left), right)
    axes.set_ylim(axes.get_ylim())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    what, measure = _COSTS[cost]
    measure = measure.format(unit)
    axes.set_xlabel(f"{measure}; after each name, bytes per parameter" if has_bytes else measure)
    axes.set_ylabel(f"validation loss less the baseline's\n({gap_unit})")
    unnamed, absent = label_points(axes, points), len(comparison.at_own_scale) - len(shown)
    counts = {"unnamed": unnamed, "left out for lack of a figure": absent}
    notes = "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    add_heading(axes, f"Loss against {what} is better" + (f" ({notes})" if notes else ""))
    return figure


def _marker(result: Result, cost: str) -> tuple[str, dict[str, Any]]:
    if result.native and result.host_bound and cost == SPEED:
        kind, style = "bound by the host: not the format's speed", dict(marker="o", color=ORANGE)
    elif result.native:
        kind, style = "native", dict(marker="o", color=BLUE)
    else:
        kind = "emulated" if result.native is False else "perhaps emulated"
        kind += ": not the format's speed" if cost == SPEED else ""
        style = dict(marker="o", color=ORANGE, markerfacecolor="white")
    if result.is_elsewhere:
        return f"other hardware, {kind.partition(':')[0]}", {**style, "marker": "s"}
    return kind, style


def _curves(comparison: Comparison) -> Figure | None:
    ranked = _by_interest(comparison, reversed(comparison.at_own_scale))  # the worst curves stand apart
    shown = [each for each in ranked if any(run.history.loss for run in each.variant.runs)]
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

    names = _names(comparison)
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
