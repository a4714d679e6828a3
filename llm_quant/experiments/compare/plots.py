"""The plots of a comparison, each a standalone SVG on a white ground."""

import io
import itertools
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator

from llm_quant.experiments.compare.comparison import Comparison
from llm_quant.experiments.compare.history import Curve, History, mean_curve
from llm_quant.experiments.compare.results import Result, memory_measure
from llm_quant.experiments.compare.runs import MEMORY, MODEL_MEMORY, SPEED, TRAFFIC, WHOLE
from llm_quant.experiments.compare.table import level

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, in any script
    "svg.hashsalt": "llm-quant",  # the same runs give the same file
    "text.parse_math": False,  # a name may hold dollar signs
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}
_BLUE, _ORANGE, _GREEN, _GREY, _BAND = "#1f63b0", "#c25e00", "#17853a", "#b8b8b8", "#e3f2e6"
_LINES = ("#000000", *(colour for name, colour in TABLEAU_COLORS.items() if name != "tab:gray"))
_COSTS = {  # a plot's title, and its axis
    SPEED: ("speed: lower right", "{}"),
    MEMORY: ("memory: lower left", "peak memory ({})"),
    MODEL_MEMORY: ("memory: lower left", "model memory: state and activations ({})"),
    TRAFFIC: ("traffic: lower left", "sent by a rank in a step ({})"),
}
_WIDTH = 10  # inches
_MOST_NAMED = 64
_LONGEST_NAME = 36
_LABEL_SIZE, _LABEL_HEIGHT = 8.5, 11  # in points, as are the offsets
_LEADER = dict(arrowstyle="-", color="#999999", linewidth=0.5, shrinkA=0, shrinkB=3)
# Sideways and up from the point, the nearest first.
_OFFSETS = sorted(
    itertools.product((7, -7, 30, -30, 70, -70), [_LABEL_HEIGHT * row for row in range(-7, 8)]),
    key=lambda offset: abs(offset[0]) + 1.5 * abs(offset[1] - 1),
)


def draw_plots(comparison: Comparison) -> dict[str, str]:
    # Not the user's matplotlibrc: it could ask for a dark ground, or hand the names to TeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw them
        figures = {
            "gaps": _gaps(comparison),
            "speed": _loss_against(comparison, SPEED),
            "memory": _loss_against(comparison, memory_measure(comparison.results)),
            "traffic": _loss_against(comparison, TRAFFIC),
            "curves": _curves(comparison),
        }
        return {name: _svg(figure) for name, figure in figures.items() if figure is not None}


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata, bbox_inches="tight", pad_inches=0.15)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _names(comparison: Comparison) -> dict[str, str]:
    """By label. A long one loses its middle, unless that is what tells it from another."""
    half = _LONGEST_NAME // 2
    short = {
        label: label if len(label) <= _LONGEST_NAME else f"{label[:half]}…{label[1 - half :]}"
        for label in (result.label for result in comparison.results)
    }
    counts = Counter(short.values())
    return {label: name if counts[name] == 1 else label for label, name in short.items()}


def _by_interest(comparison: Comparison, rest: Iterable[Result]) -> list[Result]:
    """For plots that cannot name all: the baseline, the recommended and the diverged go first."""
    chosen = comparison.recommendation
    diverged = [result for result in comparison.results if result.variant.diverged][:2]
    first = [comparison.baseline, chosen.fastest, chosen.smallest, *diverged]
    return list({each.label: each for each in (*first, *rest) if each}.values())


