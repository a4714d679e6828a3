"""Bring a plan into the sweep's folder, and choose the points that are left to run."""

import itertools
import logging
import os

from llm_quant.errors import RunError, counted
from llm_quant.experiments.sweep.manifest import SUPERSEDED, Manifest, Point
from llm_quant.experiments.sweep.plan import Plan
from llm_quant.experiments.sweep.status import point_status, queued_tasks
from logging_hooks.sinks.wandb_labels import launch_time

logger = logging.getLogger(__name__)

_TO_REDO = {
    "finished": "delete its folder",
    "diverged": "delete its folder",  # the same seed would diverge again
    "running": "stop it",
    "queued": "cancel its job",
}


def adopt(plan: Plan, manifest: Manifest, only_looking: bool = False) -> list[Point]:
    """Write the snapshots and the manifest, and return the points to run. The caller holds the lock.

    It moves outdated points' folders aside, unless the caller is `only_looking`, and will start none.
    """
    try:
        tasks = queued_tasks(manifest) or {}
    except RunError as error:
        raise RunError(f"{error} Runs may still be in the queue, so nothing is started.") from None
    earlier, manifest.points = manifest.points, {point.name: point for point in plan.points}
    left, restarted = [], 0
    for point in plan.points:
        state = point_status(manifest, point.name, tasks).state
        if point.name in plan.outdated and state not in ("running", "queued"):
            if not only_looking:
                _set_aside(manifest, point.name, plan.outdated[point.name])
            left.append(point)
            restarted += 1
        elif state not in _TO_REDO or (state == "finished" and point.name in plan.unvalidated):
            left.append(point)
        elif point.name in earlier:
            manifest.points[point.name] = earlier[point.name]  # what it ran with
            if earlier[point.name].signature != point.signature or point.name in plan.unlike:
                what = plan.unlike.get(point.name, "its earlier settings")
                logger.warning(f"{point.name} is {state} with {what}. To apply the new, {_TO_REDO[state]}.")
    if restarted:
        logger.warning(
            f"A longer run has another schedule, so {counted(restarted, 'run')} will start again. "
            f"The shorter runs are kept in {manifest.path / SUPERSEDED}."
        )
    for name, point in earlier.items():  # a folder may gather several sweeps
        if name in tasks or (manifest.path / name).exists():
            manifest.points.setdefault(name, point)
    _choose_group(manifest)
    plan.snapshots.write(manifest.snapshots)
    (manifest.path / "logs").mkdir(exist_ok=True)
    manifest.write()
    return left


def _set_aside(manifest: Manifest, name: str, steps: int) -> None:
    suffixes = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
    places = (manifest.path / SUPERSEDED / f"{steps}-steps{suffix}" / name for suffix in suffixes)
    place = next(place for place in places if not place.exists())
    place.parent.mkdir(parents=True, exist_ok=True)
    (manifest.path / name).rename(place)


def _choose_group(manifest: Manifest) -> None:
    asked = os.environ.get("WANDB_RUN_GROUP")
    manifest.group = manifest.group or asked or launch_time(None)
    if asked and asked != manifest.group:
        logger.warning(f"WANDB_RUN_GROUP is not used: this sweep's runs are in the group {manifest.group}.")
    for variable in ("WANDB_NAME", "WANDB_RUN_ID"):
        if os.environ.get(variable):
            logger.warning(f"{variable} is not used: each run has its own name and id in W&B.")
