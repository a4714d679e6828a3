"""Keeps a summary's validation loss from being taken for that of another step."""

from typing import Any

from colossalai.legacy.trainer.hooks import BaseHook

from llm_quant.colossal.world import gather
from logging_hooks import run_summary, step_record
from logging_hooks.record import MEASURE, Record


class ValidationStepHook(BaseHook):
    """Puts `val_step` in the summary, and validates a run whose end was moved to the step it had reached."""

    def __init__(self, loader: Any) -> None:
        super().__init__(priority=MEASURE + 1)  # after the summary has been started from earlier rows
        self._loader = loader
        self._step: int | None = None

    def recall(self, row: Record) -> None:
        if "val_loss" in row:
            self._step = row["step"]

    def before_train(self, trainer: Any) -> None:
        summary = run_summary(trainer)
        if self._step is not None:
            summary["val_step"] = self._step
        # Every rank validates or none does, and only rank 0 has read the earlier rows.
        is_due = trainer.cur_step == trainer.max_steps and self._step != trainer.cur_step
        if gather(is_due)[0] and len(self._loader):
            summary.update(val_loss=trainer.validate(self._loader), val_step=trainer.cur_step)

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        if "val_loss" in (record := step_record(trainer)):
            run_summary(trainer)["val_step"] = record["step"]