def _gap_axis(axes: Axes, which: str, values: list[float], tolerance: float) -> str:
    """Shades the tolerance, and goes logarithmic where one bad variant would flatten the rest."""
    axis: Any = getattr(axes, f"{which}axis")
    across = "v" if which == "x" else "h"
    getattr(axes, f"ax{across}span")(0, tolerance, color=_BAND, zorder=0, label=f"tolerance, {tolerance:g}")
    getattr(axes, f"ax{across}line")(0, color="#555555", linewidth=0.8, zorder=1)
    linear = max(tolerance, 1e-3)
    reach = max(map(abs, values), default=0)
    is_wide = reach > 8 * linear
    if is_wide:
        getattr(axes, f"set_{which}scale")("symlog", linthresh=linear)
        steps = (1, 2, 5) if reach < 200 * linear else (1,)
        ticks = [step * 10.0**power for power in range(-3, 9) for step in steps]
        ticks = [tick for tick in ticks if tick >= linear / 2]
        axis.set_major_locator(FixedLocator([0, *ticks, *(-tick for tick in ticks)]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:+g}" if abs(value) > 1e-12 else "0"))
    return f"nats; logarithmic beyond ±{linear:g}" if is_wide else "nats"


def _ends(results: Iterable[Result]) -> list[float]:
    gaps = [result.gap for result in results if result.gap]
    return [value for gap in gaps for value in (gap.low, gap.mean, gap.high) if value is not None]


def _gaps(comparison: Comparison) -> Figure | None:
    others = comparison.results[1:]
    if not any(result.gap for result in others):
        return None
    shown, names = others[:_MOST_NAMED], _names(comparison)
    figure = Figure((_WIDTH - 1.5, 0.5 + 0.24 * len(shown)), dpi=72)
    axes = figure.add_axes((0, 0, 1, 1))
    unit = _gap_axis(axes, "x", _ends(shown), comparison.tolerance)
    for row, result in enumerate(shown):
        if (gap := result.gap) is None:
            axes.text(0.01, row, result.verdict, transform=axes.get_yaxis_transform(), va="center")
            continue
        colour, kind = (_GREEN, "shown") if result.is_within else ("#444444", "not shown")
        axes.plot(gap.mean, row, "o", color=colour, markersize=5, label=f"{kind} to be within it")
        if gap.low is not None and gap.high is not None:
            axes.plot([gap.low, gap.high], [row, row], color=colour, linewidth=1.6)
    axes.set_yticks(range(len(shown)), [names[result.label] for result in shown])
    axes.set_ylim(len(shown) - 0.3, -0.7)
    axes.set_xlabel(f"validation loss less the baseline's ({unit})")
    title = f"Gap to {names[comparison.baseline.label]}"
    if any(each.gap and each.gap.pairs > 1 for each in shown):
        title += f", with {level(comparison)} intervals"
    _head(axes, f"{title} (the first {len(shown)} of {len(others):,})" if others[len(shown) :] else title)
    return figure


def _head(axes: Axes, title: str) -> None:
    """A title, and under it a legend with each entry once."""
    handles, names = axes.get_legend_handles_labels()
    entries = dict(zip(names, handles, strict=True))
    axes.legend(
        entries.values(), entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0.2
    )
    axes.set_title(title, pad=24)


def _loss_against(comparison: Comparison, cost: str) -> Figure | None:
    losses = comparison.baseline.variant.losses.values()
    shown = [
        result
        for result in _by_interest(comparison, comparison.results)
        if losses and result.val_loss is not None and result.costs[cost] and result.is_comparable
    ]
    if not shown:
        return None
    largest = max(result.cost(cost) or 0 for result in shown)
    scale, unit = (1, "tokens/s") if cost == SPEED else (2**30, "GiB") if largest > 2**31 else (2**20, "MiB")
    figure = Figure((_WIDTH - 0.8, 3.2 if len(shown) < 6 else 4.6), dpi=72)
    axes = figure.add_axes((0, 0, 1, 1))
    points, names = [], _names(comparison)
    has_bytes = cost not in (SPEED, TRAFFIC) and len(shown) <= _MOST_NAMED / 2
    for result in shown:
        gap, x = result.gap, (result.cost(cost) or 0) / scale
        y = gap.mean if gap else (result.val_loss or 0) - statistics.fmean(losses)
        kind, style = _marker(result, cost)
        if gap and gap.low is not None and gap.high is not None:
            axes.plot([x, x], [gap.low, gap.high], color=style["color"], linewidth=0.9, alpha=0.45)
        axes.plot(x, y, linestyle="none", markersize=6, label=kind, zorder=3, **style)
        state = result.bytes_per_param if has_bytes else None
        points.append((x, y, names[result.label] + (f" · {state:.1f} B" if state else "")))
    gap_unit = _gap_axis(axes, "y", [*_ends(shown), *(y for _, y, _ in points)], comparison.tolerance)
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
    unnamed, absent = _label_points(axes, points), len(comparison.results) - len(shown)
    counts = {"unnamed": unnamed, "left out for lack of a figure": absent}
    notes = "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    _head(axes, f"Loss against {what} is better" + (f" ({notes})" if notes else ""))
    return figure


def _label_points(axes: Axes, points: list[tuple[float, float, str]]) -> int:
    """Names them so that no name covers a point or another name, and returns how many found no place.

    Earlier points get the better places. The figure must be at 72 dpi.
    """
    centres = axes.transData.transform([point[:2] for point in points])
    taken = np.hstack([centres - 4, centres + 4])  # boxes: left, bottom, right, top
    frame, unnamed = axes.get_window_extent(), len(points)
    for (x, y, text), centre in zip(points[:_MOST_NAMED], centres, strict=False):
        size = np.array(
            [0.58 * _LABEL_SIZE * len(text), _LABEL_HEIGHT - 0.5]
        )  # an estimate: the viewer picks the font
        for right, up in _OFFSETS:
            low = centre + np.array([right - size[0] * (right < 0), up - _LABEL_HEIGHT / 2])
            high = low + size
            overlaps = ((taken[:, :2] < high) & (taken[:, 2:] > low)).all(1).any()
            if overlaps or not (frame.contains(*low) and frame.contains(*high)):
                continue
            axes.annotate(
                text,
                (x, y),
                (right, up),
                textcoords="offset points",
                ha="left" if right > 0 else "right",
                va="center",
                fontsize=_LABEL_SIZE,
                bbox=dict(facecolor="white", edgecolor="none", alpha=0.75, pad=0.5),
                arrowprops=dict(_LEADER, relpos=(right < 0, 0.5)) if abs(right) + abs(up) > 7 else None,
            )
            taken, unnamed = np.vstack([taken, [*low, *high]]), unnamed - 1
            break
    return unnamed


def _marker(result: Result, cost: str) -> tuple[str, dict[str, Any]]:
    if result.native and result.host_bound and cost == SPEED:
        kind, style = "bound by the host: not the format's speed", dict(marker="o", color=_ORANGE)
    elif result.native:
        kind, style = "native", dict(marker="o", color=_BLUE)
    else:
        kind = "emulated" if result.native is False else "perhaps emulated"
        kind += ": not the format's speed" if cost == SPEED else ""
        style = dict(marker="o", color=_ORANGE, markerfacecolor="white")
    if result.is_elsewhere:
        return f"other hardware, {kind.partition(':')[0]}", {**style, "marker": "s"}
    return kind, style


def _curves(comparison: Comparison) -> Figure | None:
    ranked = _by_interest(comparison, reversed(comparison.results))  # the worst curves stand apart
    shown = [each for each in ranked if any(run.history.loss for run in each.variant.runs)]
    if not shown:
        return None
    histories = [run.history for result in shown for run in result.variant.runs]
    figure = Figure((_WIDTH, 3.8), dpi=72)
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
    # Matplotlib leaves out a name that starts with an underscore.
    entries = [f"\N{ZERO WIDTH SPACE}{names[result.label]}" for result in shown[: len(_LINES)]]
    if len(shown) > len(_LINES):
        entries.append(f"{len(shown) - len(_LINES):,} more")
    lines = lines[: len(entries)]
    if any(run.history.loss and run.state not in WHOLE for each in shown for run in each.variant.runs):
        entries.append("a seed that did not finish")
        lines.append(Line2D([], [], color="black", linestyle="--", linewidth=1))
    figure.legend(lines, entries, loc="upper left", bbox_to_anchor=(0.05, -0.14), ncols=4)
    return figure


def _draw_curves(axes: Axes, shown: list[Result], curve_of: Callable[[History], Curve]) -> list[Line2D]:
    """The mean of each variant's finished seeds, which it returns, and its other seeds one by one."""
    lines: list[Line2D] = []
    values: list[float] = []
    for index, result in enumerate(shown):
        style: dict[str, Any] = dict(color=_GREY, linewidth=0.7, zorder=1)
        if index < len(_LINES):  # the first is wide, so that it shows from under a curve that equals it
            style = dict(color=_LINES[index], linewidth=1.2 if index else 2.6, zorder=2)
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
