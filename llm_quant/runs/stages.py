"""The conditions that may change from one start of a run to the next, and which held for its earlier steps.

config.json describes the latest start. Its `earlier_stages` list the stretches of steps that were done
otherwise, each with its `last_step` and what was different then.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import logging_hooks
from llm_quant.runs.defaults import without_defaults
from llm_quant.runs.folder import Metadata, section
from llm_quant.runs.schedule import Schedule

logger = logging.getLogger(__name__)

Stage = dict[str, Any]

# A revision rises when a part is corrected, so that the same settings give other steps.
OPTIMIZER_REVISION = "optimizer.revision"
PACKING_REVISION = "SAVED_ACTIVATIONS.revision"
COMPILING_REVISION = "COMPILE.revision"
REVISIONS = (OPTIMIZER_REVISION, PACKING_REVISION, COMPILING_REVISION)
SHAPING_THE_LOSS = ("schedule", "TF32", "fp16", "communication", *REVISIONS)
SHAPING_THE_COST = (
    "layout",
    "devices",
    "COMPILE",
    "DETERMINISTIC",
    "TF32",
    "activation checkpointing",
    "STEP_IN_BACKWARD",
)
UNKNOWN = "unknown"


def _conditions(metadata: Metadata, step: float = math.inf) -> dict[str, Any]:
    given, model = metadata["settings"], metadata["model"]
    return {
        "schedule": without_defaults(metadata["schedule"], "schedule."),
        "TF32": metadata.get("tf32", False),
        "fp16": given.get("fp16"),
        **revisions(metadata, step),
        "layout": without_defaults(metadata["layout"], "layout."),
        "communication": section(metadata, "layout").get("communication", {}),
        "devices": metadata["devices"],
        "COMPILE": bool(given.get("COMPILE") or metadata.get("compile")),
        "STEP_IN_BACKWARD": given.get("STEP_IN_BACKWARD") or False,
        "DETERMINISTIC": metadata.get("deterministic", False),
        "activation checkpointing": [bool(model.get(key)) for key in ("checkpoint", "activation_offload")],
    }


def revisions(metadata: Metadata, step: float = math.inf) -> dict[str, int]:
    """Returns those that did the steps up to `step`. Formats 1 and 2 get a 0 for each fault that they met."""
    first = dict.fromkeys(REVISIONS, 1)
    if "revisions" in metadata:
        return first | metadata["revisions"]
    faults = {PACKING_REVISION: _was_packed(metadata), COMPILING_REVISION: _lost_gradients(metadata, step)}
    return first | {key: 0 for key in faults if faults[key]}


def _was_packed(metadata: Metadata) -> bool:
    own, trunks = section(metadata, "identity"), section(section(metadata, "branch"), "before")
    return bool(own.get("SAVED_ACTIVATIONS") or trunks.get("SAVED_ACTIVATIONS"))


def _lost_gradients(metadata: Metadata, step: float) -> bool:
    """Under torch 2.11, a compiled layer with a recipe got zero gradients."""
    if not str(section(metadata, "versions").get("torch")).startswith("2.11."):
        return False
    was_compiled = metadata.get("compile") or any(each.get("COMPILE") for each in metadata["earlier_stages"])
    begun = (stage for stage in stages_with_trunks(metadata) if stage["first_step"] <= step)
    return was_compiled and any(part["recipe"] for stage in begun for part in stage["precision"])


def corrected_since(earlier: Metadata, optimizer: str, revision: int, step: float = math.inf) -> str:
    """Names what has been corrected since the steps up to `step`, given today's optimizer."""
    now = {
        OPTIMIZER_REVISION: (optimizer, revision),
        PACKING_REVISION: ("SAVED_ACTIVATIONS", 1),
        COMPILING_REVISION: ("COMPILE", 1),
    }
    return " and ".join(now[key][0] for key, then in revisions(earlier, step).items() if then != now[key][1])


def warn_of_corrections(earlier: Metadata, now: Metadata, start: int) -> None:
    """Says so if the steps up to `start` were done by a part that has been corrected since."""
    if parts := corrected_since(earlier, now["optimizer"]["type"], revisions(now)[OPTIMIZER_REVISION], start):
        logger.warning(
            f"Steps 1 to {start:,} were done by an earlier version of {parts}, which has been corrected "
            "since (see CHANGELOG.md). Further steps use the corrected one, and `compare` keeps this run "
            "apart from new ones."
        )
    if not revisions(earlier, start)[COMPILING_REVISION]:
        logger.warning("Warning: the layers with a recipe got zero gradients in them. Train the run again.")


