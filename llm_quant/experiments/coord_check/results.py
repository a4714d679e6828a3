"""Write a check's results into a folder, and log them to W&B."""

import csv
import logging
import re
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
import wandb
from matplotlib.figure import Figure

from llm_quant.errors import RunError
from llm_quant.experiments.coord_check.check import MUP, Check, Outcome
from llm_quant.experiments.coord_check.slopes import seed_mean
from llm_quant.experiments.publish import Disabled, publish
from llm_quant.precision.recipes.storage import to_json
from llm_quant.runs.folder import write_json

logger = logging.getLogger(__name__)

FORMAT = 1
JSON, TABLE, SVG, PNG = "coord_check.json", "slopes.csv", "coord_check.svg", "coord_check.png"
_COLUMNS = ["parametrization", "layer", "measure", "slope", "passes"]
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "llm-quant"}


def _settings(check: Check) -> dict[str, Any]:
    config = check.config
    return {
        **{key: getattr(check, key) for key in ("base_width", "widths", "steps", "seeds", "tolerance")},
        **{key: getattr(config, key) for key in ("seed", "batch_size", "seq_length")},
        "model": check.spec.to_arguments(),
        "optimizer": config.optimizer.arguments,
        "quantization": to_json(config.quantization),
    }


def _rows(outcomes: dict[str, Outcome]) -> list[list[Any]]:
    return [
        [name, slope.layer, slope.measure, round(slope.value, 4), slope.allowed and slope.passes]
        for name, outcome in outcomes.items()
        for slope in outcome.slopes
    ]


def write_results(check: Check, outcomes: dict[str, Outcome], folder: Path) -> None:
    measured = {
        name: {
            "passes": outcome.passes,
            "size": outcome.curves.size.tolist(),
            "change": outcome.curves.change.tolist(),
        }
        for name, outcome in outcomes.items()
    }
    layers = outcomes[MUP].curves.layers
    try:
        write_json(folder / JSON, {"format": FORMAT, **_settings(check), "layers": layers, **measured})
        with (folder / TABLE).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([_COLUMNS, *_rows(outcomes)])
        _save_plot(list(outcomes.values()), [folder / SVG, folder / PNG])
    except OSError as error:
        raise RunError(f"The results could not be written to {folder}: {error.strerror}.") from None


@matplotlib.style.context(["default", _STYLE])
def _save_plot(outcomes: list[Outcome], paths: list[Path]) -> None:
    """Draw a row of panels for each parametrization, with a line for each layer."""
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


def upload(check: Check, outcomes: dict[str, Outcome], folder: Path) -> None:
    """Log the results as a W&B run. A failure is only a warning, since the exit code is the verdict."""
    name = f"{check.config.path.stem}-coord-check"
    summary = {f"{each}_passes": outcome.passes for each, outcome in outcomes.items()}
    try:
        table = wandb.Table(columns=list(_COLUMNS), data=_rows(outcomes))
        row = {"slopes": table, "plot": wandb.Image(str(folder / PNG))}
        publish(name, summary, [row], job_type="coord-check", config=_settings(check), dir=folder)
    except Disabled:
        pass
    except Exception as error:
        logger.warning(f"W&B: the results were not logged ({error}).")
