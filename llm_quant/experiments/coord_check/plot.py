"""The picture of a check: a row for each parametrization, and a line for each layer."""

import re
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from llm_quant.experiments.coord_check.check import Outcome
from llm_quant.experiments.coord_check.slopes import seed_mean

_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "llm-quant"}


@matplotlib.style.context(["default", _STYLE])
def save_plot(outcomes: list[Outcome], paths: list[Path]) -> None:
    figure = Figure(figsize=(12, 2.9 * len(outcomes) + 0.5), layout="constrained")
    grid: Any = figure.subplots(len(outcomes), 4, sharex=True, sharey="col", squeeze=False)
    kinds = [re.sub(r"blocks\.\d+\.", "", layer) for layer in outcomes[0].curves.layers]
    colours = {kind: f"C{index}" for index, kind in enumerate(dict.fromkeys(kinds))}
    lines = {}
    for outcome, row in zip(outcomes, grid, strict=True):
        curves = outcome.curves
        size, change = np.exp(seed_mean(curves.size)), np.exp(seed_mean(curves.change))
        last = size.shape[1] - 1
        panels = [
            ("size at the start", size[:, 0]),
            ("change after step 1", change[:, 1]),
            (f"change after step {last}", change[:, last]),
            (f"size after step {last}", size[:, last]),
        ]
        for axes, (title, values) in zip(row, panels, strict=True):
            for kind, column in zip(kinds, values.T, strict=True):
                (lines[kind],) = axes.plot(curves.widths, column, ".-", color=colours[kind], linewidth=1.2)
            axes.set_title(title, loc="left", fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(color="#ececec")
            if np.isfinite(values).any():
                axes.set_yscale("log")
            axes.set_xscale("log")
            axes.set_xticks(curves.widths, map(str, curves.widths))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        verdict = "passes" if outcome.passes else "fails"
        row[0].set_ylabel(f"{outcome.label}: {verdict}\nmean magnitude", parse_math=False)
    for axes in grid[-1]:
        axes.set_xlabel("width")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines), frameon=False)
    for path in paths:
        figure.savefig(path, dpi=130, metadata={"Date": None, "Creator": None})
