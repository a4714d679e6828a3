"""A run's segments: its stretches of steps between restarts, and the conditions that held in each.

A *condition* is what may change on resuming. config.json describes the latest start, and its `earlier_stages`
list the segments that had other conditions.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import logging_hooks
from llm_quant.config import effects
from llm_quant.config.setting import Changes
from llm_quant.runs.metadata import Metadata, Segment
from llm_quant.runs.revisions import REVISIONS, revisions
from llm_quant.runs.schedule import Schedule

UNKNOWN = "unknown"
_NO_SETTINGS = {"loss": list(REVISIONS), "cost": ["devices"]}  # the conditions that no config chooses


def stored_conditions(metadata: Metadata) -> dict[str, Any]:
    """Return the stored values of the `condition_settings`, by key."""
    written = {key: value for key, value in metadata["settings"].items() if value is not None}
    assumed, stored = effects.defaults(), {}
    for each in effects.condition_settings():
        home = written if each.effect.as_written else metadata
        stored[each.key] = home.get(each.stored_key, assumed.get(each.key))
    return stored


def conditions(metadata: Metadata, step: float = math.inf) -> dict[str, Any]:
    """Return all conditions by their recorded names, with the revisions of the steps up to `step`."""
    return {
        "schedule": effects.without_defaults(metadata["schedule"], "schedule."),
        **stored_conditions(metadata),
        **revisions(metadata, step),
        "layout": effects.without_defaults(metadata["layout"], "layout."),
        "communication": metadata["layout"].get("communication", {}),
        "devices": metadata["devices"],
        "COMPILE": bool(metadata["settings"].get("COMPILE") or metadata["compile"]),
        **effects.by_recorded_name(effects.model_conditions(metadata["model"])),
    }


def changed_conditions(earlier: Metadata, now: Metadata) -> list[str]:
    """Name what the config asks to be done otherwise than before, apart from the schedule."""
    before, current = ({**conditions(each), "EVAL_BATCHES": each["validation"]} for each in (earlier, now))
    keys = [key for key in current if key not in ("schedule", "devices", *REVISIONS)]
    changed = [key for key in keys if before[key] != current[key]]
    return [*changed, "hooks"] if _hooks_differ(_hooks(earlier), _hooks(now)) else changed


def own_hooks(metadata: Metadata) -> list[str]:
    """Return the names of the config's hooks that might change the training, as ours never do."""
    hooks = metadata["settings"].get("hooks") or ()
    names = (hook.get("type") if isinstance(hook, dict) else hook for hook in hooks)
    return [str(name) for name in names if name not in logging_hooks.__all__]


def _hooks(metadata: Metadata) -> dict[str, Any]:
    return {"names": own_hooks(metadata), "digest": metadata["hooks_digest"]}


def _hooks_differ(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Compare two starts' hooks. Where no digest was stored, only their names can tell."""
    return before["names"] != now["names"] or before["digest"] not in (None, now["digest"])


def earlier_hooks(earlier: Metadata, now: Metadata, start: int) -> list[Segment]:
    """Return the segments up to step `start` that had other hooks than those which followed them."""
    segments = earlier["earlier_hooks"]
    done = [segment for segment in segments if segment["last_step"] < start]
    at_start = segments[len(done)]["hooks"] if len(done) < len(segments) else _hooks(earlier)
    has_changed = start > 0 and _hooks_differ(at_start, _hooks(now))
    return [*done, {"last_step": start, "hooks": at_start}] if has_changed else done


def earlier_segments(earlier: Metadata, now: Metadata, schedule: Schedule, start: int) -> list[Segment]:
    """Return how steps 1 to `start` were done, for a run that goes on as `now` and its `schedule` say."""
    before, current = conditions(earlier, start), conditions(now)
    segments: list[Segment] = []
    first = 1
    for segment in [*earlier["earlier_stages"], {"last_step": start}]:
        last = min(segment["last_step"], start)
        if last < first:  # these steps are about to be done again
            continue
        then = before | segment
        changed = {key: then[key] for key, value in current.items() if then[key] != value}
        other: Any = changed.get("schedule", UNKNOWN)
        if other != UNKNOWN and Schedule(**other).agrees_with(schedule, range(first, last + 1)):
            del changed["schedule"]
        if segments and segments[-1] == {**changed, "last_step": first - 1}:
            segments.pop()
        segments.append({"last_step": last, **changed})
        first = last + 1
    return segments[:-1] if segments and len(segments[-1]) == 1 else segments


def differing_in(segments: Iterable[Segment], what: Changes) -> list[Segment]:
    """Reduce segments to the conditions that change the "loss" or the "cost", and drop those with none."""
    keys = [*effects.names_changing(what), *_NO_SETTINGS[what]]
    alike = itertools.groupby(segments, lambda each: {key: each[key] for key in keys if key in each})
    return [{"last_step": list(group)[-1]["last_step"], **changed} for changed, group in alike if changed]
