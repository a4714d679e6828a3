"""The plots of a comparison, each a standalone SVG on a white ground."""

import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure

from llm_quant.experiments.compare.comparison import Comparison
from llm_quant.experiments.compare.line_plots import gap_by_scale, loss_by_step, loss_by_time
from llm_quant.experiments.compare.results import Result, memory_measure
from llm_quant.experiments.compare.runs import MEMORY, MODEL_MEMORY, SPEED, TRAFFIC
from llm_quant.experiments.compare.table import level
from llm_quant.experiments.drawing import BLUE, GREEN, MOST_NAMED, ORANGE, WIDTH, GapPlot, to_svgs

_COSTS = {  # a plot's title, and its axis
    SPEED: ("speed: lower right", "{}"),
    MEMORY: ("memory: lower left", "peak memory ({})"),
    MODEL_MEMORY: ("memory: lower left", "model memory: state and activations ({})"),
    TRAFFIC: ("traffic: lower left", "sent by a rank in a step ({})"),
}
_LONGEST_NAME = 36


def draw_plots(comparison: Comparison) -> dict[str, str]:
    names, own = _names(comparison), comparison.at_own_scale
    return to_svgs(
        lambda: {
            "time": loss_by_time(comparison, _by_interest(comparison, own), names),
            "memory": _loss_against(comparison, memory_measure(comparison.results)),
            "traffic": _loss_against(comparison, TRAFFIC),
            "trend": gap_by_scale(comparison),
            "gaps": _gaps(comparison),
            "speed": _loss_against(comparison, SPEED),
            "curves": loss_by_step(_by_interest(comparison, reversed(own)), names),  # the worst stand apart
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
    plot = GapPlot(height=0.5 + 0.24 * len(shown), width=WIDTH - 1.5)
    axes = plot.axes
    plot.gap_axis("x", _ends(shown), comparison.tolerance)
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
    against = "the baseline of each scale" if comparison.has_scales else names[comparison.baseline.label]
    title = f"Gap to {against}"
    if any(each.gap and each.gap.pairs > 1 for each in shown):
        title += f", with {level(comparison)} intervals"
    if len(shown) < len(others):
        title += f" (the first {len(shown)} of {len(others):,})"
    plot.add_heading(title)
    return plot.figure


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
    plot = GapPlot(height=3.2 if len(shown) < 6 else 4.6)
    axes = plot.axes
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
    plot.gap_axis("y", [*_ends(shown), *(y for _, y, _ in points)], comparison.tolerance)
    axes.margins(0.12, 0.1)
    left, right = axes.get_xlim()
    # At least a fifth of the largest value, or peaks that are all but equal would lie far apart.
    left, right = min(left, 0.85 * largest / scale), max(right, 1.05 * largest / scale)
    axes.set_xlim(0 if cost in (SPEED, TRAFFIC) else max(0, left), right)
    axes.set_ylim(axes.get_ylim())
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    what, measure = _COSTS[cost]
    measure = measure.format(unit)
    axes.set_xlabel(f"{measure}; after each name, bytes per parameter" if has_bytes else measure)
    unnamed, absent = plot.label_points(points), len(comparison.at_own_scale) - len(shown)
    counts = {"unnamed": unnamed, "left out for lack of a figure": absent}
    notes = "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    plot.add_heading(f"Loss against {what} is better" + (f" ({notes})" if notes else ""))
    return plot.figure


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
