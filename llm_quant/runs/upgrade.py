"""Run folders of format 1, read as the current format. Nothing here writes. Imports without torch."""

import contextlib
import math
from pathlib import Path
from typing import Any

from llm_quant.runs.folder import RunFolder
from llm_quant.runs.schedule import Schedule
from llm_quant.runs.stages import UNKNOWN, Stage
from logging_hooks.jsonl import iter_metrics
from logging_hooks.rates import RateSummary
from logging_hooks.redaction import redact

_EVAL_BATCHES = 20  # the default of that time


def is_format_1(record: dict[str, Any]) -> bool:
    return record["run_folder_format"] == 1 and "imported" not in record


def upgraded_config(folder: RunFolder, record: dict[str, Any]) -> dict[str, Any]:
    """Adds what format 1 left unsaid. What a damaged file does not tell stays absent."""
    if not is_format_1(record):
        return record
    record = {**record, "config_file": None, "finished_at": [], "earlier_stages": []}
    damaged = contextlib.suppress(OSError, KeyError, TypeError, AttributeError, ArithmeticError)
    for key in ("identity", "settings", "data"):  # it may hold what was not known for a secret then
        with damaged:
            record[key] = redact(record[key])
    with damaged:
        record["data"] = {**record["data"], "rules": 1}
        record["validation"] = _validation(record)
    with damaged:
        record["earlier_stages"] = _stages(folder.metrics_file, Schedule(**record["schedule"]))
    return record


def upgraded_summary(folder: RunFolder, record: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    """Format 1 gave the rates as medians, and did not say of which step its validation loss was."""
    if not is_format_1(record):
        return summary
    rates, found = RateSummary(), {}
    with contextlib.suppress(OSError):
        for row in iter_metrics(folder.metrics_file):
            rates.add(row)
            if "val_loss" in row:
                found["val_step"] = row["step"]
    return {**summary, **rates.result(), **found}


def _validation(record: dict[str, Any]) -> dict[str, int]:
    tokens = record["data"]["validation_tokens"]
    length = min(record["seq_length"], tokens)
    most = (record["settings"].get("EVAL_BATCHES") or _EVAL_BATCHES) * record["global_batch"]
    return {"windows": min(tokens // length, most) if tokens >= 2 else 0, "length": length}


def _stages(metrics: Path, schedule: Schedule) -> list[Stage]:
    """It kept only the last schedule. Rates that this one does not give show that there was another."""
    peaks, resumed = {}, []
    for row in iter_metrics(metrics):
        if "resumed_from" in row:
            resumed.append(row["step"] - 1)
        if "lr" in row and row["step"] <= schedule.steps and (factor := schedule.factor(row["step"])):
            peaks[row["step"]] = row["lr"] / factor
    if not peaks:
        return []
    # Where no step followed the change of schedule, there is no resumed row to end the stage.
    reference = peaks[max(peaks)] if resumed else peaks[min(peaks)]
    odd = [step for step, peak in peaks.items() if not math.isclose(peak, reference, rel_tol=1e-6)]
    if not odd:
        return []
    return [
        {"last_step": min([step for step in resumed if step >= odd[-1]] or [max(peaks)]), "schedule": UNKNOWN}
    ]
