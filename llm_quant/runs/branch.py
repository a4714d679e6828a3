"""A branch: a new run that goes on from a checkpoint of another, its trunk, under other precision or rates.

Its folder gets a copy of the trunk's losses so far, so that it reads as one run from step 1.
"""

import logging
from dataclasses import dataclass
from typing import Any

from llm_quant.errors import InputError
from llm_quant.runs.defaults import without_defaults
from llm_quant.runs.folder import Metadata, RunFolder, section
from llm_quant.runs.identity import (
    BRANCH,
    CODE,
    CODE_PREFIX,
    STARTING_WEIGHTS,
    Identity,
    differences,
    edited_code,
)
from llm_quant.runs.resume import COSTS, read_continuable
from llm_quant.runs.schedule import Schedule
from llm_quant.runs.stages import (
    SHAPING_THE_LOSS,
    differing_in,
    earlier_hooks,
    earlier_stages,
    stages_with_trunks,
    warn_of_corrections,
)
from llm_quant.runs.upgrade import upgraded_records
from logging_hooks.jsonl import format_row

logger = logging.getLogger(__name__)

_PRECISION_AND_RATE = (
    "quantization",
    "quantization_schedule",
    "SAVED_ACTIVATIONS",
    "WEIGHT_UPDATE",
    "optimizer.lr",
)
_NOT_COPIED = (*COSTS, "diagnostics/", "stage", "resumed_from")  # they describe the trunk's precision


def _may_change(key: str) -> bool:
    return key in _PRECISION_AND_RATE or (key.startswith("model.") and key.endswith("dtype"))


def _fixed_part(identity: Identity) -> Identity:
    fixed = {key: value for key, value in identity.items() if key != BRANCH and not _may_change(key)}
    return fixed | {CODE: _fixed_part(fixed[CODE])} if CODE in fixed else fixed


@dataclass(frozen=True)
class Trunk:
    folder: RunFolder
    metadata: Metadata
    step: int  # of the checkpoint

    @classmethod
    def of(cls, folder: RunFolder, step: int) -> "Trunk":
        if (metadata := read_continuable(folder)) is None:
            raise InputError("a checkpoint must lie in its run's folder, whose config.json a branch needs.")
        return cls(folder, metadata, step)

    def check(self, identity: Identity) -> None:
        """DATA counts only once the identity has it."""
        if changes := differences(_fixed_part(self.metadata["identity"]), _fixed_part(identity)):
            raise InputError(
                f"{BRANCH} {self.folder.path}: {'; '.join(changes)}. A branch may change only the "
                "precision, the learning rate and the length. Restore the rest, or start from its weights "
                "with INIT_FROM."
            )

    def check_length(self, schedule: Schedule) -> None:
        if schedule.steps <= self.step:
            raise InputError(
                f"{BRANCH} {self.folder.path} has done {self.step:,} steps, which count towards this "
                f"run's {schedule.steps:,}. Raise MAX_STEPS, or name an earlier checkpoint."
            )

    def branched(self, now: Metadata) -> Metadata:
        """A first start's metadata, with what it takes over."""
        theirs, ours = self.metadata["identity"], now["identity"]
        before: dict[str, Any] = {
            key: theirs.get(key)
            for key in theirs | ours
            if _may_change(key) and theirs.get(key) != ours.get(key)
        }
        before |= {
            CODE_PREFIX + key: digest
            for key, digest in section(theirs, CODE).items()
            if key in edited_code(theirs, ours)
        }
        schedule = {**self.metadata["schedule"], "switches": now["schedule"]["switches"]}
        if without_defaults(self.metadata["schedule"], "schedule.") != without_defaults(
            now["schedule"], "schedule."
        ):
            before["schedule"] = self.metadata["schedule"]
        # Other rates at the same length are what the branch is for. Those of another length stay a caveat.
        is_as_long = schedule["steps"] == now["schedule"]["steps"]
        earlier = {**self.metadata, "schedule": now["schedule"] if is_as_long else schedule}
        sent, sending = (each["layout"].get("communication", {}) for each in (self.metadata, now))
        if sent != sending:  # a precision, like the others
            before["communication"] = sent
            earlier["layout"] = {**earlier["layout"], "communication": sending}
        if (own := self.metadata.get("branch")) is not None:
            before[BRANCH] = {key: own[key] for key in ("step", "before")}
        identity = {key: value for key, value in ours.items() if key != STARTING_WEIGHTS}
        return now | {
            "identity": identity | {key: value for key, value in theirs.items() if key == STARTING_WEIGHTS},
            "branch": {
                "step": self.step,
                "before": before,
                "precision": [
                    each for each in stages_with_trunks(self.metadata) if each["first_step"] <= self.step
                ],
                "trunk_id": self.metadata["wandb_id"],
            },
            "earlier_stages": differing_in(earlier_stages(earlier, now, self.step), SHAPING_THE_LOSS),
            "earlier_hooks": earlier_hooks(self.metadata, now, self.step),
        }

    def copy_losses(self, folder: RunFolder) -> None:
        with folder.metrics_file.open("w", encoding="utf-8") as file:
            for record in upgraded_records(self.folder, self.metadata):
                if record["step"] <= self.step:
                    kept = {key: value for key, value in record.items() if not key.startswith(_NOT_COPIED)}
                    file.write(format_row(kept))

    def announce(self, now: Metadata) -> None:
        logger.warning(f"Branching from {self.folder.path} after step {self.step:,}.")
        warn_of_corrections(self.metadata, now, self.step)
