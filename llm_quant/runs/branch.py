"""A branch: a new run that goes on from a checkpoint of another, its trunk, under other precision or rates.

Its folder gets a copy of the trunk's losses so far, so that it reads as one run from step 1.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from llm_quant.config.effects import effect_of, without_defaults
from llm_quant.errors import InputError
from llm_quant.runs.folder import RunFolder, section
from llm_quant.runs.identity import BRANCH, CODE, CODE_PREFIX, differences, edited_code, with_start_of
from llm_quant.runs.metadata import Identity, Metadata, all_phases
from llm_quant.runs.resume import COSTS
from llm_quant.runs.revisions import warn_of_corrections
from llm_quant.runs.schedule import Schedule
from llm_quant.runs.segments import differing_in, earlier_hooks, earlier_segments
from llm_quant.runs.upgrade import upgraded_records
from logging_hooks.jsonl import format_row

logger = logging.getLogger(__name__)

_NOT_COPIED = (*COSTS, "diagnostics/", "stage", "resumed_from")  # they describe the trunk's precision


def _may_change(key: str) -> bool:
    return effect_of(key).may_change == "in a branch"


def _fixed_part(identity: Identity) -> Identity:
    fixed = {key: value for key, value in identity.items() if key != BRANCH and not _may_change(key)}
    return fixed | {CODE: _fixed_part(fixed[CODE])} if CODE in fixed else fixed


@dataclass(frozen=True)
class Trunk:
    """The run that a branch goes on from, at one of its checkpoints."""

    folder: RunFolder
    metadata: Metadata
    checkpoint: Path
    step: int

    def check(self, identity: Identity, schedule: Schedule | None = None) -> None:
        """Refuse a run that cannot branch from here. DATA and the length count once they are known."""
        if changes := differences(_fixed_part(self.metadata["identity"]), _fixed_part(identity)):
            raise InputError(
                f"{BRANCH} {self.folder.path}: {'; '.join(changes)}. A branch may change only the "
                "precision, the learning rate and the length. Restore the rest, or start from its weights "
                "with INIT_FROM."
            )
        if schedule is not None and schedule.steps <= self.step:
            raise InputError(
                f"{BRANCH} {self.folder.path} has done {self.step:,} steps, which count towards this "
                f"run's {schedule.steps:,}. Raise MAX_STEPS, or name an earlier checkpoint."
            )

    def branched(self, now: Metadata, schedule: Schedule) -> Metadata:
        """Return the metadata of a branch's first start: `now`, with what it takes over from the trunk."""
        trunk, theirs, ours = self.metadata, self.metadata["identity"], now["identity"]
        changed = [key for key in theirs | ours if _may_change(key) and theirs.get(key) != ours.get(key)]
        before = {key: theirs.get(key) for key in changed}
        digests = section(theirs, CODE)
        before |= {CODE_PREFIX + key: digests[key] for key in edited_code(theirs, ours) if key in digests}
        rates = trunk["schedule"]
        if without_defaults(rates, "schedule.") != without_defaults(now["schedule"], "schedule."):
            before["schedule"] = rates
        # Other rates at the same length are what the branch is for. Those of another length stay a caveat.
        rates = now["schedule"] if rates["steps"] == schedule.steps else rates
        earlier: Metadata = {**trunk, "schedule": {**rates, "switches": schedule.switches}}
        sent, sending = (each["layout"].get("communication", {}) for each in (trunk, now))
        if sent != sending:  # a precision, like the others
            before["communication"] = sent
            earlier["layout"] = {**earlier["layout"], "communication": sending}
        if own := trunk.get("branch"):
            before[BRANCH] = {"step": own["step"], "before": own["before"]}
        phases = [phase for phase in all_phases(trunk) if phase["first_step"] <= self.step]
        return {
            **now,
            "identity": with_start_of(ours, theirs),
            "branch": dict(step=self.step, before=before, precision=phases, trunk_id=trunk["wandb_id"]),
            "earlier_stages": differing_in(earlier_segments(earlier, now, schedule, self.step), "loss"),
            "earlier_hooks": earlier_hooks(trunk, now, self.step),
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
