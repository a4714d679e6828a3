"""Whether a start may go on from the steps in its folder, given that `identity` found them to be its own."""

from typing import Any

from llm_quant.errors import InputError
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.schedule import Schedule
from llm_quant.runs.stages import STARTING_WEIGHTS, conditions, own_hooks

_SCHEDULE_KEYS = {
    "steps": "steps",
    "warmup_steps": "warm-up steps",
    "decay": "LR_DECAY",
    "floor": "MIN_LR's share",
}


def check_resume(
    folder: RunFolder,
    earlier: dict[str, Any],
    now: dict[str, Any],
    start: int,
    ended: dict[str, Any],
    is_out_given: bool,
) -> None:
    """`earlier` and `now` are two starts' config.json. The first left a checkpoint of step `start`, or none
    and 0, and the summary `ended`.
    """
    before, schedule = Schedule(**earlier["schedule"]), Schedule(**now["schedule"])
    was_finished = ended.get("status") == "finished" and ended.get("steps") == before.steps
    has_ended = start == before.steps or was_finished
    changed = ", ".join(changes(earlier, now))
    if start > schedule.steps:
        raise InputError(
            f"{folder.path} has already done {start} steps, and this run is {schedule.steps} long. "
            "Raise MAX_STEPS, or choose another --out."
        )
    if changed and not is_out_given and not _is_same_file(earlier, now):
        raise InputError(
            f"LOG_PATH {folder.path} holds a run of {earlier['config_file'] or earlier['name']}, and this "
            f"config differs from it ({changed}). Give it a LOG_PATH of its own, or name that folder with "
            "--out to continue the run there."
        )
    if has_ended and (
        (changed and schedule.steps == before.steps) or has_other_start(earlier, now["identity"])
    ):
        raise InputError(
            f"{folder.path} holds a finished run with other settings ({changed}), so its results are not "
            "this config's. Choose another --out."
        )
    if start and not schedule.warms_up_like(before):
        raise InputError(
            f"{folder.path} holds {start:,} steps of a run with a warm-up of {before.warmup_steps:,} steps, "
            f"and this config has one of {schedule.warmup_steps:,}. Restore that to continue it, or choose "
            "another --out."
        )
    is_unchanged = was_finished and schedule == before
    if ended.get("status") in ("finished", "stopped") and not start and not is_unchanged:
        raise InputError(
            f"{folder.path} holds {ended.get('steps')} steps, but its checkpoints are gone, so it cannot "
            "be continued. Choose another --out, or delete this one."
        )


def has_other_start(earlier: dict[str, Any], defining: dict[str, Any]) -> bool:
    """Whether the weights behind INIT_FROM are known to have changed since the run began."""
    before, now = earlier["identity"].get(STARTING_WEIGHTS), defining.get(STARTING_WEIGHTS)
    return bool(before and now and before != now)


def changes(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """What the config asks to be done otherwise. The devices are not its choice."""
    before, current = (
        {**conditions(each), "hooks": own_hooks(each["settings"]), "EVAL_BATCHES": each.get("validation")}
        for each in (earlier, now)
    )
    found = schedule_changes(earlier["schedule"], now["schedule"])
    found += [key for key in current if key not in ("schedule", "devices") and before[key] != current[key]]
    if has_other_start(earlier, now["identity"]):
        found.append("the weights behind INIT_FROM")
    return found


def schedule_changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{name} {before[key]} → {now[key]}"
        for key, name in _SCHEDULE_KEYS.items()
        if before[key] != now[key]
    ]


def _is_same_file(earlier: dict[str, Any], now: dict[str, Any]) -> bool:
    key = "config_file" if earlier["config_file"] else "name"
    return earlier[key] == now[key]
