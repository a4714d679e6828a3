"""Step time, throughput and device utilisation."""

import math
from dataclasses import dataclass
from typing import Any

from colossalai.legacy.trainer.hooks import BaseHook

from logging_hooks import ranks
from logging_hooks.measure.stock import scheduled_samples
from logging_hooks.rates import RateSummary
from logging_hooks.reading import wait_for_gpu
from logging_hooks.record import (
    STEP_END,
    Record,
    run_summary,
    step_record,
    steps_before_start,
    training_clock,
)

WORK = "logging_hooks/work"  # the key of a `Work` in a trainer's states


@dataclass
class Work:
    """What the whole job did in the latest step, from a trainer that counts it."""

    devices: int
    samples: float = 0
    tokens: float = 0


class SpeedHook(BaseHook):
    """Records `step_time_s` and every rate that its arguments determine, and the same for the whole run.

    `samples_per_step` is for the whole job; by default, the schedule's batch on every data-parallel rank.
    `peak_tflops` is one device's. `head_flops_per_token` is the part of `flops_per_token` that only the
    record's `counted_share` of the tokens needs.
    """

    def __init__(
        self,
        samples_per_step: int | None = None,
        tokens_per_sample: int | None = None,
        flops_per_token: float | None = None,
        peak_tflops: float | None = None,
        head_flops_per_token: float = 0,
    ) -> None:
        super().__init__(priority=STEP_END)
        self.samples_per_step, self.tokens_per_sample = samples_per_step, tokens_per_sample
        self.flops_per_token, self.peak_tflops = flops_per_token, peak_tflops
        self.head_flops_per_token = head_flops_per_token
        for name in ("samples_per_step", "tokens_per_sample", "flops_per_token", "peak_tflops"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, not {value!r}")
        if peak_tflops and not flops_per_token:
            raise ValueError("peak_tflops needs flops_per_token")
        self._summary = RateSummary()

    def recall(self, record: Record) -> None:
        """Count a record from before a restart towards the summary's rates."""
        self._summary.add(record)

    def before_train(self, trainer: Any) -> None:
        if self.flops_per_token and not (self.tokens_per_sample or WORK in trainer.states):
            raise ValueError("flops_per_token needs tokens_per_sample")
        self._resumed_from = steps_before_start(trainer)
        self._step_began: float | None = None
        if ranks.on_gpu():
            training_clock(trainer).wait_for_device = wait_for_gpu

    def before_train_iter(self, trainer: Any) -> None:
        # Not in `before_train`: opening the sinks is no part of the first step.
        if self._step_began is None:
            self._step_began = training_clock(trainer).now()

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        began, self._step_began = self._step_began, training_clock(trainer).now()
        record = step_record(trainer)
        if self._resumed_from:
            record["resumed_from"], self._resumed_from = self._resumed_from, 0
        if began is not None and self._step_began > began:
            spared = self.head_flops_per_token * (1 - record.get("counted_share", 1))
            record.update(self._rates(self._step_began - began, self._work(trainer), spared))
        self._summary.add(record)

    def before_test(self, trainer: Any) -> None:
        training_clock(trainer).pause("validation")

    def after_test(self, trainer: Any) -> None:
        training_clock(trainer).wait_for_device()
        training_clock(trainer).resume()

    def after_train(self, trainer: Any) -> None:
        run_summary(trainer).update(self._summary.result())

    def on_error(self, trainer: Any, error: BaseException) -> None:
        self.after_train(trainer)

    def _work(self, trainer: Any) -> Work:
        """Return the step's work. The hook's own arguments win over what the trainer knows."""
        known = trainer.states.get(WORK) or Work(ranks.world_size(), scheduled_samples(trainer) or 0)
        samples = self.samples_per_step or known.samples
        return Work(known.devices, samples, samples * (self.tokens_per_sample or 0) or known.tokens)

    def _rates(self, seconds: float, work: Work, spared_flops: float) -> Record:
        rates = {"step_time_s": seconds}
        if work.samples:
            rates["samples_per_sec"] = work.samples / seconds
        if work.tokens:
            rates["tokens_per_sec"] = work.tokens / seconds
            if self.flops_per_token:
                flops = self.flops_per_token - spared_flops
                rates["tflops"] = rates["tokens_per_sec"] * flops / work.devices / 1e12
            if self.peak_tflops:
                rates["mfu"] = 100 * rates["tflops"] / self.peak_tflops
        return rates
