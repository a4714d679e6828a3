"""Where each point stands: its run's state, and what SLURM's queue adds to that."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_quant.errors import InputError, RunError
from llm_quant.experiments.slurm.client import Task, read_queue
from llm_quant.experiments.sweep.manifest import Manifest, read_manifest
from llm_quant.runs.folder import RunFolder, number
from llm_quant.runs.log import NO_MESSAGE
from llm_quant.runs.state import State, read_state

logger = logging.getLogger(__name__)

Tasks = dict[str, Task] | None  # by point. None where SLURM cannot be asked

# `status` has one word for the states that a sweep treats alike. The cause tells them apart.
_WORDS = {"not started": "pending", "killed": "failed", "damaged": "failed"}


@dataclass(frozen=True)
class Status:
    name: str
    state: str
    step: int
    steps: int
    loss: float | str | None = None  # "nan" and "inf" are text, as in metrics.jsonl
    val_loss: float | str | None = None
    val_step: int | None = None
    cause: str | None = None
    job: str | None = None
    log: str | None = None


def read_status(path: Path) -> list[Status]:
    """Return the status of a sweep's points, of one run, or of a folder of runs."""
    if manifest := read_manifest(path):
        tasks = known_tasks(manifest)
        return [point_status(manifest, name, tasks) for name in manifest.points]
    found = []
    files = [*path.glob("config.json"), *path.glob("*/config.json"), *path.glob("*/metrics.jsonl")]
    for folder in map(RunFolder, sorted({file.parent for file in files})):
        if folder.holds_run():
            found.append(_status(folder, folder.path.resolve().name, read_state(folder)))
        else:  # such as an exported model
            logger.warning(f"Left out: {folder.path}, which is not a run.")
    if not found:
        raise InputError(f"{path} holds no sweep and no run. Give the folder that `sweep` had as --out.")
    return found


def queued_tasks(manifest: Manifest) -> Tasks:
    """Return each point's live or latest task."""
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


def known_tasks(manifest: Manifest) -> Tasks:
    """Return `queued_tasks`, or warn and do without them. It serves commands that only read."""
    try:
        return queued_tasks(manifest)
    except RunError as error:
        logger.warning(f"{error} The states come from the files alone.")
        return None


def with_queue(state: State, name: str, tasks: Tasks) -> State:
    """Add what only the queue shows: a task that waits, or that SLURM ended before it wrote anything."""
    if tasks is None or state.name == "finished":
        return state
    task = tasks.get(name)
    if task and task.state == "PENDING":
        return replace(state, name="queued", cause=task.reason)
    if task and task.is_live:
        return replace(state, name="running", cause=None)
    if state.name == "queued":
        if task is None or task.state == "CANCELLED":
            return replace(state, name="stopped", cause="its job left the queue before it started")
        cause = f"SLURM: {task.state} before the script ran. Can the nodes write to this folder?"
        return replace(state, name="failed", cause=cause)
    return replace(state, cause=f"SLURM: {task.state}") if task and state.cause == NO_MESSAGE else state


def point_status(manifest: Manifest, name: str, tasks: Tasks) -> Status:
    folder, steps = RunFolder(manifest.path / name), manifest.points[name].steps
    task = tasks.get(name) if tasks else None
    status = _status(folder, name, with_queue(read_state(folder, steps), name, tasks))
    return replace(status, steps=steps, job=f"{task.job_id}_{task.index}" if task else None)


def _status(folder: RunFolder, name: str, state: State) -> Status:
    record, log = folder.last_record(), folder.find_log()
    validated = {**record, "val_step": record["step"]} if "val_loss" in record else state.summary
    planned = number(state.metadata["schedule"].get("steps")) if state.metadata else None
    return Status(
        name=name,
        state=_WORDS.get(state.name, state.name),
        step=state.step,
        steps=int(planned or state.step),
        loss=_loss(record.get("loss")),
        val_loss=_loss(validated.get("val_loss")),
        val_step=int(number(validated.get("val_step")) or 0) or None,
        cause=state.cause,
        log=str(log) if log and log.exists() else None,
    )


def _loss(value: Any) -> float | str | None:
    return str(value) if str(value) in ("nan", "inf", "-inf") else number(value)
