"""The hook that follows `quantization_schedule`."""

import logging
from typing import Any

from colossalai.legacy.trainer.hooks import BaseHook

from llm_quant.config import RunConfig
from llm_quant.runs.metadata import Phase
from llm_quant.runs.schedule import Schedule
from logging_hooks import SpeedHook, step_record
from logging_hooks.record import STEP_END

logger = logging.getLogger(__name__)


class QuantizationScheduleHook(BaseHook):
    """Switches the recipes and MFU's peak between two steps, and records the phase's index as `stage`."""

    def __init__(
        self, config: RunConfig, schedule: Schedule, phases: list[Phase], first_peak: float | None
    ) -> None:
        super().__init__(priority=STEP_END - 3)  # before the diagnostics put their probes on the layers
        self._config, self._schedule = config, schedule
        self._phases, self._first_peak = phases, first_peak

    def _phase(self, step: int) -> int:
        return sum(phase["first_step"] <= step for phase in self._phases[1:])

    def before_train(self, trainer: Any) -> None:
        self._entry = self._schedule.entry(trainer.cur_step)  # which the engine was built with
        # A peak that the config gives a SpeedHook of its own stays.
        speed = [hook for hook in trainer.hooks if isinstance(hook, SpeedHook)]
        self._following = [hook for hook in speed if hook.peak_tflops == self._first_peak]

    def before_train_iter(self, trainer: Any) -> None:
        step = trainer.cur_step + 1
        if (entry := self._schedule.entry(step)) != self._entry:
            self._entry = entry
            trainer.engine.optimizer.recipes.switch(self._config.quantizations[entry])
            logger.warning(f"The precision changes after step {step - 1:,}, as quantization_schedule says.")
        for hook in self._following:
            hook.peak_tflops = self._phases[self._phase(step)]["peak_tflops"]

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        record = step_record(trainer)
        record["stage"] = self._phase(record["step"])
