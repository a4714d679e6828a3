"""Write a check's results into a folder, and log them to W&B."""

import csv
import logging
from pathlib import Path
from typing import Any

import wandb

from llm_quant.errors import RunError
from llm_quant.experiments.coord_check.check import MUP, Check, Outcome
from llm_quant.experiments.coord_check.plot import save_plot
from llm_quant.experiments.publish import Disabled, wandb_run
from llm_quant.precision.recipes.storage import to_json
from llm_quant.runs.folder import write_json

logger = logging.getLogger(__name__)

FORMAT = 1
JSON, TABLE, SVG, PNG = "coord_check.json", "slopes.csv", "coord_check.svg", "coord_check.png"
_COLUMNS = ["parametrization", "layer", "measure", "slope", "passes"]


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
        save_plot(list(outcomes.values()), [folder / SVG, folder / PNG])
    except OSError as error:
        raise RunError(f"The results could not be written to {folder}: {error.strerror}.") from None


def upload(check: Check, outcomes: dict[str, Outcome], folder: Path) -> None:
    """Log the results as a W&B run. A failure is only a warning, since the exit code is the verdict."""
    name = f"{check.config.path.stem}-coord-check"
    summary = {f"{each}_passes": outcome.passes for each, outcome in outcomes.items()}
    try:
        with wandb_run(name, summary, job_type="coord-check", config=_settings(check), dir=folder) as run:
            table = wandb.Table(columns=list(_COLUMNS), data=_rows(outcomes))
            run.log({"slopes": table, "plot": wandb.Image(str(folder / PNG))})
    except Disabled:
        pass
    except Exception as error:
        logger.warning(f"W&B: the results were not logged ({error}).")
