"""What each stage bought, and which one is served: for programs, for people and for W&B."""

import logging
import math
from typing import Any

from llm_quant.experiments.markdown import table_lines
from llm_quant.experiments.publish import Disabled, publish
from llm_quant.experiments.quantize.layers import Assignment
from llm_quant.experiments.quantize.task import (
    CALIBRATED,
    DISTILLED,
    FORMAT,
    REPORT_JSON,
    REPORT_TEXT,
    STAGES,
    Task,
)
from llm_quant.experiments.resumable import State
from llm_quant.precision.inspection.names import brief
from llm_quant.runs.folder import RunFolder, write_json, write_text
from logging_hooks.redaction import scrub

logger = logging.getLogger(__name__)

COLUMNS = ("stage", "size", "KL divergence", "top-1 agreement", "loss")

Report = dict[str, Any]


def make_report(task: Task, state: State, assignment: Assignment) -> Report:
    stages = {stage: state.get(stage) for stage in STAGES if state.get(stage)}
    divergences = {stage: _divergence(score) for stage, score in stages.items()}
    served = min(divergences, key=divergences.__getitem__)  # a tie goes to the earlier stage
    recipes: dict[str, list[str]] = {}
    for layer in task.layers.modules:
        recipe = assignment.get(layer)
        recipes.setdefault(recipe.name if recipe else "unquantized", []).append(layer.name)
    held_out, run = task.text.held_out, RunFolder(task.out)
    metadata = run.read_metadata() if task.tokens else None  # else it is that of an attempt that was given up
    summary = run.read_summary() or {}
    report = {
        "report_format": FORMAT,
        "model": scrub(task.request.model),
        "data": scrub(task.request.data),
        "format": task.format,
        "recipes": recipes,
        "calibration_tokens": (len(task.text.calibration) + task.text.own_windows) * task.text.window,
        "distillation_tokens": (
            summary.get("steps", 0) * metadata["global_batch"] * metadata["seq_length"] if metadata else 0
        ),
        "held_out_tokens": held_out.scored,
        "held_out_window": held_out.seq_length,
        "stages": stages,
        "served": served,
        "file": task.served.name,
        "training_paid": served == DISTILLED if task.tokens else None,
    }
    return {**report, "verdict": _verdict(report, divergences)}


def _divergence(score: dict[str, Any]) -> float:
    return value if math.isfinite(value := float(score["kl"])) else math.inf


def _verdict(report: Report, divergences: dict[str, float]) -> str:
    served, trained = report["served"], f"{report['distillation_tokens']:,} tokens"
    if report["training_paid"] is None:
        said = "There was no training, as --tokens is 0."
    elif DISTILLED not in divergences:
        said = (
            f"Training did not pay: it diverged within {trained}. Try a lower --set LEARNING_RATE, "
            "with another --out."
        )
    elif report["training_paid"]:
        before = min(value for stage, value in divergences.items() if stage != DISTILLED)
        said = f"Training on {trained} took the KL divergence from {before:.3g} to {divergences[served]:.3g}."
    else:
        said = (
            f"Training did not pay: after {trained} the KL divergence was {divergences[DISTILLED]:.3g}, "
            f"against {divergences[served]:.3g} without."
        )
    if served not in (CALIBRATED, DISTILLED):
        said += " Calibrating did no better than rounding."
    return f"{said} The {served} model is the one served."


def rows(report: Report) -> list[list[str]]:
    return [
        [
            stage,
            f"{score['bytes']:,} bytes" if score["bytes"] < 1e6 else f"{score['bytes'] / 1e6:,.2f} MB",
            f"{float(score['kl']):.3g}",
            f"{score['top1_agreement']:.1%}",
            f"{float(score['loss']):.4f}",
        ]
        for stage, score in report["stages"].items()
    ]


def method(report: Report) -> str:
    return (
        f"Each stage's export is scored against the original model, in nats, on "
        f"{report['held_out_tokens']:,} held-out tokens in windows of {report['held_out_window']:,}."
    )


def write(task: Task, report: Report) -> None:
    def layers(recipe: str) -> str:
        others = [name for key, names in report["recipes"].items() if key != recipe for name in names]
        return brief(report["recipes"][recipe], others)

    recipes = table_lines(
        ["recipe", "layers"], ([f"`{key}`", f"`{layers(key)}`"] for key in report["recipes"]), (0, 1)
    )
    parts = [f"# {report['file']}", report["verdict"], "\n".join(table_lines(COLUMNS, rows(report)))]
    write_text(task.out / REPORT_TEXT, "\n\n".join([*parts, method(report), "\n".join(recipes)]) + "\n")
    write_json(task.out / REPORT_JSON, report)


def send_to_wandb(task: Task, report: Report) -> None:
    """Add the report to the summary of the run that distilled, or else to a run of its own."""
    run = RunFolder(task.out)
    scores = {
        f"{stage}/{key}": value for stage, each in report["stages"].items() for key, value in each.items()
    }
    summary = {**(run.read_summary() or {}), **scores, **{key: report[key] for key in ("served", "verdict")}}
    options: dict[str, Any] = {"config": {"quantize": {**task.request._asdict(), "out": str(task.out)}}}
    if metadata := run.read_metadata():
        options.update(id=metadata["wandb_id"], resume="allow")
    try:
        publish("quantize", summary, [], dir=task.out, **options)
    except Disabled:
        pass
    except Exception as error:
        logger.warning(f"W&B: the report is not recorded. {error}")
