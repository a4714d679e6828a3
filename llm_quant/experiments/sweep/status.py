"""Where each point stands, from its run folder, its log and SLURM's queue."""

import contextlib
import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_quant.errors import STOPPED, Diverged, InputError, RunError
from llm_quant.experiments.slurm.client import Task, read_queue
from llm_quant.experiments.sweep.log import Attempt, is_held, last_attempt, tail
from llm_quant.experiments.sweep.manifest import Manifest, read_manifest
from llm_quant.runs.folder import RunFolder

logger = logging.getLogger(__name__)

STATES = ("finished", "diverged", "failed", "stopped", "running", "queued", "pending")
_ENDINGS = STATES[:4]  # those that a summary.json can hold


@dataclass(frozen=True)
class Status:
    name: str
    state: str
    step: int
    steps: int
    loss: float | str | None  # "nan" and "inf" are text, as in metrics.jsonl
    val_loss: float | str | None
    val_step: int | None
    cause: str | None
    job: str | None
    log: str | None


def read_status(path: Path) -> list[Status]:
    """Of a sweep, of one run, or of a folder of runs."""
    manifest = read_manifest(path)
    if manifest is not None:
        try:
            tasks = queued_tasks(manifest)
        except RunError as error:
            logger.warning(f"{error} The states below come from the files alone.")
            tasks = None
        return sweep_status(manifest, tasks)
    found = []
    for file in sorted([*path.glob("config.json"), *path.glob("*/config.json")]):
        try:
            record = RunFolder(file.parent).read_config() or {}
        except InputError as error:  # such as an exported model beside the runs
            logger.warning(f"Left out: {str(error).removesuffix(' Use another folder.')}")
            continue
        found.append(_status(file.parent, _count(record.get("schedule"), "steps"), None, None, True))
    if not found:
        raise InputError(f"{path} holds no sweep and no run. Give the folder that `sweep` had as --out.")
    return found


def queued_tasks(manifest: Manifest) -> dict[str, Task] | None:
    """Each point's live or latest task. None on a machine without SLURM."""
    points = {array.job_name: array.points for array in manifest.arrays}
    queue = read_queue(list(points)) if points else []
    if queue is None:
        return None
    latest_last = sorted(queue, key=lambda task: (task.is_live, task.job_id))
    return {
        points[each.job_name][each.index]: each
        for each in latest_last
        if each.index < len(points[each.job_name])
    }


def sweep_status(manifest: Manifest, tasks: dict[str, Task] | None) -> list[Status]:
    return [point_status(manifest, name, tasks) for name in manifest.points]


def point_status(manifest: Manifest, name: str, tasks: dict[str, Task] | None) -> Status:
    task = (tasks or {}).get(name)
    return _status(
        manifest.path / name, manifest.points[name].steps, manifest.log(name), task, tasks is not None
    )


def _status(path: Path, steps: int, log: Path | None, task: Task | None, knows_queue: bool) -> Status:
    folder = RunFolder(path)
    summary = folder.read_summary()
    if not isinstance(summary, dict) or summary.get("status") not in _ENDINGS:
        summary = {}
    row = _last_row(folder.metrics_file)
    attempt = last_attempt(log) if log else None
    state, cause = "finished", None
    if summary.get("status") != "finished" or _count(summary, "steps") < steps:
        if task is not None and task.is_live:
            state, cause = ("queued", task.reason) if task.state == "PENDING" else ("running", None)
        elif folder.is_running() or (log and is_held(log)):
            state = "running"
        else:
            state, cause = _how_it_ended(summary.get("status"), bool(row), attempt, task, knows_queue)
    validated = {**row, "val_step": row["step"]} if "val_loss" in row else summary
    return Status(
        name=path.resolve().name if log is None else path.name,
        state=state,
        step=_count(row, "step"),
        steps=steps,
        loss=_loss(row.get("loss")),
        val_loss=_loss(validated.get("val_loss")),
        val_step=_count(validated, "val_step") or None,
        cause=cause,
        job=f"{task.job_id}_{task.index}" if task else None,
        log=str(log) if attempt else None,
    )


def _how_it_ended(
    summary: str | None, has_steps: bool, attempt: Attempt | None, task: Task | None, knows_queue: bool
) -> tuple[str, str | None]:
    if summary == "diverged":
        return summary, attempt.cause if attempt and attempt.code == Diverged.exit_code else None
    if attempt is None:
        if summary == "finished" or not (summary or has_steps):
            return "pending", None
        return summary or "failed", None if summary else "killed, with no message"
    if not attempt.has_started:
        if not knows_queue:
            return "queued", "as last seen"
        if task is None or task.state == "CANCELLED":
            return "stopped", "its job left the queue before it started"
        return "failed", f"SLURM: {task.state} before the script ran. Can the nodes write to this folder?"
    if attempt.code == 0 or (attempt.code == Diverged.exit_code and summary is None):
        return "pending", None  # its folder was deleted since, or it was given more steps
    if attempt.code == STOPPED or (attempt.code is None and summary == "stopped"):
        return "stopped", None
    if attempt.code is None and task is not None:
        return "failed", f"SLURM: {task.state}"
    return "failed", attempt.cause


def _count(record: Any, key: str) -> int:
    try:
        return int(record[key])
    except (KeyError, TypeError, ValueError, OverflowError):
        return 0


def _loss(value: Any) -> float | str | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else str(number)


def _last_row(metrics: Path) -> dict[str, Any]:
    for line in reversed(tail(metrics, 1 << 16)):
        with contextlib.suppress(ValueError):  # torn by a kill, or still being written
            if isinstance(row := json.loads(line), dict) and "step" in row:
                return row
    return {}