def precision_stages(metadata: Metadata) -> list[Stage]:
    """Each stretch of one precision: its `first_step`, `precision` and `peak_tflops`.

    A branch has only those after its trunk's steps, whatever its config says of the earlier ones.
    """
    first = {"first_step": 1, "precision": metadata["precision"], "peak_tflops": metadata.get("peak_tflops")}
    stages, start = (
        [first, *metadata.get("later_precision", ())],
        section(metadata, "branch").get("step", 0) + 1,
    )
    begun = [stage for stage in stages if stage["first_step"] <= start]
    return [{**begun[-1], "first_step": start}, *stages[len(begun) :]]


def stages_with_trunks(metadata: Metadata) -> list[Stage]:
    return [*section(metadata, "branch").get("precision", ()), *precision_stages(metadata)]


def stage_names(metadata: Metadata) -> list[str]:
    firsts = [stage["first_step"] for stage in precision_stages(metadata)]
    ends = [*firsts[1:], metadata["schedule"]["steps"] + 1]
    return [f"steps {first:,} to {end - 1:,}" for first, end in zip(firsts, ends, strict=True)]


def all_parts(metadata: Metadata) -> list[dict[str, Any]]:
    return [part for stage in precision_stages(metadata) for part in stage["precision"]]


def changed_conditions(earlier: Metadata, now: Metadata) -> list[str]:
    """What the config asks to be done otherwise, beside the schedule. It chooses no device or revision."""
    before, current = (
        {**_conditions(each), "EVAL_BATCHES": each.get("validation")} for each in (earlier, now)
    )
    keys = [key for key in current if key not in ("schedule", "devices", *REVISIONS)]
    changed = [key for key in keys if before[key] != current[key]]
    return [*changed, "hooks"] if has_other_hooks(earlier, now) else changed


def own_hooks(settings: dict[str, Any]) -> list[str]:
    """The names of the config's hooks that might change the training, as ours never do."""
    names = (hook.get("type") if isinstance(hook, dict) else hook for hook in settings.get("hooks") or ())
    return [str(name) for name in names if name not in logging_hooks.__all__]


def _hooks(metadata: Metadata) -> dict[str, Any]:
    return {"names": own_hooks(metadata["settings"]), "digest": metadata.get("hooks_digest")}


def _differ(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Where no digest was stored, only the hooks' names can tell."""
    return before["names"] != now["names"] or before["digest"] not in (None, now["digest"])


def has_other_hooks(earlier: Metadata, now: Metadata) -> bool:
    return _differ(_hooks(earlier), _hooks(now))


def earlier_hooks(earlier: Metadata, now: Metadata, start: int) -> list[Stage]:
    """Lists the stretches up to step `start` that had other hooks than those which followed them."""
    stages = earlier.get("earlier_hooks", [])
    done = [stage for stage in stages if stage["last_step"] < start]
    at_start = stages[len(done)]["hooks"] if len(done) < len(stages) else _hooks(earlier)
    has_changed = start > 0 and _differ(at_start, _hooks(now))
    return [*done, {"last_step": start, "hooks": at_start}] if has_changed else done


def earlier_stages(earlier: Metadata, now: Metadata, start: int) -> list[Stage]:
    """How steps 1 to `start` were done, for a run that goes on from there as `now` says."""
    before, current = _conditions(earlier, start), _conditions(now)
    schedule = Schedule(**now["schedule"])
    stages: list[Stage] = []
    first = 1
    for stage in [*earlier["earlier_stages"], {"last_step": start}]:
        last = min(stage["last_step"], start)
        if last < first:  # these steps are about to be done again
            continue
        changed = {
            key: then for key, value in current.items() if (then := stage.get(key, before[key])) != value
        }
        other: Any = changed.get("schedule", UNKNOWN)
        if other != UNKNOWN and Schedule(**other).agrees_with(schedule, range(first, last + 1)):
            del changed["schedule"]
        if stages and stages[-1] == {**changed, "last_step": first - 1}:
            stages.pop()
        stages.append({"last_step": last, **changed})
        first = last + 1
    return stages[:-1] if stages and len(stages[-1]) == 1 else stages


def differing_in(stages: Iterable[Stage], keys: Sequence[str]) -> list[Stage]:
    """The stages as far as these keys tell them apart: those that differed in none are left out."""
    alike = itertools.groupby(stages, lambda stage: {key: stage[key] for key in keys if key in stage})
    return [{"last_step": list(group)[-1]["last_step"], **changed} for changed, group in alike if changed]
